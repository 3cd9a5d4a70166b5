"""Expert parallelism: routed rows can't be split, so the chunks are columns."""

import pytest

import hlotool
from tests.passes.overdecompose.test_rules import GROUPS, count, program, split

BY_ROWS = "lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}"
OVER_ROWS = "lhs_contracting_dims={0}, rhs_contracting_dims={0}, lhs_ragged_dims={0}"
SIZES = "sizes = s32[3] constant({5, 0, 6})"
SUMMED = f"y = T[11,4] all-reduce(x), {GROUPS}, to_apply=sum\nROOT r = "
CASES = {
    "the result's columns": f"""h = T[11,6] ragged-dot(x, T[3,4,6] parameter(1), sizes), {BY_ROWS}
        ROOT r = T[11,6] all-reduce(h), {GROUPS}, to_apply=sum""",
    "summed columns": f"{SUMMED}T[11,1] ragged-dot(y, T[3,4,1] parameter(1), sizes), {BY_ROWS}",
    "a gradient's rows": f"{SUMMED}T[3,4,1] ragged-dot(y, T[11,1] parameter(1), sizes), {OVER_ROWS}",
    "a gradient's columns": f"{SUMMED}T[3,1,4] ragged-dot(T[11,1] parameter(1), y, sizes), {OVER_ROWS}",
}


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_a_ragged_dot_is_split_along_anything_but_its_groups(case, dtype, assert_same_results):
    before = program(f"x = T[11,4] parameter(0)\n{SIZES}\n{CASES[case]}".replace("T[", f"{dtype}["))
    after, _ = split(before, 2)
    assert count(after, "ragged-dot") == 2
    assert all(11 in dot.operands[0].shape.dims for dot in after.find("ragged-dot"))
    assert_same_results(before, after)


def experts(rows, width):
    """Each of four devices sends 2, 0, 1 and 3 eighths of its rows, and then gets its results back."""
    sent = [share * rows // 8 for share in (2, 0, 1, 3)]
    starts = [sum(sent[:device]) for device in range(4)]
    ragged = "replica_groups={{0,1,2,3}}, channel_id"
    return program(f"""
        x = f32[{rows},{width}] parameter(0)
        sent = s32[4] constant({{{", ".join(map(str, sent))}}})
        starts = s32[4] constant({{{", ".join(map(str, starts))}}})
        mine = s32[4] broadcast(s32[] convert(u32[] partition-id())), dimensions={{}}
        places = s32[4] multiply(sent, mine)
        got = s32[4] all-to-all(sent), dimensions={{0}}, {ragged}=1
        got_at = s32[4] all-to-all(places), dimensions={{0}}, {ragged}=2
        homes = s32[4] all-to-all(starts), dimensions={{0}}, {ragged}=3
        room = f32[{2 * rows},{width}] broadcast(f32[] constant(0.5)), dimensions={{}}
        there = f32[{2 * rows},{width}] ragged-all-to-all(x, room, starts, sent, places, got), {ragged}=4
        sizes = s32[2] constant({{{rows // 2}, {3 * rows // 2}}})
        up = f32[{2 * rows},{width}] ragged-dot(there, f32[2,{width},{width}] parameter(1), sizes), {BY_ROWS}
        h = f32[{2 * rows},{width}] tanh(up)
        y = f32[{2 * rows},{width}] ragged-dot(h, f32[2,{width},{width}] parameter(2), sizes), {BY_ROWS}
        kept = f32[{rows},{width}] parameter(3)
        ROOT back = f32[{rows},{width}] ragged-all-to-all(y, kept, got_at, got, homes, sent), {ragged}=5""")


@pytest.mark.parametrize("chunks", [2, 3])
def test_a_ragged_all_to_all_sends_columns_of_the_same_rows(chunks, assert_same_results):
    before = experts(8, 5)
    after, _ = split(before, chunks)
    assert count(after, "ragged-all-to-all") == 2 * chunks
    assert {op.shape.dims[0] for op in after.find("ragged-all-to-all")} == {8, 16}
    assert_same_results(before, after)


@pytest.mark.parametrize("overlaps", [True, False])
def test_columns_pay_only_where_the_exchange_is_asynchronous(overlaps):
    flags = {"xla_tpu_enable_async_ragged_all_to_all": overlaps}
    result = hlotool.run_passes(experts(16384, 4096), "over-decompose", chip="v5p", flags=flags)
    assert result.passes[0].changed == overlaps
    assert (result.seconds[1] < 0.95 * result.seconds[0]) == overlaps


def test_a_scheduled_exchange_still_sends_the_same_rows(assert_same_results):
    before = experts(8, 4)
    flags = {"xla_tpu_enable_async_ragged_all_to_all": True}
    after = hlotool.optimize(before, "over-decompose(chunks=2),fusion,schedule", force=True, flags=flags)
    assert len(after.find("ragged-all-to-all-start")) == 4
    assert_same_results(before, after, keep_structure=False)
