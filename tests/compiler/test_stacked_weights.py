import pytest

import hlotool
from hlotool.hlo.verifier import verify

MIB = 2**20
STACK = "f32[32,2048,2048]"  # 512 MiB
STATE = f"(s32[], bf16[8,2048], {STACK})"


def scans(use, loops=1):
    """Loops in a row, of which each trip takes one layer's weights as `w`."""
    text = "HloModule scans\n"
    for n in range(loops):
        text += f"""
        body{n} {{
          s = {STATE} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          x = bf16[8,2048] get-tuple-element(s), index=1
          stack = {STACK} get-tuple-element(s), index=2
          zero = s32[] constant(0)
          one = s32[] constant(1)
          part = f32[1,2048,2048] dynamic-slice(stack, i, zero, zero), dynamic_slice_sizes={{1,2048,2048}}
          w = f32[2048,2048] reshape(part)
          narrow = bf16[2048,2048] convert({use})
          y = bf16[8,2048] dot(x, narrow), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
          next = s32[] add(i, one)
          ROOT t = {STATE} tuple(next, y, stack)
        }}
        more{n} {{
          s = {STATE} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          last = s32[] constant(32)
          ROOT go = pred[] compare(i, last), direction=LT
        }}"""
    text += (
        f"\nENTRY main {{ x0 = bf16[8,2048] parameter(0)\n w = {STACK} parameter(1)\n z = s32[] constant(0)"
    )
    for n in range(loops):
        text += f"""
        from{n} = {STATE} tuple(z, x{n}, w)
        loop{n} = {STATE} while(from{n}), condition=more{n}, body=body{n}
        x{n + 1} = bf16[8,2048] get-tuple-element(loop{n}), index=1"""
    estimate = hlotool.estimate(hlotool.parse(text + "\n}"), chip="v5e")
    verify(estimate.module)
    return estimate


@pytest.mark.parametrize("loops", [1, 2])
def test_weights_are_rounded_once_and_the_copy_takes_memory(loops):
    estimate = scans("w", loops)
    assert estimate.peak_hbm_bytes == pytest.approx((512 + 256) * MIB, rel=0.03)
    assert estimate.hbm_bytes == pytest.approx((512 + 256 + 256 * loops) * MIB, rel=0.03)


def test_weights_that_are_used_in_full_precision_stay():
    assert scans("f32[2048,2048] multiply(w, w)").peak_hbm_bytes == pytest.approx(512 * MIB, rel=0.05)
