import pytest

from tests.fixtures.findings import (
    DOT,
    estimate,
    of_kind,
)


def test_a_matmul_that_half_fills_the_mxu():
    body = f"""x = bf16[4096,384]{{1,0:T(8,128)(2,1)S(1)}} parameter(0)
        w = bf16[384,4096]{{1,0:T(8,128)(2,1)S(1)}} parameter(1)
        y = bf16[4096,4096]{{1,0:T(8,128)(2,1)S(1)}} dot(x, w), {DOT}"""
    (finding,) = of_kind(estimate(body, chip="v6e"), "padding")
    assert "fills 75% of the 256 x 256 MXU" in finding.title
    assert of_kind(estimate(body, chip="v5e"), "padding") == []


@pytest.mark.parametrize(
    ("primitive", "phrase"), [("dot_general", "write it with *"), ("conv_general_dilated", "depthwise")]
)
def test_a_norms_einsum_is_not_called_a_convolution(primitive, phrase):
    body = f"""x = bf16[4096,1,8192] parameter(0)
        w = bf16[4096,8192,1] parameter(1)
        y = bf16[4096,1,1] convolution(x, w), window={{size=4096 stride=4095 lhs_dilate=4096}},
          dim_labels=0bf_0io->0bf, metadata={{op_name="jit(f)/{primitive}"}}"""
    (finding,) = (each for each in of_kind(estimate(body), "padding") if "MXU" in each.title)
    assert phrase in finding.remedy


def test_before_layouts_the_dimension_named_is_that_of_the_best_one():
    (finding,) = of_kind(
        estimate("x = f32[100,100,100,32] parameter(0)\n y = f32[100,100,100,32] negate(x)"), "padding"
    )
    assert "100 is padded to 128" in finding.remedy
