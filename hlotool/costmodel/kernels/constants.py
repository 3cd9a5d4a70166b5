"""Finds the constant behind an operand, through copies, tuples and the loops that carry it unchanged."""

from __future__ import annotations

from hlotool.analysis.values import Value, ValueFlow, copied
from hlotool.hlo import Instruction
from hlotool.hlo.attributes import constant_values

_MOST_ELEMENTS = 1 << 20  # scalar memory holds no more


def constant_integers(operand: Instruction, flow: ValueFlow) -> tuple[int, ...] | None:
    """Its integers in row-major order, or None if they are computed or elided."""
    count = operand.shape.element_count
    if not operand.shape.dtype.startswith(("s", "u", "pred")) or count > _MOST_ELEMENTS:
        return None
    origins = flow.origins([Value(operand)], _with_same_elements)
    if len(origins) != 1 or origins[0].instruction.opcode != "constant":
        return None
    values = constant_values(origins[0].instruction)
    if values is None or not all(isinstance(value, int) for value in values):
        return None
    return tuple(map(int, values * count if len(values) == 1 else values))


def _with_same_elements(value: Instruction) -> tuple[Instruction, ...]:
    if value.opcode not in ("bitcast", "broadcast"):
        return value.operands if value.opcode in ("reshape", "convert") else copied(value)
    source = value.operands[0].shape
    row_major = all(list(s.minor_to_major) == sorted(s.minor_to_major)[::-1] for s in (source, value.shape))
    same_order = row_major and source.element_count == value.shape.element_count
    return value.operands if same_order or source.element_count == 1 else ()
