"""Each expectation is what libtpu 0.0.42.1 and 0.0.53.3 make of a `psum_scatter`."""

import math
import re

import pytest

import hlotool
from tests.fixtures.texts import module_of


def scatter(devices, group, rows=256):
    module = module_of(
        f"""x = f32[{group * rows},4096] parameter(0)
        ROOT r = f32[{rows},4096] reduce-scatter(x), channel_id=1, use_global_device_ids=true, dimensions={{0}},
            replica_groups=[{devices // group},{group}]<=[{devices}], to_apply=sum""",
        devices=devices,
    )
    module.hints["partitioner"] = "cpu"
    return module


@pytest.mark.parametrize(
    ("chip", "topology", "group", "kind"),
    [
        ("v5p", "4x4x4", 64, "all-reduce"),
        ("v5p", "2x2x2", 8, "all-reduce"),
        ("v6e", "16x16", 256, "all-reduce"),
        ("v5p", "4x4x4", 16, "reduce-scatter"),
        ("v5p", "2x2x1", 4, "reduce-scatter"),
        ("v6e", "4x8", 32, "reduce-scatter"),
        ("7x", "2x2x2", 16, "reduce-scatter"),
    ],
)
def test_a_sum_is_scattered_only_where_the_compiler_can(chip, topology, group, kind):
    devices = math.prod(map(int, topology.split("x"))) * (2 if chip == "7x" else 1)
    result = hlotool.estimate(scatter(devices, group), chip=chip, topology=topology)
    assert [op.cost.transfer.kind for op in result.ops if op.cost.transfer] == [kind]
    assert any("timed as all-reduces" in note for note in result.assumptions) == (kind == "all-reduce")


@pytest.mark.parametrize("mode", ["as-compiled", "fused"])
def test_scheduling_does_not_seem_to_halve_the_traffic(mode):
    module, machine = scatter(64, 64), {"chip": "v5p", "topology": "4x4x4"}
    scheduled = hlotool.optimize(module, "schedule", force=True, collectives=mode, **machine)
    before, after = (hlotool.estimate(each, **machine).step_seconds for each in (module, scheduled))
    assert after == pytest.approx(before, 0.1)


@pytest.mark.parametrize(
    ("group", "rows", "op_name", "kind"),
    [
        (128, 64, "dot_general", "all-reduce"),
        (128, 2048, "dot_general", "reduce-scatter"),
        (8, 64, "dot_general", "reduce-scatter"),
        (32, 8, "shard_map/reduce_scatter", "reduce-scatter"),
    ],
)
def test_thin_shards_of_a_large_group_stay_whole(group, rows, op_name, kind):
    """As in the compiled steps."""
    module = scatter(128, group, rows)
    module.entry.root.attrs["metadata"] = f'{{op_name="jit(step)/{op_name}"}}'
    result = hlotool.estimate(module, chip="7x", topology="4x4x4")
    assert [op.cost.transfer.kind for op in result.ops if op.cost.transfer] == [kind]


def test_each_of_several_slices_sums_whole():
    result = hlotool.estimate(scatter(512, 256), chip="v6e", topology="16x16", slices=2)
    assert [op.cost.transfer.kind for op in result.ops if op.cost.transfer] == ["all-reduce"]


def test_following_the_advice_to_offload_brings_the_reduce_scatter_back():
    module, machine = scatter(64, 64), {"chip": "v5p", "topology": "4x4x4"}
    before = hlotool.estimate(module, **machine)
    (finding,) = (each for each in hlotool.findings(before) if each.kind == "sliced-all-reduce")
    after = hlotool.estimate(module, flags=re.findall(r"--xla\w+=\w+", finding.remedy), **machine)
    assert [op.cost.transfer.kind for op in after.ops if op.cost.transfer] == ["reduce-scatter"]
    assert after.step_seconds < 0.6 * before.step_seconds
