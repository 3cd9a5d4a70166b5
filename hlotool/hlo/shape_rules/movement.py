"""Shapes of opcodes that move data."""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.hlo import attributes
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Layout, Shape
from hlotool.hlo.shape_rules.table import (
    UNKNOWN,
    Mismatch,
    named_dimensions,
    one_or_tuple,
    require,
    require_same,
    shape_rule,
)


@shape_rule("reshape")
def _reshape(op: Instruction, x: Shape) -> Shape:
    if op.shape is UNKNOWN or "?" in x.dynamic + op.shape.dynamic:
        return op.shape
    if x.element_count != op.shape.element_count:
        raise Mismatch(
            f"{x.element_count} elements can't become {op.shape.element_count}: "
            f"it reshapes {x.bare} to {op.shape.bare}"
        )
    return op.shape


@shape_rule("bitcast", "bitcast-convert")
def _declared(op: Instruction, x: Shape) -> Shape:
    return op.shape


@shape_rule("broadcast")
def _broadcast(op: Instruction, x: Shape) -> Shape:
    if op.shape is not UNKNOWN and x.dims:
        sizes = [op.shape.dims[d] for d in named_dimensions(op, op.shape.rank)]
        if len(sizes) != x.rank or any(a not in (1, b) for a, b in zip(x.dims, sizes, strict=True)):
            raise Mismatch(f"{x.bare} doesn't fit dimensions={op.attr('dimensions')} of {op.shape.bare}")
    return op.shape


@shape_rule("transpose")
def _transpose(op: Instruction, x: Shape) -> Shape:
    order = named_dimensions(op, x.rank)
    require(len(order) == x.rank, "its dimensions must name every dimension of its operand")
    # As in XLA, the layout is the one that leaves the data where it is.
    layout = Layout(tuple(order.index(d) for d in x.minor_to_major)) if x.dims else None
    return Shape(x.dtype, tuple(x.dims[d] for d in order), layout)


@shape_rule("reverse", "shuffle")
def _reorder(op: Instruction, x: Shape) -> Shape:
    named_dimensions(op, x.rank)
    return x


@shape_rule("slice")
def _slice(op: Instruction, x: Shape) -> Shape:
    bounds = attributes.slice_bounds(op)
    if len(bounds) != x.rank or not all(0 <= b[0] <= b[1] <= n for b, n in zip(bounds, x.dims, strict=True)):
        raise Mismatch(f"slice={op.attr('slice')} doesn't lie within {x.bare}")
    return x.with_dims(-(-(limit - start) // stride) for start, limit, stride in bounds)


def _require_inside(sizes: Sequence[int], x: Shape) -> None:
    if len(sizes) != x.rank or not all(0 <= a <= b for a, b in zip(sizes, x.dims, strict=True)):
        raise Mismatch(f"a slice of {list(sizes)} doesn't fit in {x.bare}")


def _require_offsets(offsets: Sequence[Shape], x: Shape) -> None:
    as_one_vector = len(offsets) == 1 and offsets[0].dims == (x.rank,)
    if len(offsets) != x.rank and not as_one_vector:
        raise Mismatch(f"it has {len(offsets)} offsets for the {x.rank} dimensions of {x.bare}")


@shape_rule("dynamic-slice")
def _dynamic_slice(op: Instruction, x: Shape, *offsets: Shape) -> Shape:
    sizes = op.ints("dynamic_slice_sizes")
    _require_inside(sizes, x)
    _require_offsets(offsets, x)
    return x.with_dims(sizes)


@shape_rule("dynamic-update-slice")
def _dynamic_update_slice(op: Instruction, x: Shape, update: Shape, *offsets: Shape) -> Shape:
    _require_inside(update.dims, x)
    _require_offsets(offsets, x)
    return x


@shape_rule("concatenate")
def _concatenate(op: Instruction, *parts: Shape) -> Shape:
    along = named_dimensions(op, parts[0].rank)[0]
    for part in parts[1:]:
        require_same("its operands differ", parts[0].with_dim(along, 1), part.with_dim(along, 1))
    return parts[0].with_dim(along, sum(part.dims[along] for part in parts))


@shape_rule("pad")
def _pad(op: Instruction, x: Shape, value: Shape) -> Shape:
    config = attributes.padding(op) if x.dims else []
    require(len(config) == x.rank, "its padding must cover every dimension of its operand")
    return x.with_dims(
        low + high + n + max(n - 1, 0) * interior
        for n, (low, high, interior) in zip(x.dims, config, strict=True)
    )


@shape_rule("gather")
def _gather(op: Instruction, table: Shape, indices: Shape) -> Shape:
    sizes = op.ints("slice_sizes")
    _require_inside(sizes, table)
    dropped = op.ints("collapsed_slice_dims") + op.ints("operand_batching_dims")
    vector = op.integer("index_vector_dim")
    window = [size for d, size in enumerate(sizes) if d not in dropped]
    batch = [size for d, size in enumerate(indices.dims) if d != vector]
    offset_dims, rank = op.ints("offset_dims"), len(window) + len(batch)
    return Shape(table.dtype, tuple((window if d in offset_dims else batch).pop(0) for d in range(rank)))


@shape_rule("scatter")
def _scatter(op: Instruction, *shapes: Shape) -> Shape:
    require(len(shapes) % 2 == 1, "it needs as many updates as targets, with the indices between them")
    return one_or_tuple(shapes[: len(shapes) // 2])


@shape_rule("sort")
def _sort(op: Instruction, *shapes: Shape) -> Shape:
    named_dimensions(op, shapes[0].rank)
    return one_or_tuple(shapes)
