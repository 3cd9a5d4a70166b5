"""The physics of one device."""

from dataclasses import replace

import pytest

import hlotool
from hlotool.machine.chip import CHIP_NAMES, load_chip
from tests.fixtures.hlo_text import CONTRACT, matmul, scheduled, seconds

SHAPES = [(1, 8192, 8192), (100, 100, 100), (4096, 129, 4096), (8192, 8192, 8192), (32768, 512, 3)]


@pytest.mark.parametrize("name", CHIP_NAMES)
def test_never_above_peak(name):
    chip = load_chip(name)
    for m, k, n in SHAPES:
        result = hlotool.estimate(matmul(m, k, n), chip=name)
        share = 1 / result.machine.devices_per_chip
        assert result.hbm_bytes >= 2 * (m * k + k * n + m * n)
        assert result.matmul_flops <= result.step_seconds * chip.peak_bf16_flops * share
        assert result.hbm_bytes <= result.step_seconds * chip.hbm_bandwidth * share


@pytest.mark.parametrize("figure", ["hbm_bandwidth", "link_bandwidth", "peak_bf16_flops"])
@pytest.mark.parametrize("sample", ["transformer_fsdp", "mixture_of_experts"])
def test_never_slower_on_a_faster_chip(samples, sample, figure):
    module = hlotool.load(samples / f"dumps/{sample}.compiled.hlo.xz")
    chip = load_chip(module.hints["chip"])
    times = [
        seconds(module, chip=replace(chip, **{figure: getattr(chip, figure) * x})) for x in (0.25, 1, 1.1, 4)
    ]
    assert times == sorted(times, reverse=True)
    assert times[0] > times[-1]


@pytest.mark.parametrize(
    ("chip", "dtype", "extra", "ratio"),
    [
        ("7x", "f8e4m3fn", "", 0.5),
        ("v6e", "f8e4m3fn", "", 1),
        ("v5e", "s8", "", 0.5),
        ("v4", "s8", "", 1),
        ("v5p", "f32", "", 1),
        ("v5p", "f32", ", operand_precision={high,high}", 3),
        ("v5p", "f32", ", operand_precision={highest,highest}", 6),
    ],
)
def test_rates_by_type(chip, dtype, extra, ratio):
    plain, other = (
        hlotool.estimate(module, chip=chip).ops[0].cost.mxu_seconds
        for module in (matmul(4096, 4096, 4096), matmul(4096, 4096, 4096, dtype, "f32", extra))
    )
    assert other / plain == pytest.approx(ratio)


def test_less_vmem_means_smaller_tiles_and_more_reads():
    costs = [
        hlotool.estimate(matmul(16384, 8192, 8192), chip="v6e", vmem_limit=f"{mib}MiB").ops[0].cost
        for mib in (2, 8, 64)
    ]
    assert all(cost.tiles.vmem_bytes <= mib << 20 for cost, mib in zip(costs, (2, 8, 64), strict=True))
    assert costs[0].hbm_bytes > costs[1].hbm_bytes > costs[2].hbm_bytes
    assert costs[0].seconds > costs[1].seconds > costs[2].seconds


def test_a_pipeline_pays_for_fill_and_drain_but_overlaps_the_rest():
    cost = hlotool.estimate(matmul(2048, 1024, 2048), chip="v5e").ops[0].cost
    assert max(cost.mxu_seconds, cost.hbm_seconds) < cost.seconds < cost.mxu_seconds + cost.hbm_seconds


def test_the_compilers_tiles_are_followed(faults):
    module = hlotool.load(faults / "exposed_all_gather.hlo")

    def tiles(**options):
        return next(
            op.cost.tiles for op in hlotool.estimate(module, chip="v5e", **options).ops if op.cost.tiles
        )

    # Its windows are 64 by 4 registers of the result and 32 of k, and it takes 4 by 4 steps.
    chosen = tiles()
    assert (chosen.m, chosen.n, chosen.k, chosen.steps, chosen.from_compiler) == (512, 512, 4096, 16, True)
    assert not tiles(vmem_limit="2MiB").from_compiler
    assert not tiles(vmem_limit="64MiB").from_compiler


