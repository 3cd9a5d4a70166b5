"""Forced rewrites, run under XLA against the original."""

import random

import pytest

import hlotool
from tests.passes.decompose.cases import MATMUL, decompose, matmul, mesh_groups, over, program

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter")
OPTIONS = [{"direction": d, "form": f} for d in ("one", "both") for f in ("unrolled", "rolled")]
ONE_UNROLLED, ONE_ROLLED, BOTH_UNROLLED, BOTH_ROLLED = OPTIONS
FOUR = [[2, 0, 3, 1]]


def ids(options):
    return "-".join(options.values()) if isinstance(options, dict) else None


@pytest.fixture
def check(assert_same_results):
    """Rewrites, compares, and returns the new module and what the pass said that it did."""

    def run(before, options, *, left=()):
        after, context = decompose(before, **options)
        assert sorted(collective.opcode for collective in after.find(*COLLECTIVES)) == list(left)
        assert_same_results(before, after)
        return after, " ".join(change.text for change in context.changes)

    return run


@pytest.mark.parametrize(
    ("side", "along", "role", "devices", "options"),
    [
        ("lhs", 0, "batch", 3, BOTH_UNROLLED),
        ("lhs", 1, "free", 8, BOTH_ROLLED),
        ("lhs", 2, "contracting", 4, ONE_ROLLED),
        ("rhs", 0, "batch", 2, ONE_ROLLED),
        ("rhs", 1, "contracting", 3, BOTH_ROLLED),
        ("rhs", 2, "free", 4, ONE_UNROLLED),
    ],
    ids=ids,
)
def test_a_gather_on_any_dimension_of_either_operand(check, side, along, role, devices, options):
    group = random.Random(devices).sample(range(devices), devices)
    before = matmul(devices, [2 * devices] * 4, **{side: (along, [group])})
    after, said = check(before, options)
    assert f"on a {role} dimension" in said
    assert ("both ways" in said) == (options["direction"] == "both")
    assert bool(after.find("while")) == (options["form"] == "rolled")


@pytest.mark.parametrize(
    ("along", "devices", "options"),
    [(0, 2, ONE_UNROLLED), (1, 3, ONE_ROLLED), (2, 4, BOTH_UNROLLED), (1, 8, BOTH_ROLLED)],
    ids=ids,
)
def test_a_reduce_scatter_on_any_dimension(check, along, devices, options):
    group = random.Random(devices).sample(range(devices), devices)
    check(matmul(devices, [2 * devices] * 4, scatter=(along, [group]), dtype="bf16"), options)


@pytest.mark.parametrize("options", [ONE_ROLLED, BOTH_UNROLLED], ids=ids)
def test_an_all_reduce_whose_size_the_group_does_not_divide(check, options):
    before = matmul(3, (1, 7, 5, 1), reduce=[[1, 2, 0]], dtype="s32")
    _, said = check(before, options, left=["all-gather"])
    assert ("both ways" in said) == (options["direction"] == "both")


@pytest.mark.parametrize("axis", range(3))
def test_each_axis_of_a_shuffled_mesh(check, axis):
    groups = mesh_groups((2, 2, 2), axis, [5, 0, 3, 6, 1, 7, 2, 4])
    collective = [{"lhs": (1, groups)}, {"rhs": (1, groups)}, {"scatter": (2, groups)}][axis]
    check(matmul(8, (2, 4, 4, 4), **collective), OPTIONS[axis])


def test_a_shard_of_one_row_is_halved_along_another_dimension(check):
    _, said = check(matmul(4, (1, 6, 4, 3), lhs=(2, FOUR)), BOTH_ROLLED)
    assert "both ways" in said


@pytest.mark.parametrize(
    ("mesh", "options"),
    [((2, 2), ONE_UNROLLED), ((2, 4), BOTH_UNROLLED), ((4, 2), ONE_ROLLED), ((2, 3), BOTH_ROLLED)],
    ids=ids,
)
def test_cannon_on_any_rectangle(check, mesh, options):
    devices = mesh[0] * mesh[1]
    order = random.Random(devices).sample(range(devices), devices)
    rows, columns = (mesh_groups(mesh, axis, order) for axis in (1, 0))
    _, said = check(matmul(devices, (1, 3, 24, 5), lhs=(2, rows), rhs=(1, columns)), options)
    assert f"rings of {mesh[1]} x {mesh[0]}" in said


@pytest.mark.parametrize(
    ("options", "reduction"), [(BOTH_UNROLLED, "scatter"), (ONE_ROLLED, "reduce")], ids=ids
)
def test_cannon_with_a_reduction_along_a_third_axis(check, options, reduction):
    x, y, z = (mesh_groups((2, 2, 2), axis) for axis in range(3))
    last = {"scatter": (1, z)} if reduction == "scatter" else {"reduce": z}
    before = matmul(8, (1, 4, 8, 6), lhs=(2, y), rhs=(1, x), dtype="bf16", **last)
    _, said = check(before, options, left=["all-gather"] * (reduction == "reduce"))
    assert "rings of 2 x 2" in said


@pytest.mark.parametrize(("lhs", "rhs", "options"), [(1, 2, ONE_ROLLED), (2, 0, BOTH_UNROLLED)], ids=ids)
def test_both_operands_gathered_along_different_dimensions(check, lhs, rhs, options):
    rows, columns = (mesh_groups((2, 3), axis) for axis in range(2))
    check(matmul(6, (6, 12, 12, 6), lhs=(lhs, columns), rhs=(rhs, rows)), options)


