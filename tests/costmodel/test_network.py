"""The physics of collectives, and of their overlap with compute."""

from dataclasses import replace

import pytest

import hlotool
from hlotool.costmodel.model import CostModel
from hlotool.hlo.groups import groups_text, parse_groups
from hlotool.machine.chip import load_chip
from hlotool.machine.machine import resolve_machine
from hlotool.machine.torus import Torus
from hlotool.tools.analyze.machine import infer_mesh
from tests.fixtures.hlo_text import CONTRACT, ON_ALL, scheduled, seconds

GB = 1e9


def ideal(name):
    """Links at their nominal rate, with no latency and no limit from HBM."""
    zero = dict.fromkeys(
        [
            "hop_seconds",
            "collective_launch_seconds",
            "sparsecore_launch_seconds",
            "op_seconds",
            "permute_launch_seconds",
            "dcn_seconds",
        ],
        0,
    )
    return replace(
        load_chip(name), link_efficiency=1, tensorcore_link_efficiency=1, hbm_bandwidth=1e20, **zero
    )


def time(kind, size, groups, chip="v6e", topology="16x16", **options):
    machine = resolve_machine(None, chip=ideal(chip), topology=topology, **options)
    return CostModel(machine).collective(kind, size, parse_groups(groups))


def test_a_v2_pod_has_its_published_bisection():
    assert Torus(resolve_machine(None, chip="v2", topology="16x16")).bisection_bandwidth * 8 == pytest.approx(
        15.9e12, rel=0.005
    )


def test_an_all_to_all_is_bound_by_the_bisection():
    # A quarter of all the data crosses the cut in each direction.
    assert time("all-to-all", GB, "[1,256]<=[256]") == pytest.approx(256 * GB / 4 / (32 * 100 * GB))


@pytest.mark.parametrize(
    ("groups", "topology", "chips", "links"),
    [
        ("[16,16]<=[256]", "16x16", 16, 2),  # a ring
        ("[8,8]<=[64]", "8x8", 8, 1),  # a line: no wraparound
        ("[1,256]<=[256]", "16x16", 256, 4),  # two axes at once
        ("[32,8]<=[16,8,2]T(0,2,1)", "16x16", 8, 1),  # every other chip: two groups share the ring
    ],
)
def test_rings_use_the_links_that_their_group_has(groups, topology, chips, links):
    once = GB * (chips - 1) / chips / (links * 100 * GB)
    assert time("reduce-scatter", GB, groups, topology=topology) == pytest.approx(once)
    assert time("all-gather", GB / chips, groups, topology=topology) == pytest.approx(once)
    assert time("all-reduce", GB, groups, topology=topology) == pytest.approx(2 * once)


@pytest.mark.parametrize(("topology", "wraps"), [("4x4x4", True), ("4x4x8", True), ("2x4x4", False)])
def test_only_whole_cubes_wrap_around(topology, wraps):
    assert set(Torus(resolve_machine(None, chip="v5p", topology=topology)).wraps) == {wraps}


def test_small_messages_are_bound_by_hops():
    chip = replace(ideal("v6e"), hop_seconds=1e-6)
    model = CostModel(resolve_machine(None, chip=chip, topology="16x16"))
    assert model.collective("all-gather", 4, parse_groups("[1,256]<=[256]")) == pytest.approx(16e-6, rel=0.01)


def test_the_two_devices_of_a_7x_chip_have_their_own_link_and_share_the_others():
    machine = {"chip": "7x", "topology": "4x4x4", "mesh": "64,2"}
    assert time("reduce-scatter", GB, "[64,2]<=[128]", **machine) == pytest.approx(GB / 2 / (600 * GB))
    assert time("reduce-scatter", GB, "[2,64]<=[64,2]T(1,0)", **machine) == pytest.approx(63 / 64 / 300)


def test_only_a_devices_shard_crosses_between_slices():
    within = 2 * 3 / 4 / 200
    between = 2 * (GB / 4) / 2 / (12.5 * GB)
    assert time("all-reduce", GB, "[1,8]<=[8]", topology="2x2", slices=2) == pytest.approx(within + between)


def ring(step, devices=16):
    return groups_text((d, (d + step) % devices) for d in range(devices))


def test_permutes_pay_for_the_links_that_they_share():
    assert time("collective-permute", GB, ring(1), topology="1x16") == pytest.approx(0.01)
    assert time("collective-permute", GB, ring(3), topology="1x16") == pytest.approx(0.03)


@pytest.mark.parametrize(("second", "total"), [(1, 2), (-1, 1)])
def test_the_two_directions_of_a_link_run_side_by_side(second, total):
    module = scheduled(
        "a = s8[1000000000] parameter(0)",
        *[
            f"s{i} = (s8[1000000000], s8[1000000000]) collective-permute-start(a), channel_id={i + 1}, source_target_pairs={ring(step, 4)}"
            for i, step in enumerate([1, second])
        ],
        *[f"d{i} = s8[1000000000] collective-permute-done(s{i})" for i in range(2)],
        devices=4,
    )
    assert seconds(module, chip=ideal("v6e"), topology="2x2") == pytest.approx(total * 0.01)


