"""Runs the integer arithmetic that a loop's condition depends on, for counters that don't step evenly."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from hlotool.analysis.integers import ARITHMETIC, COMPARISONS, quotient, remainder, wrapping
from hlotool.hlo.instruction import Instruction

Value = Callable[[dict[Any, int]], int]
"""A scalar, as a function of the loop's state."""

_OPERATIONS: dict[str, Callable[..., int]] = ARITHMETIC | {
    # By zero, as XLA has it.
    "divide": lambda a, b: quotient(a, b) if b else -1,
    "remainder": lambda a, b: remainder(a, b) if b else a,
    "not": operator.invert,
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
        return COMPARISONS.get(instruction.attr("direction") or "")
    if instruction.opcode == "convert" and dtype == "pred":
        return bool
    if not (exact := _OPERATIONS.get(instruction.opcode)):
        return None
    wrap = wrapping(dtype)
    return lambda *values: wrap(exact(*values))
