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
    """With the padding of its layout, or before layouts of the one that the compiler would choose."""
    if shape.is_tuple:
        return sum(map(stored_bytes, shape.elements))
    if has_tiles(shape) or not shape.dims or not shape.element_count:
        return shape.size_bytes
    bits = dtype_bits(shape.dtype)
    if shape.rank == 1:
        return round_up(shape.dims[0], LANES) * bits // 8
    # The compiler orders dimensions to waste little, and shortens the tile for a few rows.
    least = min(
        shape.element_count // (rows * lanes) * _padded_rows(rows, bits) * round_up(lanes, LANES)
        for rows, lanes in set(permutations(shape.dims, 2))
    )
    return least * bits // 8


def _padded_rows(rows: int, bits: int) -> int:
    packed = max(32 // max(bits, 4), 1)
    return round_up(rows, SUBLANES) if rows > SUBLANES else max(1 << (rows - 1).bit_length(), packed)
