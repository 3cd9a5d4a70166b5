"""One rule for each opcode: given how one operand or the result is split, how the others must be.

Most opcodes are described by their axes, as in an einsum. An axis that a rule doesn't list can't
be split, and an opcode without a rule makes the chunks rejoin.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hlotool.hlo import Instruction, attributes, opcodes
from hlotool.passes.overdecompose.split import RESULT, Chunking, Split, dims_of
from hlotool.rewrite import device_groups

Rule = Callable[[Instruction, int, Split], Chunking | str]
RULES: dict[str, Rule] = {}

IDENTITIES = {"add": 0, "multiply": 1, "xor": 0, "maximum": None, "minimum": None, "and": None, "or": None}
"""The reducers whose partial results can be combined. None: using the initial value twice is harmless."""

_MAY_GIVE_TUPLES = frozenset({"reduce", "reduce-window", "sort", "topk"}) | opcodes.COLLECTIVE


class Axis(NamedTuple):
    """One loop of an instruction: its dimension in each operand and in the result, where it has one."""

    operands: tuple[int | None, ...]
    result: int | None


Axes = Callable[[Instruction], Iterable[Axis]]


def chunking_for(op: Instruction, position: int, split: Split) -> Chunking | str:
    """How `op` runs in chunks if its operand at `position` (or its RESULT) is split so, or why it can't."""
    rule = RULES.get(op.opcode)
    if op.opcode == "custom-call":
        return "a kernel or other custom-call is built for its shapes, so only its source can split it"
    if rule is None:
        return f"there is no rule for splitting a {op.opcode}"
    if op.shape.is_tuple and not gives_like_arrays(op):
        return "its results have different shapes"
    for value in (op, *op.operands):
        if any(leaf.dynamic or leaf.memory_space or leaf.is_buffer for leaf in value.shape.leaves()):
            return "it works on a dynamic shape, or on an array outside main memory"
    return rule(op, position, split)


def gives_like_arrays(op: Instruction) -> bool:
    """Whether its result is a tuple whose elements can all be split in one way."""
    elements = op.shape.elements
    alike = all(not element.is_tuple and element.dims == elements[0].dims for element in elements)
    return op.opcode in _MAY_GIVE_TUPLES and bool(elements) and alike


def combiner(op: Instruction) -> str | None:
    """The opcode of a reduce's or a scatter's `to_apply`, if it is one of `IDENTITIES`."""
    opcode, reducer = attributes.reducer_opcode(op), op.callee("to_apply")
    same_type = all(value.shape.dtype == op.shape.dtype for value in (reducer.root, *reducer.parameters))
    return opcode if same_type and opcode in IDENTITIES else None


def _by_axes(*names: str, refusal: str = "it works across the batch") -> Callable[[Axes], Axes]:
    def register(axes: Axes) -> Axes:
        def rule(op: Instruction, position: int, split: Split) -> Chunking | str:
            for axis in axes(op):
                if (axis.result if position == RESULT else axis.operands[position]) == split.dimension:
                    operands = tuple([None if d is None else split.along(d) for d in axis.operands])
                    return Chunking(operands, None if axis.result is None else split.along(axis.result))
            return refusal

        RULES.update(dict.fromkeys(names, rule))
        return axes

    return register


def _carried(op: Instruction, dimensions: Iterable[int]) -> Iterator[Axis]:
    """Axes that keep their place in the result and in every operand but the scalars."""
    for d in dimensions:
        yield Axis(tuple([d if dims_of(operand.shape) else None for operand in op.operands]), d)


def _all_but(op: Instruction, excluded: Iterable[int]) -> Iterator[Axis]:
    return _carried(op, sorted(set(range(len(dims_of(op.shape)))).difference(excluded)))


# Elementwise work and data movement


@_by_axes(*opcodes.ELEMENTWISE, "all-reduce")
def _elementwise(op: Instruction) -> Iterable[Axis]:
    return _all_but(op, ())


@_by_axes("bitcast-convert", refusal="it changes the width of the elements")
def _bitcast_convert(op: Instruction) -> Iterable[Axis]:
    return _all_but(op, ()) if op.shape.dims == op.operands[0].shape.dims else ()


@_by_axes("get-tuple-element", "opt-barrier", refusal="it passes on a tuple that is not split")
def _forwarded(op: Instruction) -> Iterable[Axis]:
    source = op.operands[0]
    return _all_but(op, ()) if not source.shape.is_tuple or gives_like_arrays(source) else ()


@_by_axes("transpose")
def _transpose(op: Instruction) -> Iterable[Axis]:
    return [Axis((source,), d) for d, source in enumerate(op.ints("dimensions"))]


