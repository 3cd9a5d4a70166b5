"""Convolutions, in passes through the MXU."""

import pytest

import hlotool
from tests.fixtures.hlo_text import matmul, scheduled

ROWS = 128 * 32 * 32


def mxu_seconds(module):
    return hlotool.estimate(module, chip="v5e").ops[0].cost.mxu_seconds


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "passes"),
    [
        (128, 128, 1, 9),
        (32, 128, 1, 9),  # a tap takes a pass, however little of the array it fills
        (8, 128, 1, 1),  # but for so few features that the taps are packed
        (16, 128, 1, 2),
        (128, 128, 128, 9),  # depthwise: a diagonal matrix for each tap
        (512, 512, 512, 4 * 9),
        (256, 256, 8, 2 * 9),
        (512, 512, 2, 2 * 4 * 9),
    ],
)
def test_passes_of_a_3_by_3_window(inputs, outputs, groups, passes):
    module = scheduled(
        f"x = bf16[128,34,34,{inputs}] parameter(0)",
        f"w = bf16[3,3,{inputs // groups},{outputs}] parameter(1)",
        f"y = bf16[128,32,32,{outputs}] convolution(x, w), dim_labels=b01f_01io->b01f, window={{size=3x3}}, "
        f"feature_group_count={groups}",
    )
    assert mxu_seconds(module) == pytest.approx(passes * mxu_seconds(matmul(ROWS, 128, 128)))
