from tests.fixtures.findings import (
    estimate,
    of_kind,
)


def test_a_ragged_dot_that_multiplies_every_row_with_every_group():
    body = """x = bf16[8,4096,4096] parameter(0)
        w = bf16[8,4096,4096] parameter(1)
        y = bf16[8,4096,4096] convolution(x, w), window={size=8 stride=7 lhs_dilate=8},
          dim_labels=0bf_0io->0bf, metadata={op_name="jit(f)/ragged_dot_general"}"""
    result = estimate(body)
    (finding,) = of_kind(result, "dense-ragged-dot")
    assert "all 8 groups" in finding.title
    assert 0.5 < finding.gain_seconds / result.step_seconds < 7 / 8 + 0.02
    assert not of_kind(estimate(body.replace("ragged_", "")), "dense-ragged-dot")