@_by_axes("broadcast", refusal="it repeats its operand along the batch")
def _broadcast(op: Instruction) -> Iterable[Axis]:
    pairs = enumerate(op.ints("dimensions"))
    return [
        Axis((source,), d) for source, d in pairs if op.operands[0].shape.dims[source] == op.shape.dims[d]
    ]


@_by_axes("concatenate", "reverse", "sort", refusal="it joins, reverses or sorts along the batch")
def _along_dimensions(op: Instruction) -> Iterable[Axis]:
    return _all_but(op, op.ints("dimensions"))


@_by_axes("topk", refusal="it takes the top entries along the batch")
def _top_k(op: Instruction) -> Iterable[Axis]:
    return _all_but(op, [op.operands[0].shape.rank - 1])


@_by_axes("slice", "dynamic-slice", "dynamic-update-slice", refusal="it slices along the batch")
def _slice(op: Instruction) -> Iterable[Axis]:
    # XLA clamps an offset to 0 along a dimension that is taken in full, in a chunk as in the whole.
    arrays = 2 if op.opcode == "dynamic-update-slice" else 1
    whole, part = op.operands[0].shape, (op.operands[1] if arrays == 2 else op).shape
    offsets = (None,) * (len(op.operands) - arrays)
    return [Axis((d,) * arrays + offsets, d) for d, size in enumerate(whole.dims) if part.dims[d] == size]


@_by_axes("pad", refusal="it pads the batch")
def _pad(op: Instruction) -> Iterable[Axis]:
    return _all_but(op, [d for d, amounts in enumerate(attributes.padding(op)) if any(amounts)])


@_by_axes("reduce-window", "select-and-scatter", refusal="its window runs along the batch")
def _windowed(op: Instruction) -> Iterable[Axis]:
    return _all_but(op, [d for d, w in enumerate(attributes.window(op)) if w != attributes.WindowDimension()])


