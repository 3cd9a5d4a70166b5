"""XLA's operations on small integer arrays, in NumPy. Results have yet to be wrapped to their type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hlotool.analysis.counters import Unknown
from hlotool.analysis.integers import COMPARISONS
from hlotool.hlo import Instruction, attributes
from hlotool.hlo.integer_text import MOST_INTEGERS

Array = Any  # of int64


def _divide(a: Array, b: Array) -> Array:
    return np.where(b == 0, -1, abs(a) // np.maximum(abs(b), 1) * np.sign(a) * np.sign(b))


def _shift_right_logical(a: Array, b: Array) -> Array:
    if (a < 0).any():
        raise Unknown
    return a >> b


_REDUCERS: dict[str, Any] = {
    "add": np.add,
    "multiply": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_ELEMENTWISE: dict[str, Callable[..., Array]] = _REDUCERS | {
    "subtract": np.subtract,
    "divide": _divide,
    "remainder": lambda a, b: a - b * _divide(a, b),
    "negate": np.negative,
    "sign": np.sign,
    "abs": np.abs,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift-left": np.left_shift,
    "shift-right-arithmetic": np.right_shift,
    "shift-right-logical": _shift_right_logical,
    "select": np.where,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert": np.asarray,
}


def _constant(op: Instruction) -> Array:
    values = attributes.constant_values(op)
    if values is None:
        raise Unknown
    return np.array(values, np.int64).reshape(op.shape.dims)


def _spread(op: Instruction, x: Array, along: tuple[int, ...]) -> Array:
    others = [d for d in range(op.shape.rank) if d not in along]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(along)), others), op.shape.dims)


def _iota(op: Instruction) -> Array:
    along = op.integer("iota_dimension")
    return _spread(op, np.arange(op.shape.dims[along]), (along,))


def _bitcast(op: Instruction, x: Array) -> Array:
    before, after = (list(each.shape.minor_to_major[::-1]) for each in (op.operands[0], op))
    return x.transpose(before).reshape([op.shape.dims[d] for d in after]).transpose(np.argsort(after))


def _box(whole: Array, sizes: tuple[int, ...], starts: tuple[Array, ...]) -> tuple[slice, ...]:
    firsts = (min(max(int(s), 0), w - size) for s, w, size in zip(starts, whole.shape, sizes, strict=True))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update(op: Instruction, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_box(x, update.shape, starts)] = update
    return result


def _padded(x: Array, fill: Array, edges: list[tuple[int, int, int]]) -> Array:
    if any(min(edge) < 0 or edge[2] for edge in edges):
        raise Unknown
    return np.pad(x, [edge[:2] for edge in edges], constant_values=fill)


def _reducer(op: Instruction) -> Any:
    root = op.callees[0].root
    if root.opcode not in _REDUCERS or set(root.operands) != set(op.callees[0].parameters):
        raise Unknown
    return _REDUCERS[root.opcode]


def _reduce_window(op: Instruction, x: Array, initial: Array) -> Array:
    """How JAX writes a cumulative sum."""
    window = attributes.window(op)
    if (
        any(w.window_dilation > 1 for w in window)
        or x.size * max(w.size for w in window) > 64 * MOST_INTEGERS
    ):
        raise Unknown
    padded = _padded(x, initial, [(w.pad_low, w.pad_high, w.base_dilation - 1) for w in window])
    views = np.lib.stride_tricks.sliding_window_view(padded, tuple(w.size for w in window))
    views = views[tuple(slice(None, None, w.stride) for w in window)]
    return _reducer(op).reduce(views, tuple(range(x.ndim, 2 * x.ndim)), initial=int(initial))


def _gather(op: Instruction, x: Array, indices: Array) -> Array:
    """Only `x[indices]`."""
    takes_rows = op.ints("start_index_map") == (0,) and op.ints("slice_sizes") == (1, *x.shape[1:])
    rows_last = x.ndim == 1 or op.ints("offset_dims")[-1:] == (op.shape.rank - 1,)
    if not takes_rows or not rows_last or op.ints("operand_batching_dims"):
        raise Unknown
    return x.take(indices.ravel(), 0, mode="clip").reshape(op.shape.dims)


def _scatter(op: Instruction, x: Array, indices: Array, updates: Array) -> Array:
    """Only into a vector, as when tokens are counted by expert."""
    if x.ndim != 1 or indices.size != updates.size or op.ints("input_batching_dims"):
        raise Unknown
    result, inside = x.copy(), (indices.ravel() >= 0) & (indices.ravel() < x.size)
    _reducer(op).at(result, indices.ravel()[inside], updates.ravel()[inside])
    return result


def _elementwise(function: Callable[..., Array], op: Instruction, *operands: Array) -> Array:
    return function(*operands)


RULES: dict[str, Callable[..., Array]] = {
    **{opcode: functools.partial(_elementwise, function) for opcode, function in _ELEMENTWISE.items()},
    "compare": lambda op, a, b: COMPARISONS[op.required("direction")](a, b),
    "constant": _constant,
    "iota": _iota,
    "broadcast": lambda op, x: _spread(op, x, op.ints("dimensions")),
    "reshape": lambda op, x: x.reshape(op.shape.dims),
    "bitcast": _bitcast,
    "transpose": lambda op, x: x.transpose(op.ints("dimensions")),
    "reverse": lambda op, x: np.flip(x, op.ints("dimensions")),
    "slice": lambda op, x: x[tuple(slice(*bounds) for bounds in attributes.slice_bounds(op))],
    "dynamic-slice": lambda op, x, *starts: x[_box(x, op.shape.dims, starts)],
    "dynamic-update-slice": _update,
    "concatenate": lambda op, *parts: np.concatenate(parts, op.ints("dimensions")[0]),
    "pad": lambda op, x, fill: _padded(x, fill, attributes.padding(op)),
    "reduce": lambda op, x, initial: _reducer(op).reduce(x, op.ints("dimensions"), initial=int(initial)),
    "reduce-window": _reduce_window,
    "gather": _gather,
    "scatter": _scatter,
}
