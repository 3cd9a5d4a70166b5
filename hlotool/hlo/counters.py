"""Runs the integer arithmetic that a loop's condition depends on, for counters that don't step evenly."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import dtype_bits

Value = Callable[[dict[Any, int]], int]
"""A scalar, as a function of the loop's state."""

_COMPARISONS = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}


def _divide(a: int, b: int) -> int:
    """Towards zero, and by zero as XLA has it."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1


_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "remainder": lambda a, b: a - b * _divide(a, b),
    "negate": operator.neg,
    "sign": lambda a: (a > 0) - (a < 0),
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "select": lambda test, a, b: a if test else b,
    "convert": int,
    "bitcast-convert": int,
}


def is_integer_scalar(instruction: Instruction) -> bool:
    shape = instruction.shape
    return not shape.is_tuple and shape.element_count == 1 and shape.dtype.startswith(("s", "u", "pred"))


def operation(instruction: Instruction) -> Callable[..., int] | None:
    """What it makes of its operands, wrapped around to its type. None unless all are integer scalars."""
    if not all(map(is_integer_scalar, (instruction, *instruction.operands))):
        return None
    dtype = instruction.shape.dtype
    if instruction.opcode == "compare":
        return _COMPARISONS.get(instruction.attr("direction") or "")
    if instruction.opcode == "convert" and dtype == "pred":
        return bool
    if not (exact := _OPERATIONS.get(instruction.opcode)):
        return None
    span = 2 if dtype == "pred" else 1 << dtype_bits(dtype)
    lowest = -span // 2 if dtype.startswith("s") else 0
    return lambda *values: (exact(*values) - lowest) % span + lowest
