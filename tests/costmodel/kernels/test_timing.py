"""Measured times on v6e are from aryatschand/JAXBench and SJTU-IFS/pallas-kernel-corpus."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

import hlotool
from hlotool.costmodel.kernels.timing import KernelTiming
from hlotool.costmodel.kernels.work import KernelWork, Steps
from hlotool.hlo.kernel import Matmul, Work
from hlotool.machine.machine import resolve_machine

MACHINE = resolve_machine(1, chip="v5e")
IDEAL = replace(
    MACHINE.chip,
    kernel_mxu_efficiency=1,
    kernel_vector_efficiency=1,
    kernel_lone_vector_efficiency=1,
    **dict.fromkeys(("kernel_overlap_loss", "mxu_latency_cycles", "mxu_f32_cycles", "dma_issue_cycles"), 0),
    **dict.fromkeys(("op_seconds", "kernel_step_seconds", "dma_seconds"), 0),
)
PRODUCT = Matmul(512, 512, 512, "bf16", "bf16")
PRODUCT_SECONDS = 2 * 512**3 / 197e12


def seconds(chip=IDEAL, **work):
    return KernelTiming(KernelWork(**work), MACHINE).seconds(chip)


def test_vector_work_hides_only_behind_the_matmuls_of_its_own_stretch():
    ops, vector_seconds = 4 * 1024 * 1500, 1e-6  # 1,500 cycles of four ALUs
    assert seconds(regions=((Work((PRODUCT,), ops), 1),)) == pytest.approx(PRODUCT_SECONDS)
    apart = (Work((PRODUCT,)), 1), (Work((), ops), 1)
    assert seconds(regions=apart) == pytest.approx(PRODUCT_SECONDS + vector_seconds)


def test_a_large_block_waits_although_other_steps_leave_hbm_idle():
    work = {"regions": ((Work((PRODUCT,)), 4),), "hbm_bytes": 3 * PRODUCT_SECONDS * MACHINE.hbm_rate}
    assert seconds(**work, step_kinds=(Steps(4, True, 1),)) == pytest.approx(4 * PRODUCT_SECONDS)
    bursts = Steps(3, True, 0), Steps(1, True, 1)
    assert seconds(**work, step_kinds=bursts) == pytest.approx((3 + 3) * PRODUCT_SECONDS)


def test_few_rows_wait_for_the_weights_to_load():
    thin = ((Work((replace(PRODUCT, m=8),)), 1),)
    assert seconds(regions=thin) == pytest.approx(PRODUCT_SECONDS * 64 / 512)


@pytest.mark.parametrize(("between", "stalls"), [(False, 1), (True, 0)])
def test_a_dma_that_is_awaited_at_once_overlaps_nothing(work, between, stalls):
    def kernel(x, far, out, near, semaphore):
        copy = pltpu.make_async_copy(far, near, semaphore)
        early = None if between else x[...] * x[...]
        copy.start()
        square = x[...] * x[...] if between else early
        copy.wait()
        out[...] = square + near[...]

    array = (256, 128), jnp.float32
    function = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(*array),
        in_specs=[pl.BlockSpec(), pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM(*array), pltpu.SemaphoreType.DMA],
    )
    found = work(function, array, array)
    assert (found.stalls, found.stalled_bytes, found.vector_ops) == (stalls, stalls * 131072, 2 * 256 * 128)


def test_what_repeats_along_an_axis_is_computed_once(work):
    def kernel(out):
        rows, columns = (jax.lax.broadcasted_iota(jnp.int32, out.shape, axis) for axis in (0, 1))
        out[...] = (rows + 1) * (columns + 2)

    found = work(pl.pallas_call(kernel, jax.ShapeDtypeStruct((64, 512), jnp.int32)))
    assert found.vector_ops == 2 * 64 * 128 + 2 * 8 * 512 + 64 * 512


def bf16(*dims):
    return dims, jnp.bfloat16


def flash_attention(*qkv):
    sizes = flash.BlockSizes(block_q=2048, block_k_major=2048, block_k=512, block_b=1)
    return flash.flash_attention(*qkv, causal=True, sm_scale=0.1, block_sizes=sizes)


def paged(q, cache, lengths, table):
    return paged_attention(q, cache, cache, lengths, table, pages_per_compute_block=64)


def grouped(*tiling):
    arrays = bf16(32768, 4096), bf16(128, 4096, 1536), ((128,), jnp.int32)
    return lambda *given: gmm(*given, tiling=tiling), arrays, {"group_sizes": 256}


TABLES = ((64,), jnp.int32), ((64, 256), jnp.int32)


@pytest.mark.parametrize(
    ("function", "arrays", "values", "milliseconds"),
    [
        (flash_attention, [bf16(4, 64, 4096, 128)] * 3, {}, 7.160),
        (paged, [bf16(64, 64, 128), bf16(8, 16384, 16, 128), *TABLES], {}, 3.473),
        (*grouped(128, 512, 512), 5.340),
        (*grouped(512, 2048, 1536), 1.605),
    ],
)
def test_measured_times(lower, function, arrays, values, milliseconds):
    estimate = hlotool.estimate(lower(function, *arrays), chip="v6e", values=values)
    assert estimate.step_seconds * 1e3 == pytest.approx(milliseconds, rel=0.15)


def test_ragged_dot_with_many_groups_is_near_megablox(lower):
    """With these tiles, a quarter of the rows were measured at 2.00 and 2.28 ms."""
    arrays = bf16(131072, 4096), bf16(128, 4096, 1536), ((128,), jnp.int32)
    functions = jax.lax.ragged_dot, lambda *given: gmm(*given, jnp.bfloat16, (512, 2048, 1536))
    xla, megablox = (hlotool.estimate(lower(function, *arrays), chip="v6e") for function in functions)
    assert xla.step_seconds == pytest.approx(megablox.step_seconds, rel=0.3)
