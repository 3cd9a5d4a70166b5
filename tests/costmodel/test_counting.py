"""FLOPs and bytes. Every expected value is arithmetic on the shapes."""

import itertools

import pytest

import hlotool
from hlotool.machine.chip import CHIP_NAMES
from tests.fixtures.hlo_text import CONTRACT, matmul, scheduled


def fault(faults, name, **options):
    return hlotool.estimate(hlotool.load(faults / f"{name}.hlo"), chip="v5e", **options)


@pytest.mark.parametrize("name", ["scan_counted_once", "scan_counted_once.pre"])
def test_a_scan_counts_every_trip(faults, name):
    result = fault(faults, name)
    assert result.matmul_flops == 1_610_612_736
    assert result.step_seconds >= 8.2e-6
    assert not result.unmodelled


def test_an_unknown_trip_count_is_listed_and_can_be_given(faults):
    result = fault(faults, "unknown_trip_count")
    assert result.matmul_flops == 134_217_728
    (loop,) = result.unmodelled
    assert "trip count is unknown" in loop.reason
    given = fault(faults, "unknown_trip_count", trip_counts={loop.name: 10**9})
    assert (given.matmul_flops, given.unmodelled) == (134_217_728 * 10**9, ())


@pytest.mark.parametrize(("join", "is_limited"), [("and", True), ("or", False)])
def test_a_loop_that_may_end_early_gives_its_limit(join, is_limited):
    module = hlotool.parse(f"""HloModule generate
    test {{
      s = (s32[], pred[]) parameter(0)
      i = s32[] get-tuple-element(s), index=0
      more = pred[] get-tuple-element(s), index=1
      limit = s32[] constant(32)
      below = pred[] compare(i, limit), direction=LT
      ROOT both = pred[] {join}(below, more)
    }}
    body {{
      s = (s32[], pred[]) parameter(0)
      i = s32[] get-tuple-element(s), index=0
      more = pred[] get-tuple-element(s), index=1
      two = s32[] constant(2)
      next = s32[] add(i, two)
      ROOT t = (s32[], pred[]) tuple(next, more)
    }}
    ENTRY main {{
      more = pred[] parameter(0)
      zero = s32[] constant(0)
      first = (s32[], pred[]) tuple(zero, more)
      ROOT loop = (s32[], pred[]) while(first), condition=test, body=body
    }}""")
    (loop,) = hlotool.estimate(module, chip="v5e").unmodelled
    assert ("may run 16 times" if is_limited else "counts once (see") in loop.reason


@pytest.mark.parametrize(
    ("target", "flops"),
    [("Qr", 4 * 384**3 / 3), ("LuDecomposition", 2 * 384**3 / 3), ("Eigh", 9 * 9 * 384**3)],
)
def test_a_decomposition_is_counted_and_called_rough(target, flops):
    call = f'y = (f32[2,384,384], f32[2,384]) custom-call(x), custom_call_target="{target}"'
    result = hlotool.estimate(scheduled("x = f32[2,384,384] parameter(0)", call), chip="v5e")
    assert (result.vector_flops, result.unmodelled) == (pytest.approx(2 * flops), ())
    assert any(f"{target} is a rough count" in note for note in result.assumptions)


def test_a_library_matmul_counts(faults):
    result = fault(faults, "gemm_custom_call")
    assert (result.matmul_flops, result.vector_flops, result.unmodelled) == (46_080, 576, ())


@pytest.mark.parametrize("name", ["pallas_with_cost", "pallas_no_cost"])
def test_a_kernel_counts(faults, name):
    assert fault(faults, name).matmul_flops == 67_108_864


@pytest.mark.parametrize(("name", "stage"), [("cumsum_window", "compiled"), ("cumsum_window.pre", "lowered")])
def test_a_cumulative_sum_says_its_stage_and_stays_below_peak(faults, name, stage):
    result = fault(faults, name)
    assert result.stage == stage
    assert 8 * 1023 <= result.vector_flops < result.step_seconds * 6.1e12


def test_an_exposed_gather(faults):
    result = fault(faults, "exposed_all_gather")
    (gather,) = [op for op in result.ops if op.resource == "ici"]
    assert gather.cost.transfer.size_bytes == 16_777_216
    assert result.exposed_collective_seconds == pytest.approx(gather.seconds)
    assert result.matmul_flops == 34_359_738_368


def test_an_unpartitioned_module_is_not_timed_as_one_device(faults):
    result = fault(faults, "exposed_all_gather.pre")
    assert (result.stage, result.devices, result.matmul_flops) == ("lowered", 4, 34_359_738_368)


@pytest.mark.parametrize("chip", CHIP_NAMES)
def test_rare_opcodes_have_a_time_on_every_chip(faults, chip):
    result = hlotool.estimate(hlotool.load(faults / "rare_opcodes.hlo"), chip=chip, as_is=True)
    assert [op.name for op in result.ops if op.seconds > 0] == ["z", "h", "e", "r"]
    assert not result.unmodelled