def test_the_compilers_own_estimate_is_not_used(faults):
    text = (faults / "exposed_all_gather.hlo").read_text()
    assert seconds(hlotool.parse(text)) == seconds(hlotool.parse(text.replace('"271238"', '"1"')))


def prefetching(neighbour):
    return scheduled(
        "w = bf16[4096,4096]{1,0:T(8,128)(2,1)} parameter(0)",
        "a = bf16[8192,8192]{1,0:T(8,128)(2,1)} parameter(1)",
        "s = (bf16[4096,4096]{1,0:T(8,128)(2,1)S(1)}, bf16[4096,4096]{1,0:T(8,128)(2,1)}, u32[]) copy-start(w)",
        f"n = bf16[8192,8192]{{1,0:T(8,128)(2,1)}} {neighbour}",
        "d = bf16[4096,4096]{1,0:T(8,128)(2,1)S(1)} copy-done(s)",
    )


def test_a_prefetch_hides_behind_compute_but_shares_hbm():
    hidden = hlotool.estimate(prefetching(f"dot(a, a), {CONTRACT}"), chip="v5e")
    assert hidden.step_seconds == pytest.approx(max(op.seconds for op in hidden.ops))
    contended = hlotool.estimate(prefetching("copy(a)"), chip="v5e")
    assert contended.step_seconds >= contended.hbm_bytes / contended.machine.hbm_rate
    assert contended.breakdown["dma"] > 0


def copy_time(space, chip):
    module = scheduled(
        f"a = f32[4096,4096]{{1,0:T(8,128)S({space})}} parameter(0)",
        f"n = f32[4096,4096]{{1,0:T(8,128)S({space})}} copy(a)",
    )
    return seconds(module, chip=chip)


def test_cmem_is_faster_than_hbm_where_there_is_any():
    assert copy_time(3, "v4") < copy_time(0, "v4") / 2
    assert copy_time(3, "v5p") == copy_time(0, "v5p")


def test_host_offload_runs_at_the_rate_of_pcie():
    module = scheduled(
        "a = f32[16384,16384]{1,0:T(8,128)} parameter(0)",
        "s = (f32[16384,16384]{1,0:T(8,128)S(5)}, f32[16384,16384]{1,0:T(8,128)}, u32[]) copy-start(a)",
        "d = f32[16384,16384]{1,0:T(8,128)S(5)} copy-done(s)",
    )
    result = hlotool.estimate(module, chip="v6e")
    # Measured: 5 GiB in 189 ms.
    assert result.breakdown == {"pcie": pytest.approx(0.189 / 5, rel=0.03)}


def test_a_gather_is_faster_on_a_sparsecore():
    gather = "gather(t, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,128}"
    inputs = ["t = s32[4096,128] parameter(0)", "i = s32[4194304] parameter(1)"]
    offloaded = scheduled(
        *inputs,
        's = ((s32[4096,128], s32[4194304]), s32[4194304,128]) async-start(t, i), calls=g, async_execution_thread="sparsecore", '
        'backend_config={"megachip_parallelism_config":{"cores":["0","1"]}}',
        "d = s32[4194304,128] async-done(s)",
        computations=f"g {{ {' '.join(inputs)} r = s32[4194304,128] {gather} }}",
    )
    # Measured on 7x: 18.1 ms and 4.05 ms.
    assert seconds(scheduled(*inputs, f"r = s32[4194304,128] {gather}"), chip="7x") == pytest.approx(
        18.1e-3, rel=0.1
    )
    assert seconds(offloaded, chip="7x") == pytest.approx(4.05e-3, rel=0.1)


def test_a_coprocessor_takes_half_the_matrix_units():
    both, one = (
        hlotool.estimate(matmul(8192, 8192, 8192), chip="v5p", collectives=mode).ops[0].cost.mxu_seconds
        for mode in ("fused", "coprocessor")
    )
    assert one == pytest.approx(2 * both)
