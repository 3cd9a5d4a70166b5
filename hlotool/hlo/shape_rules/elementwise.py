"""Shapes of opcodes that work element by element."""

from __future__ import annotations

from hlotool.hlo import opcodes
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape, dtype_bits
from hlotool.hlo.shape_rules.table import UNKNOWN, Mismatch, require, require_same, shape_rule, typed


@shape_rule(*opcodes.ELEMENTWISE, "opt-barrier")
def _like_operands(op: Instruction, x: Shape, *others: Shape) -> Shape:
    for other in others:
        require_same("its operands differ", x, other)
    return x


@shape_rule("abs", "real", "imag")
def _real_part(op: Instruction, x: Shape) -> Shape:
    return x.with_dtype(f"f{dtype_bits(x.dtype) // 2}") if x.dtype.startswith("c") else x


@shape_rule("convert")
def _convert(op: Instruction, x: Shape) -> Shape:
    return op.shape if op.shape is UNKNOWN or x.is_tuple or x.dims == op.shape.dims else typed(op, x)


@shape_rule("stochastic-convert")
def _stochastic_convert(op: Instruction, x: Shape, random: Shape) -> Shape:
    return _convert(op, x)


@shape_rule("compare", "is-finite")
def _test(op: Instruction, *shapes: Shape) -> Shape:
    x = _like_operands(op, *shapes)
    return Shape("pred", x.dims, dynamic=x.dynamic) if op.opcode == "compare" else x.with_dtype("pred")


@shape_rule("complex")
def _complex(op: Instruction, real: Shape, imag: Shape) -> Shape:
    return _like_operands(op, real, imag).with_dtype(f"c{dtype_bits(real.dtype) * 2}")


@shape_rule("select")
def _select(op: Instruction, condition: Shape, x: Shape, y: Shape) -> Shape:
    require_same("its choices differ", x, y)
    if condition.dtype != "pred" or condition.dims not in ((), x.dims):
        raise Mismatch(f"{condition.bare} can't choose between values of {x.bare}")
    return x


@shape_rule("clamp")
def _clamp(op: Instruction, low: Shape, x: Shape, high: Shape) -> Shape:
    require(low.dims in ((), x.dims) and high.dims in ((), x.dims), "its bounds don't match its operand")
    return x
