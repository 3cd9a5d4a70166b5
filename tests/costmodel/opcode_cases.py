"""One instruction of each costed opcode, for any three sizes."""

from typing import NamedTuple

from hlotool.hlo import opcodes
from tests.fixtures.hlo_text import CONTRACT, ON_ALL

DEVICES = 4
COMPUTATIONS = """
less { x = f32[] parameter(0) y = f32[] parameter(1) ROOT s = pred[] compare(x, y), direction=LT }
step {
  x = f32[] parameter(0) y = f32[] parameter(1) s = f32[] add(x, y) ROOT t = (f32[], f32[]) tuple(s, s)
}"""
GROUP = "replica_groups={{0,1,2,3}}"
PAIRS = "{{0,1},{1,2},{2,3},{3,0}}"


class Case(NamedTuple):
    opcode: str
    result: str
    operands: list
    attributes: str = ""
    flops: float = 0
    """Of matmuls."""
    least_bytes: float | None = None
    """By default, its operands and results once each."""


def cases(a, b, c, t):
    """`t` is the element type, where the opcode takes any."""
    x, f, row = f"{t}[{a},{b}]", f"f32[{a},{b}]", f"f32[{b}]"
    yield from _elementwise(a, b, t)
    yield from _matmuls(a, b, c, t)
    yield from _movements(a, b, c, t)
    yield from _transfers(a, b, t)
    norm = "epsilon=0.001, feature_index=1"
    yield Case("batch-norm-grad", f"({f}, {row}, {row})", [f, row, row, row, f], norm)
    yield Case("batch-norm-inference", f, [f, row, row, row, row], norm)
    yield Case("batch-norm-training", f"({f}, {row}, {row})", [f, row, row], norm)
    yield Case("cholesky", f"f32[{a},{b},{b}]", [f"f32[{a},{b},{b}]"], "lower=true")
    yield Case("fft", f"c64[{a},{b}]", [f"c64[{a},{b}]"], f"fft_type=FFT, fft_length={{{b}}}")
    yield Case("iota", x, [], "iota_dimension=1")
    yield Case("map", f, [f, f], "dimensions={0,1}, to_apply=add")
    yield Case("reduce", row, [f, "f32[]"], "dimensions={0}, to_apply=add")
    yield Case("reduce", f"f32[{a}]", [f, "f32[]"], "dimensions={1}, to_apply=add")
    running = f"window={{size=1x{b} pad=0_0x{b - 1}_0}}"
    yield Case("reduce-window", f, [f, "f32[]"], f"{running}, to_apply=add")
    yield Case("reduce-window", f, [f, "f32[]"], f"window={{size=1x{c} pad=0_0x{c - 1}_0}}, to_apply=add")
    yield Case("rng", f, ["f32[]", "f32[]"], "distribution=rng_uniform")
    yield Case("rng-bit-generator", f"(u64[2], u32[{a},{b}])", ["u64[2]"], "algorithm=rng_default")
    yield Case("rng-get-and-update-state", "u64[2]", [], "delta=1")
    yield Case("scan", f"({f}, {row})", [f, row], "dimensions={0}, num_carries=1, to_apply=step")
    pooled = "window={size=1x2 stride=1x2}, select=less, scatter=add"
    yield Case("select-and-scatter", f"f32[{a},{2 * b}]", [f"f32[{a},{2 * b}]", f, "f32[]"], pooled)
    yield Case("sort", f, [f], "dimensions={1}, to_apply=less")
    yield Case("topk", f"({x}, s32[{a},{b}])", [f"{t}[{a},{b + c}]"], f"k={b}, largest=true")
    yield Case("triangular-solve", f, [f"f32[{a},{a}]", f], "left_side=true, lower=true")


def _elementwise(a, b, t):
    """Follows from the table, so an ordinary new opcode needs nothing here."""
    x, test, pair = (f"{dtype}[{a},{b}]" for dtype in (t, "pred", "c64"))
    f = f"f32[{a},{b}]"
    odd = [
        Case("compare", test, [x, x], "direction=LT"),
        Case("complex", pair, [f, f]),
        Case("convert", f"f8e4m3fn[{a},{b}]", [x]),
        Case("imag", f, [pair]),
        Case("is-finite", test, [f]),
        Case("real", f, [pair]),
        Case("select", x, [test, x, x]),
    ]
    yield from odd
    for opcode in sorted(opcodes.ELEMENTWISE - {case.opcode for case in odd}):
        yield Case(opcode, x, [x] * opcodes.ROWS[opcode].operands)