def _reshape(op: Instruction, position: int, split: Split) -> Chunking | str:
    known, other = op.operands[0].shape.dims, op.shape.dims
    if position == RESULT:
        known, other = other, known
    # In row-major order, the units come after factors that multiply to `before`.
    before, major = math.prod(known[: split.dimension]) * split.blocks, 1
    for d, size in enumerate(other):
        if size and before % major == 0 and major * size % (before * split.units) == 0:
            found = Split(d, before // major, split.units)
            return Chunking((found,), split) if position == RESULT else Chunking((split,), found)
        major *= size or 1
    return "it spreads the chunks over several dimensions"


RULES["reshape"] = _reshape


# Reductions and matmuls


@_by_axes("reduce", refusal="it reduces over the batch, and its partial results can't be combined")
def _reduce(op: Instruction) -> Iterator[Axis]:
    inputs, reduced = len(op.operands) // 2, op.ints("dimensions")
    for d in range(op.operands[0].shape.rank):
        operands = (d,) * inputs + (None,) * inputs
        if d not in reduced:
            yield Axis(operands, d - sum(other < d for other in reduced))
        elif combiner(op):
            yield Axis(operands, None)


@_by_axes("dot", refusal="it is sparse, or sums truth values")
def _dot(op: Instruction) -> Iterable[Axis]:
    if len(op.operands) != 2 or op.shape.dtype == "pred":
        return ()
    dims = attributes.dot_dimensions(op)
    kept: list[tuple[int | None, ...]] = [*zip(dims.lhs_batch, dims.rhs_batch, strict=True)]
    kept += [(d, None) for d in dims.lhs_free] + [(None, d) for d in dims.rhs_free]
    summed = zip(dims.lhs_contracting, dims.rhs_contracting, strict=True)
    return [Axis(pair, d) for d, pair in enumerate(kept)] + [Axis(pair, None) for pair in summed]


@_by_axes("ragged-dot", refusal="which rows are in each group is only known at run time")
def _ragged_dot(op: Instruction) -> Iterable[Axis]:
    dims, ragged = attributes.dot_dimensions(op), op.ints("lhs_ragged_dims")
    if dims.lhs_batch or op.operands[2].shape.rank != 1 or op.shape.dtype == "pred":
        return ()
    kept: list[tuple[int | None, int | None]] = [(d, None) for d in dims.lhs_free]
    kept += [(None, d) for d in dims.rhs_free if d not in op.ints("rhs_group_dims")]
    first = op.shape.rank - len(kept)  # where the rows are summed over, the groups lead the result
    axes = [Axis((*pair, None), d) for d, pair in enumerate(kept, first)]
    axes += [
        Axis((*pair, None), None) for pair in zip(dims.lhs_contracting, dims.rhs_contracting, strict=True)
    ]
    return [axis for axis in axes if axis.operands[0] not in ragged]


@_by_axes("convolution", refusal="its window or its groups run along the batch")
def _convolution(op: Instruction) -> Iterator[Axis]:
    if len(op.operands) != 2 or op.attr("sparsity_config") or op.shape.dtype == "pred":
        return
    labels = attributes.convolution_labels(op)
    lhs, rhs, output = labels.lhs.index, labels.rhs.index, labels.output.index
    groups_batch = op.integer("batch_group_count", 1) > 1
    groups_features = op.integer("feature_group_count", 1) > 1
    if not groups_batch:
        yield Axis((lhs("b"), None), output("b"))
    if not groups_features:  # in a filter's gradient, the batch is labelled as the input feature
        yield Axis((lhs("f"), rhs("i")), None)
    if not groups_batch and not groups_features:
        yield Axis((None, rhs("o")), output("f"))
    for label, window in zip(labels.spatial, attributes.window(op), strict=True):
        if window == attributes.WindowDimension():
            yield Axis((lhs(label), None), output(label))


# Gather and scatter


def _lookup_axes(
    table: Instruction, indices: Instruction, values: Instruction, names: tuple[str, ...], op: Instruction
) -> Iterator[tuple[int | None, int | None, int]]:
    """Each axis's dimension in the table, in the indices and in the values that are read or written."""
    window, dropped, indexed, table_batch, index_batch = (op.ints(name) for name in names)
    paired = dict(zip(index_batch, table_batch, strict=True))
    index_dims = [d for d in range(indices.shape.rank) if d != op.integer("index_vector_dim")]
    lookups = [d for d in range(values.shape.rank) if d not in window]
    for index_dim, d in zip(index_dims, lookups, strict=True):
        yield paired.get(index_dim), index_dim, d
    table_dims = [d for d in range(table.shape.rank) if d not in dropped + table_batch]
    for table_dim, d in zip(table_dims, window, strict=True):
        if table_dim not in indexed and values.shape.dims[d] == table.shape.dims[table_dim]:
            yield table_dim, None, d


_GATHER = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "operand_batching_dims",
    "start_indices_batching_dims",
)
_SCATTER = (
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


@_by_axes("gather", refusal="it looks rows up across the batch")
def _gather(op: Instruction) -> Iterable[Axis]:
    table, indices = op.operands
    return [Axis(axis[:2], axis[2]) for axis in _lookup_axes(table, indices, op, _GATHER, op)]


@_by_axes("scatter", refusal="it writes across the batch, or the order of its updates matters")
def _scatter(op: Instruction) -> Iterable[Axis]:
    table, indices, updates = op.operands
    any_order = combiner(op) is not None or op.flag("unique_indices")
    axes = _lookup_axes(table, indices, updates, _SCATTER, op)
    return [Axis(axis, axis[0]) for axis in axes if any_order or axis[0] is not None]


# Collectives


@_by_axes("collective-permute", "collective-broadcast", refusal="it updates a buffer in place")
def _permute(op: Instruction) -> Iterable[Axis]:
    return _all_but(op, ()) if len(op.operands) == 1 and not op.shape.is_tuple else ()


@_by_axes("ragged-all-to-all", refusal="which rows it sends is only known at run time")
def _ragged_exchange(op: Instruction) -> Iterable[Axis]:
    """Each chunk sends some columns of the same rows."""
    if op.operands[0].shape.dims[1:] != op.shape.dims[1:]:
        return ()
    columns = [d for d in range(1, op.shape.rank) if d not in op.ints("dimensions")]
    return [Axis((d, d, None, None, None, None), d) for d in columns]


def _exchange(op: Instruction, position: int, split: Split) -> Chunking | str:
    """Along the collective's own dimension, each device's share must hold a part of every chunk."""
    operand = result = split
    if op.ints("dimensions") == (split.dimension,):
        sizes = op.operands[0].shape.dims[split.dimension], dims_of(op.shape)[split.dimension]
        if op.opcode == "all-to-all":
            shares = (len(device_groups(op)[0]),) * 2
        else:
            shares = (sizes[0] // min(sizes), sizes[1] // min(sizes))
        blocks, uneven = divmod(split.blocks, shares[1] if position == RESULT else shares[0])
        # One device in a group of an all-to-all means that the header doesn't count the devices.
        if uneven or (op.opcode == "all-to-all" and shares[0] == 1):
            return "it runs along the batch, and chunks of it would come out in the wrong order"
        operand, result = (split.in_blocks(blocks * share) for share in shares)
    return Chunking((operand,) * len(op.operands), result)


RULES.update(dict.fromkeys(("all-gather", "reduce-scatter", "all-to-all"), _exchange))
