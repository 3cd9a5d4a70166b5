"""What the cost model decides, and what the rings look like."""

import dataclasses
import math

import pytest

import hlotool
from hlotool.analysis.loops import TripCounts
from hlotool.hlo.groups import source_target_pairs
from hlotool.machine.chip import load_chip
from hlotool.machine.machine import resolve_machine
from hlotool.machine.torus import Torus
from hlotool.passes.decompose.neighbours import shortest_ring
from tests.passes.decompose.cases import MATMUL, decompose, matmul, mesh_groups, over, program

FOUR = [[0, 1, 2, 3]]


def permutes(module):
    return module.find("collective-permute")


def sent_bytes(module):
    return sum(permute.shape.unpadded_bytes for permute in permutes(module))


@pytest.mark.parametrize("stage", ["partitioned", "compiled"])
def test_the_sequence_parallel_layer_pays(samples, stage):
    before = hlotool.load(samples / f"dumps/ffn_sequence_parallel.{stage}.hlo.xz")
    after, context = decompose(before, force=False)
    assert not after.find("all-gather", "all-reduce", "reduce-scatter")
    assert [change.gain_seconds > 0 for change in context.changes] == [True, True]
    # Three of four shards of 4096 x 8192 bf16 pass each device, in each of the two rings.
    assert sent_bytes(after) == 2 * 3 * 4096 * 8192 * 2


@pytest.mark.parametrize("later", [[], ["fusion", "schedule"]])
def test_no_forced_ring_beats_the_one_that_is_chosen(samples, later):
    before = hlotool.load(samples / "dumps/ffn_sequence_parallel.partitioned.hlo.xz")

    def seconds(options, force):
        rings = hlotool.optimize(before, [f"decompose-collectives({options})", *later], force=force)
        return hlotool.estimate(rings).step_seconds

    forced = [f"direction={way},form={form}" for way in ("one", "both") for form in ("unrolled", "rolled")]
    assert seconds("", False) <= 1.002 * min(seconds(options, True) for options in forced)


def test_thin_shards_do_not_pay():
    after, context = decompose(matmul(4, (1, 8192, 32, 8192), rhs=(1, FOUR), dtype="bf16"), force=False)
    assert not permutes(after)
    assert "the best ring would take" in context.refusals[0].text


def test_a_gather_that_other_work_hides_is_left_alone():
    body = f"""
  x = bf16[16384,8192] parameter(0)
  first = bf16[8192,8192] parameter(1)
  shard = bf16[8192,2048] parameter(2)
  second = bf16[8192,8192] all-gather(shard), {over(FOUR)}, dimensions={{1}}
  h = bf16[16384,8192] dot(x, first), {MATMUL}
  y = bf16[16384,8192] dot(INPUT, second), {MATMUL}"""
    alone, _ = decompose(program(4, body.replace("INPUT", "x")), force=False, chip="7x")
    hidden, context = decompose(program(4, body.replace("INPUT", "h")), force=False, chip="7x")
    assert permutes(alone)
    assert not permutes(hidden)
    assert "other work hides" in context.refusals[0].text


@pytest.mark.parametrize(("slowdown", "ways"), [(0.1, "one way"), (4, "both ways")])
def test_it_goes_both_ways_when_one_cannot_keep_up(slowdown, ways):
    chip = dataclasses.replace(load_chip("v5p"), permute_slowdown=slowdown)
    _, context = decompose(matmul(4, (1, 4096, 8192, 8192), lhs=(1, FOUR), dtype="bf16"), chip=chip)
    assert ways in context.changes[0].text


@pytest.mark.parametrize("direction", ["one", "both"])
def test_each_block_crosses_each_link_once_on_a_channel_of_its_own(direction):
    after, _ = decompose(matmul(4, (1, 8, 6, 4), lhs=(1, FOUR)), direction=direction, form="unrolled")
    assert sent_bytes(after) == 3 * (2 * 6 * 4)
    assert len({permute.attr("channel_id") for permute in permutes(after)}) == len(permutes(after))


