"""Trip counts, derived from a loop's condition, start and step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hlotool.hlo.attributes import constant_values
from hlotool.hlo.computation import Computation
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.module import Module
from hlotool.hlo.shape import dtype_bits

_Path = tuple[int, ...]
_Callers = tuple[Instruction, ...]

_PASSES_VALUE_ON = frozenset({"bitcast", "convert", "copy", "copy-done", "opt-barrier", "reshape"})
_MIRRORED = {"GT": "LT", "GE": "LE"}
_MOST_STEPS = 2000  # of arithmetic followed for one loop; a counter takes a handful
_MOST_DEPTH = 100


@dataclass(frozen=True)
class _Linear:
    """`offset` plus multiples of elements of the computation's parameters, each named by its path."""

    offset: int = 0
    terms: tuple[tuple[_Path, int], ...] = ()

    def plus(self, other: _Linear, factor: int = 1) -> _Linear:
        terms = dict(self.terms)
        for path, scale in other.terms:
            terms[path] = terms.get(path, 0) + factor * scale
        return _Linear(self.offset + factor * other.offset, tuple(t for t in sorted(terms.items()) if t[1]))


class _Unknown(Exception):
    pass


class TripCounts:
    """How often each loop of a module runs its body."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._steps = 0

    def of(self, loop: Instruction) -> int | None:
        """None where the count depends on data, or the loop never ends."""
        recorded = loop.backend_config.get("known_trip_count")
        if isinstance(recorded, dict) and str(recorded.get("n", 0)).isdecimal():
            return int(recorded.get("n", 0))
        self._steps = 0
        try:
            return self._derive(loop)
        except _Unknown:
            return None

    def _derive(self, loop: Instruction) -> int | None:
        test, _, callers = _origin(loop.callee("condition").root, (), ())
        if constant_values(test) == [0]:
            return 0
        if test.opcode != "compare":
            return None
        lhs, rhs = (self._linear(side, (), callers, 0) for side in test.operands)
        # The loop goes on while `gap + trips * step` compares to zero as the test says.
        difference = lhs.plus(rhs, -1)
        gap, step, counters = difference.offset, 0, []
        for path, scale in difference.terms:
            start, stride = self._constant(loop.operands[0], path[1:], 0), self._stride(loop, path, 0)
            gap, step = gap + scale * start, step + scale * stride
            counters.append((start, stride))
        trips = _solve(test.attr("direction") or "", gap, step)
        dtype = test.operands[0].shape.dtype
        if trips and not all(_holds(dtype, start + trips * stride) for start, stride in counters):
            return None  # the counter wraps around before the test fails
        return trips

    def _stride(self, loop: Instruction, path: _Path, depth: int) -> int:
        """What each trip adds to an element of the state."""
        following = self._linear(loop.callee("body").root, path[1:], (), depth + 1)
        change = following.plus(_Linear(0, ((path, 1),)), -1)
        stride = change.offset
        for other, scale in change.terms:
            if other == path:
                raise _Unknown
            stride += scale * self._invariant(loop, other, depth + 1)
        return stride

    def _invariant(self, loop: Instruction, path: _Path, depth: int) -> int:
        if self._stride(loop, path, depth + 1):
            raise _Unknown
        return self._constant(loop.operands[0], path[1:], depth + 1)

    def _constant(self, instruction: Instruction, path: _Path, depth: int) -> int:
        """A value that is the same on every run, looking out through enclosing loops and calls."""
        value = self._linear(instruction, path, (), depth + 1)
        total = value.offset
        for parameter, scale in value.terms:
            callers = self._callers.get(instruction.computation, ())
            given = {self._argument(caller, parameter, depth + 1) for caller in callers}
            if len(given) != 1:
                raise _Unknown
            total += scale * given.pop()
        return total

    def _argument(self, caller: Instruction, path: _Path, depth: int) -> int:
        if caller.opcode == "while":
            return self._invariant(caller, path, depth)
        if caller.opcode == "call":
            return self._constant(caller.operands[path[0]], path[1:], depth)
        given = {self._constant(argument, path[1:], depth) for argument in caller.operands[1:]}
        if len(given) != 1:
            raise _Unknown
        return given.pop()

    def _linear(self, instruction: Instruction, path: _Path, callers: _Callers, depth: int) -> _Linear:
        self._steps += 1
        if self._steps > _MOST_STEPS or depth > _MOST_DEPTH:
            raise _Unknown
        source, path, callers = _origin(instruction, path, callers)
        if source.opcode == "parameter":
            return _Linear(0, (((source.parameter_number, *path), 1),))
        if source.opcode == "while":
            if callers or self._stride(source, (0, *path), depth + 1):
                raise _Unknown
            return self._linear(source.operands[0], path, (), depth + 1)
        if source.opcode in ("add", "subtract", "multiply"):
            a, b = (self._linear(operand, (), callers, depth + 1) for operand in source.operands)
            if source.opcode != "multiply":
                return a.plus(b, 1 if source.opcode == "add" else -1)
            if not (a.terms and b.terms):
                return _Linear().plus(b, a.offset) if b.terms else _Linear().plus(a, b.offset)
        values = constant_values(source) if source.shape.element_count == 1 else None
        if not values or not float(values[0]).is_integer():
            raise _Unknown
        return _Linear(int(values[0]))

    @cached_property
    def _callers(self) -> dict[Computation, list[Instruction]]:
        callers: dict[Computation, list[Instruction]] = {}
        for computation in self._module.control_computations():
            for caller in computation.find("while", "call", "conditional"):
                for callee in caller.callees:
                    callers.setdefault(callee, []).append(caller)
        return callers


def _origin(value: Instruction, path: _Path, callers: _Callers) -> tuple[Instruction, _Path, _Callers]:
    """Follows element `path` of a value back through tuples, copies, fusions and calls."""
    while True:
        opcode = value.opcode
        if opcode == "get-tuple-element":
            value, path = value.operands[0], (value.integer("index"), *path)
        elif opcode == "tuple" and path:
            value, path = value.operands[path[0]], path[1:]
        elif opcode in _PASSES_VALUE_ON or opcode == "copy-start":
            value = value.operands[0]
        elif opcode in ("fusion", "call"):
            value, callers = value.callees[0].root, (*callers, value)
        elif opcode == "parameter" and callers:
            value, callers = callers[-1].operands[value.parameter_number], callers[:-1]
        elif opcode == "custom-call" and value.string("custom_call_target") == "Sharding":
            value = value.operands[0]
        else:
            return value, path, callers


def _solve(direction: str, gap: int, step: int) -> int | None:
    """The first n at which `gap + n * step` fails the comparison with zero."""
    if direction in ("GT", "GE"):
        return _solve(_MIRRORED[direction], -gap, -step)
    if direction == "LE":
        return _solve("LT", gap - 1, step)
    if direction == "LT":
        return 0 if gap >= 0 else -(gap // step) if step > 0 else None
    if direction == "EQ":
        return 0 if gap else 1 if step else None
    if direction == "NE" and not gap:
        return 0
    if direction == "NE" and step and gap % step == 0 and gap // step < 0:
        return -gap // step
    return None


def _holds(dtype: str, value: int) -> bool:
    bits = dtype_bits(dtype)
    if dtype.startswith("u"):
        return 0 <= value < 1 << bits
    return not dtype.startswith("s") or -(1 << bits - 1) <= value < 1 << bits - 1
