"""XLA's arithmetic on integer scalars, for working values out without running the module."""

from __future__ import annotations

import operator
from collections.abc import Callable

from hlotool.hlo.shape import dtype_bits

COMPARISONS: dict[str, Callable[..., int]] = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}


def quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # XLA rounds toward zero


def remainder(a: int, b: int) -> int:
    return a - b * quotient(a, b)


ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": quotient,
    "remainder": remainder,
    "negate": operator.neg,
    "sign": lambda a: (a > 0) - (a < 0),
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "select": lambda test, a, b: a if test else b,
}
"""Exact, so results have yet to be wrapped. Dividing by zero raises."""


def integer_range(dtype: str) -> tuple[int, int]:
    """The lowest and the highest value."""
    span = 2 if dtype == "pred" else 1 << dtype_bits(dtype)
    return (-span // 2, span // 2 - 1) if dtype.startswith("s") else (0, span - 1)


def wrapping(dtype: str) -> Callable[[int], int]:
    """Keeps the bits that the type holds."""
    low, high = integer_range(dtype)
    return lambda value: (value - low) % (high + 1 - low) + low