def gather_beside_matmul(side, devices=8):
    return scheduled(
        "w = bf16[2048,8192] parameter(0)",
        f"a = bf16[{side},{side}] parameter(1)",
        f"s = (bf16[2048,8192], bf16[{2048 * devices},8192]) all-gather-start(w), dimensions={{0}}, "
        f"replica_groups=[1,{devices}]<=[{devices}], {ON_ALL}",
        f"m = bf16[{side},{side}] dot(a, a), {CONTRACT}",
        f"d = bf16[{2048 * devices},8192] all-gather-done(s)",
        devices=devices,
    )


@pytest.mark.parametrize("chip", ["v5p", "v6e", "7x"])
@pytest.mark.parametrize("side", [1024, 8192, 16384])
def test_overlap_lies_between_max_and_sum(chip, side):
    result = hlotool.estimate(gather_beside_matmul(side), chip=chip)
    times = [op.cost.seconds for op in result.ops]
    assert max(times) * (1 - 1e-9) <= result.step_seconds < sum(times)
    assert sum(result.breakdown.values()) == pytest.approx(result.step_seconds)


def test_the_range_allows_for_an_overlap_that_the_compiler_may_not_make():
    module = gather_beside_matmul(8192)
    result = hlotool.estimate(module, chip="v6e")
    assert any("XLA overlaps only some" in sentence for sentence in result.assumptions)
    assert result.step_seconds_range[1] > seconds(module, chip="v6e", collectives="blocking")


def test_who_drives_decides_what_is_exposed():
    module = gather_beside_matmul(16384)
    exposed = {
        mode: hlotool.estimate(module, chip="v5p", collectives=mode).exposed_collective_seconds
        for mode in ("blocking", "fused", "sparsecore", "coprocessor")
    }
    assert exposed["blocking"] > exposed["fused"] > exposed["sparsecore"] == exposed["coprocessor"] == 0


def test_a_device_has_only_so_many_sparsecores():
    def total(chip):
        groups = ["[16,4]<=[64]", "[16,4]<=[4,4,4]T(0,2,1)", "[16,4]<=[4,16]T(1,0)"]
        module = scheduled(
            "a = f32[100000000] parameter(0)",
            *[
                f"s{i} = f32[100000000] all-reduce-start(a), to_apply=add, replica_groups={g}, {ON_ALL}"
                for i, g in enumerate(groups)
            ],
            *[f"d{i} = f32[100000000] all-reduce-done(s{i})" for i in range(3)],
            devices=64,
        )
        return seconds(module, chip=replace(chip, default_driver="sparsecore"))

    chip = ideal("v5p")
    assert total(replace(chip, sparsecores=1)) == pytest.approx(3 * total(chip))


@pytest.mark.parametrize("sample", ["transformer_fsdp", "mlp"])
def test_a_collective_is_counted_once_in_any_form(samples, sample):
    module = hlotool.load(samples / f"dumps/{sample}.compiled.hlo.xz")
    # A collective that is fused with compute is written out again in each fusion of its chain.
    distinct = {
        (computation, inner.attr("channel_id"))
        for computation in module.control_computations()
        for op in computation
        if op.opcode != "while"
        for inner in [op, *(i for callee in op.callees for i in callee)]
        if inner.opcode in ("all-gather", "all-reduce", "all-to-all", "reduce-scatter")
    }
    transfers = [op.cost.transfer for op in hlotool.estimate(module).ops if op.resource == "ici"]
    assert sum(transfer.kind != "collective-permute" for transfer in transfers) == len(distinct)


def test_a_gather_fused_with_compute_happens_once_and_overlaps_it():
    shard, whole, flag = "bf16[1024,8192]", "bf16[8192,8192]", "u32[]{:S(2)}"
    gather = f"g = {whole} all-gather(w), dimensions={{0}}, replica_groups=[1,8]<=[8], {ON_ALL}"
    bodies = f"""
    start {{ w = {shard} parameter(0) {gather}
      ROOT c = ({whole}, {flag}) custom-call(g), custom_call_target="AsyncCollectiveStart" }}
    step {{ w = {shard} parameter(0) f = {flag} parameter(1) a = {whole} parameter(2) {gather}
      m = {whole} dot(a, a), {CONTRACT} ROOT t = ({whole}, {whole}, {flag}) tuple(m, g, f) }}
    done {{ w = {shard} parameter(0) f = {flag} parameter(1) {gather}
      ROOT c = {whole} custom-call(g, f), custom_call_target="AsyncCollectiveDone" }}"""
    module = scheduled(
        f"w = {shard} parameter(0)",
        f"a = {whole} parameter(1)",
        f"s = ({whole}, {flag}) fusion(w), kind=kCustom, calls=start",
        f"f = {flag} get-tuple-element(s), index=1",
        f"m = ({whole}, {whole}, {flag}) fusion(w, f, a), kind=kOutput, calls=step",
        f"f2 = {flag} get-tuple-element(m), index=2",
        f"d = {whole} fusion(w, f2), kind=kCustom, calls=done",
        devices=8,
        computations=bodies,
    )
    result = hlotool.estimate(module, chip="v5p")
    assert [(op.name, op.resource) for op in result.ops] == [("s", "ici"), ("m", "mxu")]
    assert result.matmul_flops == 2 * 8192**3
    # Only the first of the ring's seven steps is waited for.
    assert result.exposed_collective_seconds == pytest.approx(result.ops[0].seconds / 7, rel=0.1)