def _matmuls(a, b, c, t):
    lhs, rhs, out, flops = f"{t}[{a},{b}]", f"{t}[{b},{c}]", f"{t}[{a},{c}]", 2 * a * b * c
    yield Case("dot", out, [lhs, rhs], CONTRACT, flops)
    yield Case("dot-general", out, [lhs, rhs], CONTRACT, flops)
    yield Case("scaled-dot", out, [lhs, rhs, f"{t}[{a},1]", f"{t}[1,{c}]"], CONTRACT, flops)
    batched = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={1}"
    stacks = [f"{t}[512,{a},{b}]", f"{t}[512,{b},{c}]"]
    yield Case("dot", f"{t}[512,{a},{c}]", stacks, batched, 512 * flops)
    yield Case(
        "ragged-dot",
        f"{t}[512,{a},{c}]",
        [*stacks, "s32[4]"],
        f"{batched}, lhs_ragged_dims={{0}}",
        512 * flops,
    )
    rows, sizes = 4 * a + c, f"s32[{c}]"  # so that no group need be empty
    lhs, flops = f"{t}[{rows},{b}]", 2 * rows * b * 384
    for weights, summed in ((f"{t}[{c},{b},384]", 1), (f"{t}[{c},384,{b}]", 2)):
        dims = f"lhs_contracting_dims={{1}}, rhs_contracting_dims={{{summed}}}, rhs_group_dims={{0}}"
        yield Case(
            "ragged-dot", f"{t}[{rows},384]", [lhs, weights, sizes], f"{dims}, lhs_ragged_dims={{0}}", flops
        )
    dims = "lhs_contracting_dims={0}, rhs_contracting_dims={0}, lhs_ragged_dims={0}"
    yield Case("ragged-dot", f"{t}[{c},{b},384]", [lhs, f"{t}[{rows},384]", sizes], dims, flops)
    image, window = f"{t}[8,{a + 2},{b}]", "dim_labels=b0f_0io->b0f, window={size=3}"
    yield Case("convolution", f"{t}[8,{a},{c}]", [image, f"{t}[3,{b},{c}]"], window, 48 * a * b * c)
    depthwise = f"{window}, feature_group_count={b}"
    yield Case("convolution", f"{t}[8,{a},{b * c}]", [image, f"{t}[3,1,{b * c}]"], depthwise, 48 * a * b * c)


def _movements(a, b, c, t):
    x, tall, index = f"{t}[{a},{b}]", f"{t}[{a + c},{b}]", "s32[]"
    moved = 2 * a * b * {"bf16": 2, "s8": 1}.get(t, 4)
    tiled = "{1,0:T(8,128)}"  # before layouts, a change of view is free
    yield Case("bitcast-convert", f"s32[{a},{b}]{tiled}", [f"f32[{a},{b}]{tiled}"])
    yield Case("broadcast", x, [f"{t}[{b}]"], "dimensions={1}")
    yield Case("concatenate", tall, [x, f"{t}[{c},{b}]"], "dimensions={0}")
    yield Case("copy", x + "{0,1:T(8,128)}", [x + tiled])
    yield Case("dynamic-reshape", f"{t}[<={a * b}]", [x, index])
    yield Case("dynamic-slice", x, [tall, index, index], f"dynamic_slice_sizes={{{a},{b}}}", 0, moved)
    yield Case("dynamic-update-slice", tall, [tall, x, index, index], "", 0, moved)
    rows = "index_vector_dim=1, offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}"
    yield Case("gather", x, [f"{t}[{c},{b}]", f"s32[{a},1]"], f"{rows}, slice_sizes={{1,{b}}}", 0, moved)
    yield Case("pad", tall, [x, f"{t}[]"], f"padding=0_{c}x0_0")
    yield Case("reshape", f"{t}[{a},{2 * b}]{tiled}", [f"{t}[{2 * a},{b}]{tiled}"])
    yield Case("reverse", x, [x], "dimensions={1}")
    rows = "index_vector_dim=1, update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}"
    table = f"f32[{c},{b}]"
    yield Case(
        "scatter", table, [table, f"s32[{a},1]", f"f32[{a},{b}]"], f"{rows}, to_apply=add", 0, 8 * a * b
    )
    yield Case("shuffle", x, [x], "mode=rotate, dimensions={1}, shifts={1}")
    yield Case("slice", x, [tall], f"slice={{[0:{a}], [0:{b}]}}", 0, moved)
    yield Case("transpose", f"{t}[{b},{a}]", [x], "dimensions={1,0}")


def _transfers(a, b, t):
    x, whole, on_all = f"f32[{a},{b}]", f"f32[{DEVICES * a},{b}]", f"{GROUP}, {ON_ALL}"
    on_channel, size = f"{GROUP}, channel_id=1", 4 * a * b
    yield Case("all-gather", whole, [x], f"dimensions={{0}}, {on_all}")
    yield Case("all-reduce", x, [x], f"to_apply=add, {on_all}")
    yield Case("all-to-all", whole, [whole], f"dimensions={{0}}, {on_channel}")
    yield Case("collective-broadcast", x, [x], on_channel)
    yield Case("collective-permute", x, [x], f"source_target_pairs={PAIRS}, channel_id=1")
    yield Case("collective-reduce", x, [x], f"to_apply=add, {on_all}")
    yield Case("ragged-all-to-all", x, [x, x, *["s32[4]"] * 4], on_channel, 0, 2 * size)
    yield Case("reduce-scatter", x, [whole], f"dimensions={{0}}, to_apply=add, {on_all}")
    yield Case("infeed", f"({x}, token[])", ["token[]"])
    yield Case("outfeed", "token[]", [x, "token[]"])
    yield Case("recv", f"({x}, u32[], token[])", ["token[]"], "channel_id=1, is_host_transfer=true", 0, size)
    yield Case("send", f"({x}, u32[], token[])", [x, "token[]"], "channel_id=1", 0, size)