def test_both_operands_gathered_by_the_same_devices_travel_together(check):
    after, _ = check(matmul(4, (1, 3, 8, 5), lhs=(2, FOUR), rhs=(1, FOUR)), ONE_UNROLLED)
    assert len(after.find("collective-permute")) == 2 * 3


@pytest.mark.parametrize("options", [ONE_UNROLLED, BOTH_ROLLED], ids=ids)
def test_it_looks_through_what_the_partitioner_puts_in_between(check, options):
    before = program(
        4,
        f"""
  shard = bf16[1,6,4] parameter(0)
  gathered = bf16[4,6,4] all-gather(shard), {over(FOUR)}, dimensions={{0}}
  turned = bf16[6,4,4] transpose(gathered), dimensions={{1,0,2}}
  flat = bf16[6,16] reshape(turned)
  wide = f32[6,16] convert(flat)
  scale = f32[16] parameter(1)
  scales = f32[6,16] broadcast(scale), dimensions={{1}}
  x = f32[6,16] multiply(scales, wide)
  w = f32[16,8] parameter(2)
  y = f32[6,8] dot(x, w), {MATMUL}
  v = f32[8,8] parameter(3)
  first = f32[6,8] dot(y, v), {MATMUL}
  u = f32[6,8] parameter(4)
  second = f32[6,8] dot(u, v), {MATMUL}
  both = f32[6,8] add(first, second)
  back = f32[8,6] transpose(both), dimensions={{1,0}}
  split = f32[1,4,2,6] reshape(back)
  narrow = bf16[1,4,2,6] convert(split)
  z = bf16[1,1,2,6] reduce-scatter(narrow), {over(FOUR)}, dimensions={{1}}, to_apply=sum""",
        dtype="bf16",
    )
    after, _ = check(before, options)
    assert {permute.shape.dtype for permute in after.find("collective-permute")} == {"bf16"}


@pytest.mark.parametrize("options", [ONE_UNROLLED, BOTH_ROLLED], ids=ids)
def test_one_ring_serves_several_matmuls_and_other_readers(check, options):
    before = program(
        4,
        f"""
  shard = f32[2,6] parameter(0)
  x = f32[8,6] all-gather(shard), {over(FOUR)}, dimensions={{0}}
  w = f32[6,4] parameter(1)
  v = f32[6,4] parameter(2)
  u = f32[3,8] parameter(3)
  gate = f32[8,4] dot(x, w), {MATMUL}
  up = f32[8,4] dot(x, v), {MATMUL}
  squashed = f32[8,4] tanh(gate)
  hidden = f32[8,4] multiply(squashed, up)
  summed = f32[3,6] dot(u, x), {MATMUL}
  later = f32[6,4] dot(x, hidden), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
  all = (f32[3,6], f32[6,4], f32[8,6]) tuple(summed, later, x)""",
    )
    after, said = check(before, options)
    assert "%gate, %up, %summed" in said
    assert all(tanh.shape.element_count < 8 * 4 for tanh in after.find("tanh"))
    if options is ONE_UNROLLED:
        assert len(after.find("collective-permute")) == 3


def test_members_of_combined_collectives(check):
    before = program(
        4,
        f"""
  a = f32[2,6] parameter(0)
  b = f32[1,4] parameter(1)
  c = f32[3,4] parameter(2)
  gathered = (f32[4,4], f32[8,6], f32[12,4]) all-gather(b, a, c), {over(FOUR)}, dimensions={{0}}
  x = f32[8,6] get-tuple-element(gathered), index=1
  other = f32[4,4] get-tuple-element(gathered), index=0
  another = f32[12,4] get-tuple-element(gathered), index=2
  w = f32[6,4] parameter(3)
  y = f32[8,4] dot(x, w), {MATMUL}
  z = (f32[4,4], f32[8,4]) all-reduce(other, y), {over(FOUR)}, to_apply=sum
  all = ((f32[4,4], f32[8,4]), f32[12,4]) tuple(z, another)""",
    )
    after, said = check(before, ONE_UNROLLED, left=["all-gather", "all-gather", "all-reduce"])
    assert sorted(len(gather.operands) for gather in after.find("all-gather")) == [1, 2]
    assert said.count("operand 1") == 2


def test_replicas_rather_than_partitions(check):
    before = matmul(4, (1, 8, 4, 4), lhs=(1, FOUR)).replace("num_partitions", "replica_count")
    after, _ = check(
        before.replace("channel_id=1, ", "").replace(", use_global_device_ids=true", ""), BOTH_ROLLED
    )
    assert after.find("replica-id")
    assert all(permute.attr("channel_id") is None for permute in after.find("collective-permute"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ffn_sequence_parallel", BOTH_UNROLLED),
        ("fp8_layer", ONE_ROLLED),
        ("ffn_tensor_parallel", ONE_ROLLED),
    ],
    ids=ids,
)
def test_samples(assert_same_results, samples, name, options):
    before = hlotool.load(samples / f"dumps/{name}.small.hlo")
    after, context = decompose(before, **options)
    assert context.changes
    assert_same_results(before, after)


@pytest.mark.parametrize(
    ("seed", "devices", "options"),
    [(1, 2, ONE_ROLLED), (3, 3, BOTH_UNROLLED), (5, 4, BOTH_ROLLED), (7, 8, ONE_UNROLLED)],
    ids=ids,
)
def test_random_programs(assert_same_mathematics, random_program, seed, devices, options):
    before = random_program(seed, devices)
    after, context = decompose(before, **options)
    assert context.changes
    assert_same_mathematics(before, after)
