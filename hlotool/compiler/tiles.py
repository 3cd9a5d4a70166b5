"""How the TPU compiler lays out one array: which two dimensions it cuts into tiles.

Evidence: least padding gives all 206 distinct layouts of arguments in 14 compiled steps and the samples.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from hlotool.costmodel.layouts import LANES, has_tiles, padding, rows_in_a_word, tile_rows
from hlotool.hlo import Layout, Shape


@lru_cache(maxsize=1 << 14)
def least_padded(shape: Shape, lanes: int | None = None, sublanes: int | None = None) -> Shape:
    """With these dimensions along the lanes and the sublanes. One that isn't given is chosen."""
    if shape.is_tuple:
        return Shape.tuple_of(map(least_padded, shape.elements))
    if shape.rank < 2:
        return in_order(shape, shape.minor_to_major)
    last_first = range(shape.rank - 1, -1, -1)  # so that a tie goes to the later dimension
    pairs = [p for p in permutations(last_first, 2) if lanes in (None, p[0]) and sublanes in (None, p[1])]
    best = min(pairs, key=lambda p: padding(shape.dims[p[0]] or 1, shape.dims[p[1]] or 1, shape.dtype))
    return in_order(shape, (*best, *(d for d in last_first if d not in best)))


def as_declared(shape: Shape) -> Shape:
    """Tiled, with its dimensions in the order that it states."""
    if shape.is_tuple:
        return Shape.tuple_of(map(as_declared, shape.elements))
    return shape if has_tiles(shape) else in_order(shape, shape.minor_to_major)


def as_passed(shape: Shape) -> Shape:
    """As a program's argument or result, where only a layout with tiles is the user's own."""
    if shape.is_tuple:
        return Shape.tuple_of(map(as_passed, shape.elements))
    return shape if has_tiles(shape) else least_padded(shape)


def retyped(shape: Shape, dtype: str) -> Shape:
    return as_declared(shape.with_dtype(dtype))


def in_order(shape: Shape, minor_to_major: tuple[int, ...]) -> Shape:
    if not shape.dims:
        return shape
    packed = rows_in_a_word(shape.dtype)
    if shape.rank == 1:
        tiles = f"T({LANES})"
    else:
        tiles = f"T({tile_rows(shape.dims[minor_to_major[1]], shape.dtype)},{LANES})"
        tiles += f"({packed},1)" if packed > 1 else ""
    space = f"S({shape.memory_space})" if shape.memory_space else ""
    return replace(shape, layout=Layout(minor_to_major, tiles + space))
