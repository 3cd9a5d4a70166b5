"""What the Builder makes is run under XLA, against the same thing written as text."""

import numpy as np
import pytest

import hlotool
from hlotool.rewrite import Builder, attributes, device_groups, replace_each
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


def test_a_negative_dimension_counts_from_the_end(assert_same_results):
    def make(last, first):
        def all_of(b, x, w):
            at = b.constant(2, "s32")
            return [
                b.slice(x, last, 1, 3),
                b.dynamic_slice(x, last, at, 4),
                b.dynamic_update_slice(x, b.slice(w, 1, 0, 2), last, at),
                b.dot(x, w, ([last], [last])),
                b.dot(x, w, ([last], [last]), ([first], [first])),
                b.reduce(x, [last]),
                b.collective("all-to-all", x, [[0, 1], [2, 3]], dimension=last),
            ]

        return built(all_of)

    assert_same_results(make(1, 0), make(-1, -2))


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.slice(x, 2, 0, 1),
        lambda b, x: b.dynamic_slice(x, 2, b.constant(1, "s32"), 1),
        lambda b, x: b.dynamic_slice(x, 0, b.constant(1, "f32"), 1),
        lambda b, x: b.dynamic_slice(x, 0, b.constant([1, 2], "s32"), 1),
        lambda b, x: b.dot(x, x, ([0], [0]), ([0], [0])),
        lambda b, x: b.op("dot", x, x, lhs_contracting_dims=[-1], rhs_contracting_dims=[-1]),
        lambda b, x: b.collective("all-to-all", x, [[0, 1], [2, 3]]),
        lambda b, x: b.constant(2.5, "s32"),
        lambda b, x: b.constant(-1, "u32"),
        lambda b, x: b.constant(128, "s8"),
        lambda b, x: b.constant("1", "f32"),
    ],
)
def test_what_xla_would_refuse_or_misread_is_refused_at_once(make):
    with pytest.raises(hlotool.HloError):
        built(lambda b, x, w: [make(b, x)])


def test_by_default_a_dot_sums_no_batch_dimension():
    def make(b, x, w):
        lhs, rhs = b.reshape(x, [2, 4, 4]), b.reshape(w, [4, 4, 2])
        return [b.dot(lhs, rhs, batch=([0], [2]))]

    (dot,) = built(make).find("dot")
    assert (dot.ints("lhs_contracting_dims"), dot.ints("rhs_contracting_dims")) == ((2,), (0,))


def test_constants_of_numpy_and_of_any_kind_of_number(assert_same_results):
    values = [(np.arange(4).reshape(2, 2), "f32"), (True, "f32"), (1 - 2j, "c64"), (np.float32(3), "s32")]
    text = """a = f32[2,2] constant({{0,1},{2,3}})\n b = f32[] constant(1)\n c = c64[] constant((1,-2))
      d = s32[] constant(3)\n ROOT t = (f32[2,2], f32[], c64[], s32[]) tuple(a, b, c, d)"""
    assert_same_results(module_of(ARGUMENTS + text), built(lambda b, *_: [b.constant(*v) for v in values]))


@pytest.mark.parametrize("step", [1, -1])
def test_replacing_many_follows_a_chain(step):
    module = module_of(
        "x = f32[] parameter(0)\n a = f32[] copy(x)\n b = f32[] copy(a)\n ROOT c = f32[] copy(b)"
    )
    module.entry.replace_all({copy: copy.operands[0] for copy in module.find("copy")[::step]})
    assert module.entry.instructions == (module.entry.root,) == module.entry.parameters


def test_a_rule_may_remove_what_it_has_made_needless():
    module = module_of(
        "x = f32[] parameter(0)\n a = f32[] negate(x)\n b = f32[] negate(a)\n ROOT c = f32[] abs(b)"
    )

    def rule(op):
        if op.name == "b":
            op.set_operand(0, module.entry["x"])
            module.entry.remove(module.entry["a"])
            return op.operands[0]
        return None

    assert replace_each(module.entry, rule) == 1
    assert [op.name for op in module.entry] == ["x", "c"]