def test_a_long_ring_is_a_loop_of_known_length():
    after, _ = decompose(matmul(64, (1, 64, 8, 8), lhs=(1, [range(64)])), direction="one")
    (loop,) = after.find("while")
    assert TripCounts(after).of(loop) == 31  # 63 transfers: two a trip, and one after the loop
    assert len(permutes(after)) == 3


@pytest.mark.parametrize(
    ("devices", "sums", "dtype"),
    [(8, "auto", "bf16"), (16, "auto", "f32"), (4, "wide", "f32"), (16, "narrow", "bf16")],
)
def test_sums_travel_in_f32_where_the_ring_is_long(devices, sums, dtype):
    after, _ = decompose(
        matmul(devices, (1, 16, 8, 8), scatter=(1, [range(devices)]), dtype="bf16"), sums=sums
    )
    assert {permute.shape.dtype for permute in permutes(after)} == {dtype}


@pytest.mark.parametrize(("dtype", "term"), [("bf16", "bf16"), ("f16", "f32")])
def test_a_contracting_gather_adds_in_f32(dtype, term):
    after, _ = decompose(matmul(4, (1, 8, 8, 8), lhs=(2, FOUR), dtype=dtype), form="unrolled")
    assert {add.shape.dtype for add in after.entry.find("add") if add.shape.dims} == {"f32"}
    assert {dot.shape.dtype for dot in after.find("dot")} == {term}


@pytest.mark.parametrize(
    ("chip", "topology"),
    [("v5p", "2x2x1"), ("v5p", "4x4x4"), ("v6e", "8x16"), ("7x", "2x4x4"), ("v5e", "3x4")],
)
def test_rings_use_only_links_between_neighbours(chip, topology):
    machine = resolve_machine(None, chip=chip, topology=topology)
    torus, count = Torus(machine), machine.devices
    step = next(step for step in range(count // 2, count) if math.gcd(step, count) == 1)
    group = tuple(device * step % count for device in range(count))
    ring = shortest_ring((group,), torus)
    routes = torus.routes(ring.pairs((1, -1)))
    assert sorted(ring.orders[0]) == sorted(group)
    assert (routes.load, routes.hops) == (1, 1)


def test_a_group_that_already_follows_the_links_keeps_its_order():
    after, _ = decompose(matmul(4, (1, 8, 4, 4), lhs=(1, FOUR)), chip="v6e", direction="one")
    assert source_target_pairs(permutes(after)[0]) == ((0, 3), (1, 0), (2, 1), (3, 2))


GOLDEN = {
    "gather": (matmul(3, (1, 6, 4, 5), lhs=(1, [[2, 0, 1]])), "one", "unrolled"),
    "gather_rolled": (matmul(4, (1, 3, 8, 5), rhs=(1, FOUR), dtype="bf16"), "one", "rolled"),
    "scatter": (matmul(2, (1, 4, 3, 5), scatter=(1, [[0, 1]]), dtype="bf16"), "both", "unrolled"),
    "cannon": (
        matmul(4, (1, 3, 4, 5), lhs=(2, mesh_groups((2, 2), 1)), rhs=(1, mesh_groups((2, 2), 0))),
        "one",
        "unrolled",
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden(hlo_golden, assert_same_results, name):
    before, direction, form = GOLDEN[name]
    after, _ = decompose(before, direction=direction, form=form, chip="v6e")
    assert_same_results(before, after)
    hlo_golden(after)


def test_a_matmul_that_once_drove_a_fused_collective_is_found():
    fused = f"""
async_collective_fusion.1 {{
  p = f32[8,4] parameter(0)
  q = f32[4,4] parameter(1)
  ROOT r = f32[8,4] dot(p, q), {MATMUL}
}}"""
    body = f"""
  shard = f32[2,4] parameter(0)
  w = f32[4,4] parameter(1)
  x = f32[8,4] all-gather(shard), {over(FOUR)}, dimensions={{0}}
  y = f32[8,4] fusion(x, w), kind=kOutput, calls=async_collective_fusion.1"""
    after, _ = decompose(program(4, body, others=fused))
    assert not after.find("all-gather", "fusion")
