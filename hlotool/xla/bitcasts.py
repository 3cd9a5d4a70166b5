"""A bitcast means what its two layouts make it mean. This says the same with transposes and reshapes.

It shares nothing with the clean-up pass that does the same, so that running a module can check that pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.hlo.shape import dtype_bits, round_up

_Tiles = Sequence[tuple[int, ...]]


def spell_out_bitcast(bitcast: Instruction) -> Instruction:
    """Lays the operand out as it lies in memory, then reads the result from there."""
    b = Builder(bitcast.computation, like=bitcast)
    (x,), shape = bitcast.operands, bitcast.shape
    if shape.is_tuple or x.shape.is_tuple:
        return x
    if dtype_bits(shape.dtype) != dtype_bits(x.shape.dtype):
        raise bitcast.error(f"a bitcast from {x.shape.dtype} to {shape.dtype} can't be run without layouts")
    before, after = _tiles(x.shape), _tiles(shape)
    if not (before and after):
        before = after = ()
    memory = _tile(b, _transpose(b, x, x.shape.minor_to_major[::-1]), before)
    order = shape.minor_to_major[::-1]
    result = _untile(b, memory, [shape.dims[d] for d in order], after)
    result = _transpose(b, result, [order.index(d) for d in range(shape.rank)])
    if shape.dtype != x.shape.dtype:
        result = b.op("bitcast-convert", result, shape=Shape(shape.dtype, shape.dims))
    # A copy, so that a later bitcast of this one still sees the layout.
    return b.op("copy", result, shape=shape)


def _tiles(shape: Shape) -> _Tiles:
    tiles = shape.layout.tiles if shape.layout else ()
    return tiles if all(side > 0 for tile in tiles for side in tile) else ()


def _tiling(dims: Sequence[int], tile: tuple[int, ...]) -> tuple[list[int], list[int], list[int], list[int]]:
    """The dimensions (at least the tile's number); padded; split by the tile; and their order in memory."""
    dims = [1] * (len(tile) - len(dims)) + list(dims)
    outer = len(dims) - len(tile)
    padded = dims[:outer] + [round_up(size, side) for size, side in zip(dims[outer:], tile, strict=True)]
    pairs = zip(padded[outer:], tile, strict=True)
    split = dims[:outer] + [n for size, side in pairs for n in (size // side, side)]
    return (
        dims,
        padded,
        split,
        [*range(outer), *range(outer, len(split), 2), *range(outer + 1, len(split), 2)],
    )


def _tile(b: Builder, x: Instruction, tiles: _Tiles) -> Instruction:
    for tile in tiles:
        dims, padded, split, order = _tiling(x.shape.dims, tile)
        x = _transpose(b, b.reshape(_resize(b, b.reshape(x, dims), padded), split), order)
    return x


def _untile(b: Builder, memory: Instruction, wanted: Sequence[int], tiles: _Tiles) -> Instruction:
    if not tiles:
        flat = b.reshape(memory, [memory.shape.element_count])
        return b.reshape(_resize(b, flat, [math.prod(wanted)]), wanted)
    dims, padded, split, order = _tiling(wanted, tiles[0])
    x = _untile(b, memory, [split[d] for d in order], tiles[1:])
    x = _transpose(b, x, [order.index(d) for d in range(len(order))])
    return b.reshape(_resize(b, b.reshape(x, padded), dims), wanted)


def _resize(b: Builder, x: Instruction, dims: Sequence[int]) -> Instruction:
    if tuple(dims) == x.shape.dims:
        return x
    padding = "x".join(f"0_{new - old}" for new, old in zip(dims, x.shape.dims, strict=True))
    return b.op("pad", x, b.constant(0, x.shape.dtype), padding=padding)


def _transpose(b: Builder, x: Instruction, order: Sequence[int]) -> Instruction:
    return x if list(order) == sorted(order) else b.op("transpose", x, dimensions=order)
