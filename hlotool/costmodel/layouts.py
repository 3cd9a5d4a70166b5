"""Where a value lives and how many bytes it takes there."""

from __future__ import annotations

from functools import lru_cache
from itertools import permutations

from hlotool.hlo.shape import Shape, dtype_bits, round_up

HBM, VMEM, SEMAPHORES, CMEM, HOST = 0, 1, 2, 3, 5
SUBLANES, LANES = 8, 128


def has_tiles(shape: Shape) -> bool:
    """Whether the TPU compiler has laid this value out. Any other layout is still to be replaced."""
    return shape.layout is not None and "T(" in shape.layout.details


@lru_cache(maxsize=1 << 14)
def stored_bytes(shape: Shape) -> int:
    """With the padding of its layout, or before layouts the least that any layout has."""
    if shape.is_tuple:
        return sum(map(stored_bytes, shape.elements))
    if has_tiles(shape) or not shape.dims or not shape.element_count:
        return shape.size_bytes
    bits = dtype_bits(shape.dtype)
    if shape.rank == 1:
        return round_up(shape.dims[0], LANES) * bits // 8
    least = min(padding(*pair, shape.dtype) for pair in set(permutations(shape.dims, 2)))
    return round(least * shape.element_count) * bits // 8


def padding(width: int, height: int, dtype: str) -> float:
    """How much a matrix grows in tiles, with its width along the lanes."""
    return round_up(width, LANES) * round_up(height, tile_rows(height, dtype)) / (width * height)


def tile_rows(rows: int, dtype: str) -> int:
    """A tile is shortened for a few rows."""
    return min(max(1 << max(rows - 1, 0).bit_length(), rows_in_a_word(dtype)), SUBLANES)


def rows_in_a_word(dtype: str) -> int:
    return max(32 // max(dtype_bits(dtype), 4), 1)
