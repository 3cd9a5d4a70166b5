import pytest

import hlotool
from tests.fixtures.texts import MATMUL, module_of

EVERYONE = "use_global_device_ids=true, replica_groups={{0,1,2,3,4,5,6,7}}"


@pytest.mark.parametrize(
    ("in_loop", "is_hidden"),
    [("negate(y)", True), (f"all-reduce(y), channel_id=2, {EVERYONE}, to_apply=sum", False)],
)
def test_a_transfer_goes_on_across_a_loop_unless_that_sends_too(in_loop, is_hidden):
    """As the gathers of weights do across `searchsorted`, in the compiled steps of expert models."""
    state = "(s32[], f32[4096,4096])"
    loop = f"""more {{
          state = {state} parameter(0)
          done = s32[] get-tuple-element(state), index=0
          ROOT below = pred[] compare(done, s32[] constant(8)), direction=LT
        }}
        trip {{
          state.1 = {state} parameter(0)
          count = s32[] get-tuple-element(state.1), index=0
          x = f32[4096,4096] get-tuple-element(state.1), index=1
          y = f32[4096,4096] dot(x, x), {MATMUL}
          z = f32[4096,4096] {in_loop}
          ROOT next = {state} tuple(s32[] add(count, s32[] constant(1)), z)
        }}"""
    module = module_of(
        f"""first = f32[4096,4096] parameter(0)
        shard = bf16[512,4096] parameter(1)
        whole = bf16[4096,4096] all-gather(shard), dimensions={{0}}, channel_id=1, {EVERYONE}
        last = {state} while({state} tuple(s32[] constant(0), first)), condition=more, body=trip
        result = f32[4096,4096] get-tuple-element(last), index=1
        ROOT product = f32[4096,4096] dot(result, whole), {MATMUL}""",
        loop,
        devices=8,
    )
    ops = hlotool.estimate(module, chip="7x").ops
    (gather,) = (op for op in ops if op.cost.transfer and op.cost.transfer.kind == "all-gather")
    assert (gather.exposed_seconds < gather.seconds / 4) == is_hidden


OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload"


@pytest.mark.parametrize(
    ("chip", "topology", "flags", "driver"),
    [
        ("v5p", "2x2x2", [], "blocking"),
        ("v5p", "2x2x2", ["2d"], "blocking"),
        ("v5p", "2x2x2", ["3d"], "sparsecore"),
        ("v6e", "2x4", [], "blocking"),
        ("v6e", "2x4", ["2d"], "sparsecore"),
        ("v6e", "1x8", [], "sparsecore"),
        ("7x", "2x2x1", [], "sparsecore"),
    ],
)
def test_an_offload_over_several_axes_needs_its_own_flag(chip, topology, flags, driver):
    module = module_of(
        f"""x = bf16[4096,4096] parameter(0)
        shard = bf16[512,4096] parameter(1)
        whole = bf16[4096,4096] all-gather(shard), dimensions={{0}}, channel_id=1, {EVERYONE}
        square = bf16[4096,4096] dot(x, x), {MATMUL}
        ROOT product = bf16[4096,4096] dot(square, whole), {MATMUL}""",
        devices=8,
    )
    given = {f"{OFFLOAD}_all_gather": True} | {f"{OFFLOAD}_{axes}_all_gather": True for axes in flags}
    result = hlotool.estimate(module, chip=chip, topology=topology, flags=given)
    (gather,) = (op for op in result.ops if op.cost.transfer and op.cost.transfer.is_network)
    assert gather.cost.transfer.driver == driver
    if driver == "blocking":
        wanted = f"{OFFLOAD}_{topology.count('x') + 1}d_all_gather=true"
        assert any(wanted in note for note in result.assumptions)


def test_an_all_gather_does_not_queue_behind_a_gather_that_takes_every_sparsecore():
    module = module_of(
        f"""x = bf16[16384,4096] parameter(0)
        w = bf16[4096,4096] parameter(1)
        shard = bf16[512,4096] parameter(2)
        rows = s32[16384,1] parameter(3)
        first = bf16[16384,4096] dot(x, w), {MATMUL}
        sorted = bf16[16384,4096] gather(first, rows), offset_dims={{1}}, collapsed_slice_dims={{0}},
            start_index_map={{0}}, index_vector_dim=1, slice_sizes={{1,4096}}
        whole = bf16[4096,4096] all-gather(shard), dimensions={{0}}, channel_id=1, {EVERYONE}
        ROOT second = bf16[16384,4096] dot(sorted, whole), {MATMUL}""",
        devices=8,
    )
    ops = hlotool.estimate(module, chip="7x").ops
    (gather,) = (op for op in ops if op.cost.transfer and op.cost.transfer.kind == "all-gather")
    assert gather.exposed_seconds < gather.seconds / 4
