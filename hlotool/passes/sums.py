"""What the passes that take a sum apart need to know about it."""

from __future__ import annotations

from hlotool.hlo import Instruction
from hlotool.hlo.shape import dtype_bits, is_float


def reducer_opcode(reduction: Instruction) -> str | None:
    """The opcode of its `to_apply`, if that is one operation on both its parameters."""
    reducer = reduction.callee("to_apply")
    root, parameters = reducer.root, reducer.parameters
    return root.opcode if len(parameters) == 2 and set(root.operands) == set(parameters) else None


def sum_dtype(dtype: str) -> str:
    """The type in which to add values of `dtype`. Integers wrap around alike in any order."""
    return "f32" if is_float(dtype) and dtype_bits(dtype) < 32 else dtype
