"""What the Builder makes is run under XLA, against the same thing written as text."""

import pytest

import hlotool
from hlotool.rewrite import Builder, attributes, device_groups
from tests.rewrite.programs import ARGUMENTS, GROUPS, loop_parts, module_of, run_loop


def built(make, header="num_partitions=4"):
    module = module_of(ARGUMENTS + "ROOT r = f32[4,8] negate(x)", header=header)
    b = Builder(module.entry)
    module.entry.root = b.op("tuple", *make(b, *module.entry.parameters))
    return hlotool.parse(str(module))


def test_dots_reductions_collectives_and_loops(assert_same_results):
    pairs = [[0, 1], [2, 3]]

    def make(b, x, w):
        return [
            b.dot(x, b.collective("all-gather", w, pairs, dimension=0)),
            b.dot(x, w, ([0], [0]), ([1], [1])),
            b.reduce(x, [1], "maximum"),
            b.collective("reduce-scatter", x, pairs, dimension=1),
            b.collective("all-to-all", x, pairs, dimension=0),
            b.collective("collective-permute", x, [(0, 3), (3, 0)]),
            b.loop(range(9, 0, -3), [x, w], lambda b, i, x, w: [b.op("multiply", x, w), w])[0],
        ]

    maximum = "max { p = f32[] parameter(0)\n q = f32[] parameter(1)\n ROOT m = f32[] maximum(p, q) }"
    text = f"""{ARGUMENTS} g = f32[8,8] all-gather(w), dimensions={{0}}, channel_id=1, {GROUPS}
      d = f32[4,8] dot(x, g), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
      xw = f32[4,8] multiply(x, w)
      zero = f32[] constant(0)
      e = f32[8] reduce(xw, zero), dimensions={{0}}, to_apply=sum
      low = f32[] constant(-inf)
      most = f32[4] reduce(x, low), dimensions={{1}}, to_apply=max
      rs = f32[4,4] reduce-scatter(x), dimensions={{1}}, channel_id=2, {GROUPS}, to_apply=sum
      aa = f32[4,8] all-to-all(x), dimensions={{0}}, channel_id=3, replica_groups={{{{0,1}},{{2,3}}}}
      cp = f32[4,8] collective-permute(x), channel_id=4, source_target_pairs={{{{0,3}},{{3,0}}}}
      {run_loop("l", "x", "w", "y")}
      ROOT t = (f32[4,8], f32[8], f32[4], f32[4,4], f32[4,8], f32[4,8], f32[4,8]) tuple(d, e, most, rs, aa, cp, y)"""
    written = module_of(text, maximum + loop_parts("l", "@y = f32[4,8] multiply(@x, @w)"))
    assert_same_results(written, built(make))


@pytest.mark.parametrize(
    "header", ["num_partitions=4", "replica_count=4", "replica_count=2, num_partitions=2"]
)
def test_groups_are_device_numbers_in_any_module(header):
    module = built(lambda b, x, w: [b.collective("all-reduce", x, [[0, 3], [1, 2]])], header)
    assert device_groups(*module.find("all-reduce")) == ((0, 3), (1, 2))


@pytest.mark.parametrize(
    ("dtype", "reducer", "start"),
    [
        ("s8", "maximum", -128),
        ("u8", "minimum", 255),
        ("s32", "and", -1),
        ("u8", "and", 255),
        ("pred", "and", 1),
    ],
)
def test_a_reduction_starts_from_its_identity(dtype, reducer, start):
    module = built(lambda b, x, w: [b.reduce(b.convert(x, dtype), [0], reducer)])
    assert attributes.constant_values(*module.find("constant")) == [start]


def test_what_is_written_is_read_back():
    def make(b, x, w):
        padded = b.op("pad", x, b.constant(0, "f32"), padding=[(1, 2, 0), (0, 0, 1)])
        return [
            b.op("slice", padded, slice=[(0, 7, 2), (1, 4, 1)]),
            b.constant([[1, 2, 3], [4, 5, 6]], "s32"),
        ]

    part, table = built(make).entry.root.operands
    assert (part.shape.dims, attributes.slice_bounds(part)) == ((4, 3), [(0, 7, 2), (1, 4, 1)])
    assert attributes.padding(part.operands[0]) == [(1, 2, 0), (0, 0, 1)]
    assert (table.shape.dims, attributes.constant_values(table)) == ((2, 3), [1, 2, 3, 4, 5, 6])
    part.set_attrs(slice=None)
    assert part.attrs == {}


def test_replacing_many_spares_a_replacement_that_reads_its_original():
    entry = module_of(
        ARGUMENTS + "n = f32[4,8] negate(x)\n e = f32[4,8] exponential(w)\n ROOT t = tuple(n, e, n)"
    ).entry
    b, (n, e, _) = Builder(entry), entry.root.operands
    wrapped, other = b.op("abs", n), b.op("tanh", entry["w"])
    entry.replace_all({n: wrapped, e: other})
    assert (entry.root.operands, wrapped.operands, e in entry) == ((wrapped, other, wrapped), (n,), False)
