"""What the passes that take a sum apart need to know about it."""

from __future__ import annotations

from hlotool.hlo.shape import dtype_bits, is_float


def sum_dtype(dtype: str) -> str:
    """The type in which to add values of `dtype`. Integers wrap around alike in any order."""
    return "f32" if is_float(dtype) and dtype_bits(dtype) < 32 else dtype
