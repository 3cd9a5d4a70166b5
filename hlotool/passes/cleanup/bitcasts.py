"""Spells a bitcast out as reshapes and transposes, which mean the same under any layout.

A layout cuts an element's index into digits, and gives each digit a stride in memory. A bitcast reads the
same memory under other digits. Mostly the two sides are tiled alike, and only the dimensions' order matters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.hlo.shape import dtype_bits
from hlotool.rewrite import touches_host


class _Digit(NamedTuple):
    size: int
    stride: int
    limit: int = 0
    """On a dimension's first digit, if padding ends the dimension part way through a tile: its size."""


def keeps_bytes(copy: Instruction) -> bool:
    """Whether this copy only moves an array between the device's own memories."""
    return _stored_alike(copy.operands[0].shape, copy.shape) and not touches_host(copy)


def objection(bitcast: Instruction) -> str | None:
    source, result = bitcast.operands[0].shape, bitcast.shape
    if source.is_tuple or result.is_tuple or source.dynamic or result.dynamic:
        return "it is a bitcast of a tuple or of a dynamic shape"
    if _is_crop(source, result):
        return None
    if source.element_count != result.element_count or dtype_bits(source.dtype) != dtype_bits(result.dtype):
        return "the bitcast changes the number or the width of the elements"
    if source.dtype != result.dtype and "pred" in (source.dtype, result.dtype):
        return "the bitcast reads booleans as numbers"
    if not _tiled_alike(source, result) and not (_is_dense(source) and _is_dense(result)):
        return "the bitcast is between different paddings, so it is no reshape or transpose"
    return None


def spelled_out(bitcast: Instruction) -> Instruction:
    """Only for a bitcast without an `objection`."""
    builder = Builder(bitcast.computation, like=bitcast)
    value, result = bitcast.operands[0], bitcast.shape
    source = value.shape
    if _is_crop(source, result):
        bounds = ", ".join(f"[0:{size}]" for size in result.dims)
        return builder.op("slice", value, shape=result, slice=f"{{{bounds}}}")
    if source.dtype != result.dtype:
        value = builder.op("bitcast-convert", value, shape=Shape(result.dtype, source.dims))
    value = _transposed(builder, value, source.minor_to_major[::-1])
    if not _tiled_alike(source, result):
        stored, wanted = _digits(source), _digits(result)
        value = _transposed(builder, builder.reshape(value, [d.size for d in stored]), _by_stride(stored))
        value = builder.reshape(value, [wanted[d].size for d in _by_stride(wanted)])
        value = _transposed(builder, value, _inverse(_by_stride(wanted)))
    order = result.minor_to_major[::-1]
    value = builder.reshape(value, [result.dims[d] for d in order])
    return builder.reshape(_transposed(builder, value, _inverse(order)), result.dims)


def _stored_alike(a: Shape, b: Shape) -> bool:
    return (a.dtype, a.minor_to_major, _tiles(a), a.size_bytes) == (
        b.dtype,
        b.minor_to_major,
        _tiles(b),
        b.size_bytes,
    )


def _is_crop(source: Shape, result: Shape) -> bool:
    """The compiler slices for nothing by calling the last elements of a tile padding."""
    is_smaller = source.dims != result.dims and all(
        a >= b for a, b in zip(source.dims, result.dims, strict=False)
    )
    return is_smaller and _stored_alike(source, result)


def _transposed(builder: Builder, value: Instruction, order: Sequence[int]) -> Instruction:
    dims = tuple(value.shape.dims[d] for d in order)
    moved = [d for d in order if value.shape.dims[d] != 1]
    if moved == sorted(moved):
        return value  # a reshape follows, and moves the dimensions of size 1
    return builder.op("transpose", value, shape=Shape(value.shape.dtype, dims), dimensions=order)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(d) for d in range(len(order))]


def _by_stride(digits: list[_Digit]) -> list[int]:
    return sorted(range(len(digits)), key=lambda d: -digits[d].stride)


def _tiled_alike(a: Shape, b: Shape) -> bool:
    if not _tiles(a) or not _tiles(b) or not a.element_count:
        return True  # inside fusions, a shape without tiles takes its neighbour's
    return _digits(a) == _digits(b)


def _is_dense(shape: Shape) -> bool:
    digits = _digits(shape)
    last = sum((digit.size - 1) * digit.stride for digit in digits)
    return last == shape.element_count - 1 and not any(digit.limit for digit in digits)


def _tiles(shape: Shape) -> tuple[tuple[int, ...], ...]:
    return shape.layout.tiles if shape.layout else ()


def _digits(shape: Shape) -> list[_Digit]:
    """Of the index that an element would have in memory without tiles, from the most significant."""
    dims = [1] * sum(map(len, _tiles(shape))) + [shape.dims[d] for d in reversed(shape.minor_to_major)]
    # Each axis in memory as its size, its dimension, and what a step along it adds to that dimension's index.
    axes = [(size, dimension, 1) for dimension, size in enumerate(dims)]
    for tile in _tiles(shape):
        cut = list(zip(axes[-len(tile) :], (max(side, 1) for side in tile), strict=True))
        axes[-len(tile) :] = [(-(-size // side), d, step * side) for (size, d, step), side in cut]
        axes += [(side, d, step) for (_, d, step), side in cut]
    strides = [math.prod(size for size, _, _ in axes[index + 1 :]) for index in range(len(axes))]
    digits: list[_Digit] = []
    for dimension, extent in enumerate(dims):
        own = [(step, size, at) for (size, d, step), at in zip(axes, strides, strict=True) if d == dimension]
        pieces = _joined([_Digit(size, stride) for _, size, stride in sorted(own, reverse=True)])
        digits += _without_padding(pieces, extent)
    return _joined(digits)


def _without_padding(pieces: list[_Digit], extent: int) -> list[_Digit]:
    while pieces and (inner := math.prod(piece.size for piece in pieces[1:])) >= extent:
        pieces = pieces[1:]
    if not pieces:
        return []
    return [_Digit(-(-extent // inner), pieces[0].stride, extent if extent % inner else 0), *pieces[1:]]


def _joined(digits: list[_Digit]) -> list[_Digit]:
    """Neighbours that follow on in memory are one digit."""
    joined: list[_Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if joined and joined[-1].stride == digit.size * digit.stride and not digit.limit + joined[-1].limit:
            digit = _Digit(joined.pop().size * digit.size, digit.stride)
        joined.append(digit)
    return joined