def test_a_fused_all_reduce_and_slice_is_a_reduce_scatter():
    body = f"""all-reduce-scatter {{
      p = f32[4096,1024] parameter(0)
      r = f32[4096,1024] all-reduce(p), to_apply=add, replica_groups={{{{0,1,2,3}}}}, {ON_ALL}
      i = u32[] partition-id()
      ROOT s = f32[1024,1024] dynamic-slice(r, i, i), dynamic_slice_sizes={{1024,1024}}
    }}"""
    lines = [
        "a = f32[4096,1024] parameter(0)",
        "f = f32[1024,1024] fusion(a), kind=kCustom, calls=all-reduce-scatter",
    ]
    assert seconds(scheduled(*lines, devices=4, computations=body), chip=ideal("v6e")) == pytest.approx(
        2**24 * 0.75 / 200e9
    )


def test_gathering_along_an_inner_dimension_is_slower():
    def gather(order):
        lines = [
            f"a = bf16[8192,128]{{{order}:T(8,128)(2,1)}} parameter(0)",
            f"g = bf16[8192,512]{{{order}:T(8,128)(2,1)}} all-gather(a), dimensions={{1}}, replica_groups=[1,4]<=[4], {ON_ALL}",
        ]
        return seconds(scheduled(*lines, devices=4), chip="v6e")

    assert gather("1,0") > gather("0,1")


def test_a_transfer_between_slices_is_counted_once():
    notes = (
        'is_host_transfer=true, frontend_attributes={_xla_host_transfer_rendezvous="r",'
        '_xla_megascale_target="{1,2}x{0:3}",_xla_megascale_transfer_type="ALL_REDUCE"}'
    )
    module = scheduled(
        "a = s8[1000000000] parameter(0)",
        "t = token[] after-all()",
        f"s = (s8[1000000000], u32[], token[]) send(a, t), channel_id=1, {notes}",
        f"r = (s8[1000000000], u32[], token[]) recv(t), channel_id=2, {notes}",
        "rd = (s8[1000000000], token[]) recv-done(r), channel_id=2, is_host_transfer=true",
        "sd = token[] send-done(s), channel_id=1, is_host_transfer=true",
        devices=4,
    )
    result = hlotool.estimate(module, chip=ideal("v6e"))
    assert result.devices == 8
    assert result.step_seconds == result.exposed_collective_seconds == pytest.approx(1 / 12.5)
    assert any("between slices" in sentence for sentence in result.assumptions)


def test_a_tensor_parallel_feed_forward_layer_moves_its_share_of_bytes():
    tokens, model, hidden, devices = 4096, 1024, 2048, 4
    module = scheduled(
        f"x = bf16[{tokens},{model}] parameter(0)",
        f"up = bf16[{model},{hidden}] parameter(1)",
        f"down = bf16[{hidden},{model}] parameter(2)",
        f"h = bf16[{tokens},{hidden}] dot(x, up), {CONTRACT}",
        f"y = bf16[{tokens},{model}] dot(h, down), {CONTRACT}",
        f"r = bf16[{tokens},{model}] all-reduce(y), to_apply=add, replica_groups=[1,4]<=[4], {ON_ALL}",
        devices=devices,
    )
    result = hlotool.estimate(module, chip="v6e")
    assert result.ops[-1].cost.transfer.size_bytes / result.matmul_flops == 1 / (2 * hidden)


def test_a_pipeline_has_its_bubble(samples):
    module = hlotool.load(samples / "dumps/pipeline.compiled.hlo.xz")
    microbatches, stages = 8, 4
    without = {loop.name: microbatches for loop in module.find("while")}
    idle = 1 - seconds(module, trip_counts=without) / seconds(module)
    assert idle == pytest.approx((stages - 1) / (microbatches + stages - 1), abs=0.02)


def test_the_mesh_is_inferred_from_the_groups():
    module = scheduled(
        "a = f32[1024] parameter(0)",
        f"r = f32[1024] all-reduce(a), to_apply=add, replica_groups=[2,64]<=[128], {ON_ALL}",
        devices=128,
    )
    assert infer_mesh(module, 128) == (2, 64)
