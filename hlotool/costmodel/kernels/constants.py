"""Finds the constant behind an operand, through copies, tuples and the loops that carry it unchanged."""

from __future__ import annotations

from functools import cached_property

from hlotool.analysis.callers import Callers, control_callers
from hlotool.hlo import Instruction, Module
from hlotool.hlo.attributes import constant_values

_Place = tuple[Instruction, tuple[int, ...]]  # a value, and a path into it if it is a tuple
_SAME_ELEMENTS = {
    "copy",
    "copy-done",
    "copy-start",
    "reshape",
    "bitcast",
    "convert",
    "opt-barrier",
    "broadcast",
}
_MOST_ELEMENTS = 1 << 20  # scalar memory holds no more
_MOST_HOPS = 1000


class Constants:
    def __init__(self, module: Module) -> None:
        self._module = module

    def of(self, operand: Instruction) -> tuple[int, ...] | None:
        """Its integers in row-major order, or None if they are computed or elided."""
        count = operand.shape.element_count
        if not operand.shape.dtype.startswith(("s", "u", "pred")) or count > _MOST_ELEMENTS:
            return None
        place: _Place | None = (operand, ())
        for _ in range(_MOST_HOPS):
            if place is None:
                break
            place = _source(place)
            if place[0].opcode == "constant":
                return _integers(place[0], count)
            place = self._outside(place)
        return None

    def _outside(self, place: _Place) -> _Place | None:
        """Where a parameter, or the result of a loop, gets its value."""
        value, path = place
        callers = self._callers.get(value.computation, []) if value.opcode == "parameter" else [value]
        if len(callers) != 1:
            return None
        caller = callers[0]
        if caller.opcode == "while":
            end, end_path = _source((caller.callee("body").root, path))
            return (caller.operands[0], path) if end.opcode == "parameter" and end_path == path else None
        if caller is value:
            return None
        number = (
            value.parameter_number if caller.opcode == "call" else 1 + caller.callees.index(value.computation)
        )
        return caller.operands[number], path

    @cached_property
    def _callers(self) -> Callers:
        return control_callers(self._module)


def _source(place: _Place) -> _Place:
    value, path = place
    while True:
        if value.opcode == "get-tuple-element":
            value, path = value.operands[0], (value.integer("index"), *path)
        elif value.opcode == "tuple" and path:
            value, path = value.operands[path[0]], path[1:]
        elif value.opcode in _SAME_ELEMENTS and _keeps_order(value):
            value = value.operands[0]
        else:
            return value, path


def _keeps_order(value: Instruction) -> bool:
    source = value.operands[0].shape
    if source.element_count == 1 or value.opcode not in ("bitcast", "broadcast"):
        return True
    row_major = all(list(s.minor_to_major) == sorted(s.minor_to_major)[::-1] for s in (source, value.shape))
    return row_major and source.element_count == value.shape.element_count


def _integers(constant: Instruction, count: int) -> tuple[int, ...] | None:
    values = constant_values(constant)
    if values is None or not all(isinstance(value, int) for value in values):
        return None
    return tuple(map(int, values * count if len(values) == 1 else values))
