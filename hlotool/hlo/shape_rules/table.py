"""The table of shape rules, how one is applied, and what the rules have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlotool.hlo import opcodes
from hlotool.hlo.errors import HloError
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape, is_float
from hlotool.hlo.spelling import check_opcode

UNKNOWN = Shape("opaque")
"""Stands, by identity, for a shape that is still to be inferred."""

_Rule = Callable[..., Shape]
_RULES: dict[str, _Rule] = {}


class Mismatch(Exception):
    pass


def infer_shape(instruction: Instruction) -> Shape:
    shape = _apply_rule(instruction) if instruction.opcode in _RULES else UNKNOWN
    if shape is UNKNOWN:
        check_opcode(instruction)
        raise instruction.error(f"the shape of a {instruction.opcode} can't be inferred", "Give its shape.")
    return shape


def check_shape(instruction: Instruction) -> None:
    if instruction.opcode in _RULES:
        inferred = _apply_rule(instruction)
        if inferred is not instruction.shape and not compatible(inferred, instruction.shape):
            declared = instruction.shape.bare[:200]
            raise instruction.error(f"it is declared {declared}, but its operands give {inferred.bare[:200]}")
    elif (row := opcodes.ROWS.get(instruction.opcode)) and len(instruction.operands) < row.operands:
        raise _wrong_count(instruction, row)


def compatible(a: Shape, b: Shape) -> bool:
    """Equal but for layout and floating-point width, which XLA lets compiled modules mix."""
    if a is b:
        return True
    if a.dtype != b.dtype and not (is_float(a.dtype) and is_float(b.dtype)):
        return False
    if a.elements or b.elements:
        return len(a.elements) == len(b.elements) and all(map(compatible, a.elements, b.elements))
    return a.dims == b.dims or (a.rank == b.rank and "?" in a.dynamic + b.dynamic)


def _apply_rule(instruction: Instruction) -> Shape:
    row = opcodes.ROWS[instruction.opcode]
    shapes = [operand.shape for operand in instruction.operands]
    if len(shapes) != row.operands and (len(shapes) < row.operands or not row.takes_more):
        raise _wrong_count(instruction, row)
    try:
        return _RULES[instruction.opcode](instruction, *shapes)
    except Mismatch as mismatch:
        raise instruction.error(str(mismatch)) from None
    except (IndexError, ZeroDivisionError):
        operands = ", ".join(shape.bare for shape in shapes[:4])
        raise instruction.error(f"its attributes name a dimension that isn't in {operands}") from None


def _wrong_count(op: Instruction, row: opcodes.Row) -> HloError:
    wanted = f"at least {row.operands}" if row.takes_more else row.operands
    return op.error(f"{op.opcode} takes {wanted} operands, not {len(op.operands)}")


def shape_rule(*names: str) -> Callable[[_Rule], _Rule]:
    """A later rule for an opcode replaces an earlier one."""

    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def require(holds: bool, message: str) -> None:
    if not holds:
        raise Mismatch(message)


def require_same(what: str, a: Shape, b: Shape) -> None:
    if not compatible(a, b):
        raise Mismatch(f"{what}: {a.bare[:200]} and {b.bare[:200]}")


def typed(op: Instruction, shape: Shape) -> Shape:
    """For opcodes whose result may have any element type."""
    return shape if op.shape is UNKNOWN else Shape(op.shape.dtype, shape.dims, dynamic=shape.dynamic)


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)


def named_dimensions(op: Instruction, rank: int) -> tuple[int, ...]:
    dimensions = op.ints("dimensions")
    if len(set(dimensions)) < len(dimensions) or not all(0 <= d < rank for d in dimensions):
        raise Mismatch(f"dimensions={op.attr('dimensions')} must be distinct and below the rank, {rank}")
    return dimensions