def test_convolutions_count_only_the_taps_that_touch_data():
    for size, window, stride, pad, base, dilation in itertools.product(
        [1, 7], [1, 3, 8], [1, 2], [0, 7], [1, 3], [1, 2]
    ):
        padded = (size - 1) * base + 1 + 2 * pad
        starts = range(0, padded - (window - 1) * dilation, stride)
        data = {pad + i * base for i in range(size)}
        taps = sum(start + tap * dilation in data for start in starts for tap in range(window))
        module = scheduled(
            f"a = f32[2,{size},3] parameter(0)",
            f"k = f32[{window},3,5] parameter(1)",
            f"c = f32[2,{len(starts)},5] convolution(a, k), dim_labels=b0f_0io->b0f, window={{size={window} "
            f"stride={stride} pad={pad}_{pad} lhs_dilate={base} rhs_dilate={dilation}}}",
        )
        assert hlotool.estimate(module).matmul_flops == 2 * 2 * 3 * 5 * taps


def test_grouped_and_ragged_matmuls():
    depthwise = scheduled(
        "a = f32[1,10,8] parameter(0)",
        "k = f32[3,1,8] parameter(1)",
        "c = f32[1,8,8] convolution(a, k), dim_labels=b0f_0io->b0f, window={size=3}, feature_group_count=8",
    )
    assert hlotool.estimate(depthwise).matmul_flops == 2 * 8 * 8 * 3
    ragged = scheduled(
        "a = f32[64,16] parameter(0)",
        "w = f32[4,16,32] parameter(1)",
        "g = s32[4] parameter(2)",
        "c = f32[64,32] ragged-dot(a, w, g), lhs_contracting_dims={1}, rhs_contracting_dims={1}, "
        "lhs_ragged_dims={0}, rhs_group_dims={0}",
    )
    assert hlotool.estimate(ragged).matmul_flops == 2 * 64 * 16 * 32


def test_padding_costs_time_but_is_not_counted_as_flops():
    full, narrow = (hlotool.estimate(matmul(8192, k, 8192), chip="v6e").ops[0].cost for k in (256, 129))
    assert narrow.matmul_flops == 2 * 8192 * 129 * 8192
    assert narrow.mxu_seconds == full.mxu_seconds


def test_a_fusion_reads_only_its_slice_and_updates_in_place():
    body = """f {
      stack = f32[64,256,1024] parameter(0)
      i = s32[] parameter(1)
      z = s32[] constant(0)
      layer = f32[1,256,1024] dynamic-slice(stack, i, z, z), dynamic_slice_sizes={1,256,1024}
      n = f32[1,256,1024] negate(layer)
      ROOT u = f32[64,256,1024] dynamic-update-slice(stack, n, i, z, z)
    }"""
    module = scheduled(
        "a = f32[64,256,1024] parameter(0)",
        "j = s32[] parameter(1)",
        "r = f32[64,256,1024] fusion(a, j), kind=kLoop, calls=f",
        computations=body,
    )
    assert hlotool.estimate(module).hbm_bytes == 2 * 256 * 1024 * 4 + 4


def test_values_in_vmem_are_not_hbm_traffic():
    module = scheduled(
        "a = f32[8,128]{1,0:T(8,128)S(1)} parameter(0)", "n = f32[8,128]{1,0:T(8,128)} negate(a)"
    )
    assert hlotool.estimate(module).hbm_bytes == 4096


def test_a_conditional_counts_its_costliest_branch():
    branches = f"""
    cheap {{ p = f32[512,512] parameter(0) ROOT n = f32[512,512] negate(p) }}
    costly {{ p = f32[512,512] parameter(0) q = f32[512,512] dot(p, p), {CONTRACT}
              ROOT d = f32[512,512] dot(q, p), {CONTRACT} }}"""
    module = scheduled(
        "a = f32[512,512] parameter(0)",
        "t = pred[] parameter(1)",
        "c = f32[512,512] conditional(t, a, a), true_computation=cheap, false_computation=costly",
        "again = f32[512,512] call(c), to_apply=costly",
        computations=branches,
    )
    result = hlotool.estimate(module)
    assert result.matmul_flops == 4 * 2 * 512**3
    assert [(op.name, op.runs) for op in result.ops] == [("q", 2), ("d", 2)]


def test_a_kernel_with_a_given_time_keeps_its_flops(faults):
    module = hlotool.load(faults / "pallas_no_cost.hlo")
    timed = hlotool.estimate(module, custom_calls={"tpu_custom_call": 0.25})
    assert timed.step_seconds == pytest.approx(0.25, 0.01)
    assert timed.matmul_flops == hlotool.estimate(module).matmul_flops > 0


def test_what_has_no_rule_is_listed_and_can_be_costed():
    module = scheduled(
        "a = f32[1024,1024] parameter(0)",
        'c.1 = f32[1024,1024] custom-call(a), custom_call_target="mine"',
        "f = f32[1024,1024] frobnicate(c.1)",
    )
    result = hlotool.estimate(module)
    assert [item.name for item in result.unmodelled] == ["c.1", "f"]
    assert result.hbm_bytes == 4 * 4 * 1024 * 1024
    timed = hlotool.estimate(module, custom_calls={"mine": 0.25})
    assert (timed.ops[0].seconds, [item.name for item in timed.unmodelled]) == (0.25, ["f"])
    assert hlotool.estimate(module, custom_calls={"c.1": {"flops": 1e12}}).matmul_flops == 10**12
    with pytest.raises(hlotool.HloError, match="Its targets: mine"):
        hlotool.estimate(module, custom_calls={"yours": 1})
