import jax
import pytest

import hlotool
from hlotool.costmodel.layouts import CMEM, VMEM
from hlotool.hlo import verify
from tests.fixtures.hlo_text import CONTRACT
from tests.fixtures.texts import module_of

MIB = 1 << 20


def predicted(text, **options):
    result = hlotool.estimate(module_of(text), **{"chip": "v5e", **options})
    verify(result.module)
    return result


def on_the_core(result):
    return [op for op in result.ops if op.cost.core_seconds]


def test_the_limit_trades_tiles_against_prefetch():
    text = f"""
        a = bf16[4096,4096] parameter(0)
        x = bf16[8,4096] parameter(1)
        w = bf16[4096,4096] parameter(2)
        busy = bf16[4096,4096] dot(a, a), {CONTRACT}
        few = bf16[8,4096] dot(x, busy), {CONTRACT}
        ROOT thin = bf16[8,4096] dot(few, w), {CONTRACT}"""
    roomy, tight = (on_the_core(predicted(text, vmem_limit=limit))[-1] for limit in ("32MiB", "128MiB"))
    assert tight.seconds > 32 * MIB / 819e9 > 2 * roomy.seconds


def two_matmuls(rows):
    return f"""
        x = bf16[{rows},1024] parameter(0)
        w = bf16[1024,1024] parameter(1)
        h = bf16[{rows},1024] dot(x, w), {CONTRACT}
        ROOT y = bf16[{rows},1024] dot(h, w), {CONTRACT}"""


@pytest.mark.parametrize(("chip", "space"), [("v5e", VMEM), ("v4", CMEM)])
def test_a_result_that_fits_never_reaches_hbm(chip, space):
    result = predicted(two_matmuls(8192), chip=chip)
    assert on_the_core(result)[0].instruction.shape.memory_space == space
    assert result.hbm_bytes <= (16 + 2 * 2 + 16) * MIB
    assert result.peak_hbm_bytes == (16 + 2 + 16) * MIB


def test_a_result_that_is_too_large_stays_in_hbm():
    assert predicted(two_matmuls(1 << 17)).peak_hbm_bytes == (3 * 256 + 2) * MIB


def test_nothing_hides_the_first_read():
    text = f"""
        x = bf16[8,4096] parameter(0)
        w = bf16[4096,4096] parameter(1)
        ROOT y = bf16[8,4096] dot(x, w), {CONTRACT}"""
    assert predicted(text).step_seconds > 32 * MIB / 819e9


def test_a_chain_of_thin_matmuls_reads_every_weight_once():
    lines = ["h0 = bf16[8,4096] parameter(0)"]
    for n in range(1, 9):
        lines.append(f"w{n} = bf16[4096,4096] parameter({n})")
        lines.append(f"h{n} = bf16[8,4096] dot(h{n - 1}, w{n}), {CONTRACT}")
    result = predicted("\n".join(lines))
    assert result.hbm_bytes == pytest.approx(8 * 32 * MIB, rel=0.01)
    assert result.step_seconds > 8 * 32 * MIB / 819e9


@pytest.mark.parametrize(("rows", "is_kept"), [(4096, True), (1 << 16, False)])
def test_a_loops_carry_stays_there_if_it_fits(rows, is_kept):
    def looped(x, w):
        return jax.lax.fori_loop(0, 100, lambda _, x: jax.nn.relu(x @ w), x)

    shapes = (jax.ShapeDtypeStruct(dims, "bfloat16") for dims in [(rows, 1024), (1024, 1024)])
    result = hlotool.estimate(hlotool.parse(jax.jit(looped).lower(*shapes).as_text("hlo")), chip="v5e")
    passes = result.hbm_bytes / (rows * 1024 * 2)
    assert passes < 5 if is_kept else passes >= 200
