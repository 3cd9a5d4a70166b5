"""Shapes of opcodes that work element by element."""

from __future__ import annotations

from hlotool.hlo import opcodes
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape, dtype_bits
from hlotool.hlo.shape_rules.table import (
    UNKNOWN,
    Mismatch,
    require,
    require_same,
    shape_rule,
    typed,
)


def _taking(operands: int) -> set[str]:
    return {opcode for opcode in opcodes.ELEMENTWISE if opcodes.ROWS[opcode].operands == operands}


@shape_rule(*_taking(1) - {"convert", "is-finite", "abs", "real", "imag"}, "opt-barrier", operands=1)
def _unary(op: Instruction, x: Shape) -> Shape:
    return x


@shape_rule("abs", "real", "imag", operands=1)
def _real_part(op: Instruction, x: Shape) -> Shape:
    return x.with_dtype(f"f{dtype_bits(x.dtype) // 2}") if x.dtype.startswith("c") else x


@shape_rule("convert", operands=1)
def _convert(op: Instruction, x: Shape) -> Shape:
    return op.shape if op.shape is UNKNOWN or x.is_tuple or x.dims == op.shape.dims else typed(op, x)


@shape_rule("is-finite", operands=1)
def _is_finite(op: Instruction, x: Shape) -> Shape:
    return x.with_dtype("pred")


@shape_rule(*_taking(2) - {"stochastic-convert"}, operands=2)
def _binary(op: Instruction, x: Shape, y: Shape) -> Shape:
    require_same("its operands differ", x, y)
    if op.opcode == "compare":
        return Shape("pred", x.dims, dynamic=x.dynamic)
    return x.with_dtype(f"c{dtype_bits(x.dtype) * 2}") if op.opcode == "complex" else x


@shape_rule("select", operands=3)
def _select(op: Instruction, condition: Shape, x: Shape, y: Shape) -> Shape:
    require_same("its choices differ", x, y)
    if condition.dtype != "pred" or condition.dims not in ((), x.dims):
        raise Mismatch(f"{condition.bare} can't choose between values of {x.bare}")
    return x


@shape_rule("clamp", operands=3)
def _clamp(op: Instruction, low: Shape, x: Shape, high: Shape) -> Shape:
    require(low.dims in ((), x.dims) and high.dims in ((), x.dims), "its bounds don't match its operand")
    return x
