"""Gives a gather or a scatter the batching dimensions that its indices spell out. Results stay the same.

In `x[arange(n)[:, None], chosen]` row i reads only row i, so a device needs only its own rows. XLA's
partitioner sees that if the row numbers are a bare iota beside the op. JAX wraps negative indices and
hoists them out of scans, and the CPU compiler partitions before it simplifies: each device then gets
the whole batch. The TPU's compile of Mixtral's router keeps it local.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo

Callers = Mapping[str, Sequence[Any]]
"""The calls of each function."""

_MOST_STEPS = 64
_MOST_ELEMENTS = 1 << 24
_SAME_VALUE = ("stablehlo.optimization_barrier", "sdy.sharding_constraint")


def name_batching_dimensions(operation: Any, callers: Callers) -> None:
    """Edits a `stablehlo.gather` or a `stablehlo.scatter` in place."""
    is_gather = operation.name == "stablehlo.gather"
    position = 1 if is_gather else len(operation.results)
    indices = operation.operands[position]
    if not _is_made_by(indices, "stablehlo.concatenate"):
        return
    key = "dimension_numbers" if is_gather else "scatter_dimension_numbers"
    kind = hlo.GatherDimensionNumbers if is_gather else hlo.ScatterDimensionNumbers
    numbers = kind(operation.attributes[key])
    names = _GATHER_FIELDS if is_gather else _SCATTER_FIELDS
    window, dropped, batch, index_batch, indexed = (list(getattr(numbers, name)) for name in names)
    parts, along = list(indices.owner.operands), numbers.index_vector_dim
    if indices.owner.attributes["dimension"].value != along or len(parts) != len(indexed):
        return

    pairs = dict(zip(batch, index_batch, strict=True))
    kept: dict[int, Any] = {}
    for dimension, part in zip(indexed, parts, strict=True):
        counted = _counted_dimension(_known(part, callers), _dims(operation.operands[0])[dimension])
        is_last = not kept and dimension == indexed[-1]  # an index vector can't be empty
        if dimension in dropped and counted is not None and counted not in pairs.values() and not is_last:
            pairs[dimension] = counted
        else:
            kept[dimension] = part
    if len(kept) == len(parts):
        return

    with ir.InsertionPoint(operation), operation.location:
        operation.operands[position] = hlo.concatenate(list(kept.values()), along)
    batch = sorted(pairs)
    fields = window, [d for d in dropped if d not in pairs], batch, [pairs[d] for d in batch], list(kept)
    operation.attributes[key] = kind.get(*fields, along)
    operation.attributes["indices_are_sorted"] = ir.BoolAttr.get(False)


_GATHER_FIELDS = (
    "offset_dims",
    "collapsed_slice_dims",
    "operand_batching_dims",
    "start_indices_batching_dims",
    "start_index_map",
)
_SCATTER_FIELDS = (
    "update_window_dims",
    "inserted_window_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
    "scattered_dims_to_operand_dims",
)


def _counted_dimension(values: Any, size: int) -> int | None:
    """The dimension along which they count from 0 to `size`, being equal along all others."""
    if values is None or size < 2 or values.size != size or size not in values.shape:
        return None
    return int(values.shape.index(size)) if (values.ravel() == np.arange(size)).all() else None


def _known(value: Any, callers: Callers, steps: int = _MOST_STEPS) -> Any:
    """Its elements if they depend on no data, with a size of 1 where they are broadcast. Else None."""
    if not steps:
        return None
    if isinstance(value.owner, ir.Block):
        given = [_known(source, callers, steps - 1) for source in _passed_to(value, callers)]
        agree = given and all(each is not None and np.array_equal(each, given[0]) for each in given)
        return given[0] if agree else None
    op, dims = value.owner.operation, _dims(value)
    name = op.name.removeprefix("stablehlo.")
    if op.name in _SAME_VALUE or (
        name == "custom_call" and op.attributes["call_target_name"].value == "Sharding"
    ):
        return _known(op.operands[ir.OpResult(value).result_number], callers, steps - 1)
    if not isinstance(value.type.element_type, ir.IntegerType):
        return None
    if name == "iota":
        along = op.attributes["iota_dimension"].value
        return _held_in(value, _spread(np.arange(min(dims[along], _MOST_ELEMENTS)), [along], len(dims)))
    if name == "constant":
        return _literal(op.attributes["value"], dims)
    if name == "slice":  # as of `jnp.indices`, which stacks them
        part = _sliced_back(op)
        return None if part is None else _known(part, callers, steps - 1)
    if name not in ("add", "broadcast_in_dim", "compare", "convert", "reshape", "select"):
        return None

    operands = []
    for operand in op.operands:
        operands.append(_known(operand, callers, steps // 2 if len(op.operands) > 1 else steps - 1))
        if operands[-1] is None:
            return None
    first = operands[0]
    if np.prod(np.broadcast_shapes(*(each.shape for each in operands))) > _MOST_ELEMENTS:
        return None
    if name == "broadcast_in_dim":
        return _spread(first, list(op.attributes["broadcast_dimensions"]), len(dims))
    if name == "reshape":
        old = _dims(op.operands[0])
        if [n for n in old if n != 1] != [n for n in dims if n != 1]:
            return None
        squeezed = first.squeeze(tuple(d for d, n in enumerate(old) if n == 1))
        return _spread(squeezed, [d for d, n in enumerate(dims) if n != 1], len(dims))
    if name == "compare":  # JAX asks only whether an index is negative
        is_less = hlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value == "LT"
        return first < operands[1] if is_less else None
    if name == "select":
        return np.where(*operands)
    return _held_in(value, sum(operands[1:], first.astype(np.int64)))


def _sliced_back(op: Any) -> Any:
    """The operand of a concatenation that this slice is the whole of, or None."""
    joined = op.operands[0]
    if not _is_made_by(joined, "stablehlo.concatenate") or set(op.attributes["strides"]) != {1}:
        return None
    start = op.attributes["start_indices"][joined.owner.attributes["dimension"].value]
    for part in joined.owner.operands:
        if start == 0 and _dims(part) == _dims(op.result):
            return part
        start -= _dims(part)[joined.owner.attributes["dimension"].value]
    return None


def _passed_to(argument: Any, callers: Callers) -> list[Any]:
    """All that a function's argument, or a value that a loop only carries along, may be."""
    number, owner = ir.BlockArgument(argument).arg_number, argument.owner.owner.operation
    if owner.name == "func.func":
        return [call.operands[number] for call in callers.get(owner.attributes["sym_name"].value, ())]
    if owner.name == "stablehlo.while":
        body = owner.regions[1].blocks[0]
        if body.operations[len(body.operations) - 1].operands[number] == body.arguments[number]:
            return [owner.operands[number]]
    return []


def _literal(attribute: Any, dims: list[int]) -> Any:
    if not isinstance(attribute, ir.DenseIntElementsAttr):
        return None
    if attribute.is_splat:
        return np.full([1] * len(dims), attribute[0], np.int64)
    return np.array(attribute, np.int64) if attribute.type.element_type.width >= 8 else None


def _held_in(value: Any, numbers: Any) -> Any:
    """None if they might wrap around in its type."""
    return (
        numbers
        if numbers.size and 0 <= numbers.min() <= numbers.max() < 1 << value.type.element_type.width - 1
        else None
    )


def _spread(values: Any, places: list[int], rank: int) -> Any:
    padded = values.reshape(values.shape + (1,) * (rank - values.ndim))
    return np.moveaxis(padded, range(values.ndim), places)


def _dims(value: Any) -> list[int]:
    return list(value.type.shape)


def _is_made_by(value: Any, name: str) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.name == name
