"""Trip counts, derived from a loop's condition, start and step."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from hlotool.analysis import counters
from hlotool.analysis.callers import Callers, control_callers
from hlotool.hlo.attributes import constant_values
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.limits import MAX_TRIPS
from hlotool.hlo.module import Module
from hlotool.hlo.shape import dtype_bits

_Path = tuple[int, ...]
_Callers = tuple[Instruction, ...]

_PASSES_VALUE_ON = frozenset(
    {"bitcast", "broadcast", "convert", "copy", "copy-done", "opt-barrier", "reshape"}
)
_MIRRORED = {"GT": "LT", "GE": "LE"}
_NEGATED = {"LT": "GE", "GE": "LT", "GT": "LE", "LE": "GT", "EQ": "NE", "NE": "EQ"}
_LARGEST_EXACT = {"bf16": 1 << 8, "f16": 1 << 11, "f32": 1 << 24, "f64": 1 << 53}
_MOST_HOPS = 100_000  # computations that call another twice double the path at each level
_MOST_STEPS = 2000  # of arithmetic followed for one loop; a counter takes a handful
_MOST_DEPTH = 100
_MOST_OPERATIONS_RUN = 200_000  # about a tenth of a second, and 10,000 trips of a 64-bit counter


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
        self._run: dict[Instruction, int | None] = {}
        self._steps = 0

    def of(self, loop: Instruction) -> int | None:
        """None where the count depends on data, or the loop never ends."""
        recorded = loop.backend_config.get("known_trip_count")
        if isinstance(recorded, dict) and re.fullmatch("[0-9]{1,19}", str(recorded.get("n", 0))):
            return int(recorded.get("n", 0))
        if loop not in self._run:
            self._steps = 0
            try:
                trips = self._derive(loop, 0)
                return trips if trips < MAX_TRIPS else None
            except _Unknown:
                self._run[loop] = self._by_running(loop)
        return self._run[loop]

    def _by_running(self, loop: Instruction) -> int | None:
        """For a counter that doubles, say, or that the TPU compiler has split into two 32-bit halves."""
        self._steps = 0
        used: list[_Path] = []
        following: dict[_Path, counters.Value] = {}
        try:
            goes_on = self._function(loop.callee("condition").root, (), (), used, 0)
            for path in used:  # which grows
                following[path] = self._function(loop.callee("body").root, path, (), used, 0)
            operations = self._steps
            state = {path: self._constant(loop.operands[0], path, 0) for path in used}
        except _Unknown:
            return None
        for trips in range(_MOST_OPERATIONS_RUN // operations):
            if not goes_on(state):
                return trips
            before, state = state, {path: value(state) for path, value in following.items()}
            if state == before:
                break
        return None

    def _function(
        self, value: Instruction, path: _Path, callers: _Callers, used: list[_Path], depth: int
    ) -> counters.Value:
        """Adds to `used` the elements of the loop's state that the value depends on."""
        self._count_step(depth)
        source, path, callers = _origin(value, path, callers, _PASSES_VALUE_ON - {"convert"})
        if source.opcode == "parameter":
            if path not in used:
                used.append(path)
            return lambda state: state[path]
        if counters.is_integer_scalar(source) and (values := constant_values(source)):
            return lambda state: int(values[0])
        apply = counters.operation(source)
        if apply is None:
            raise _Unknown
        operands = [self._function(operand, (), callers, used, depth + 1) for operand in source.operands]
        return lambda state: apply(*[operand(state) for operand in operands])

    def _derive(self, loop: Instruction, depth: int) -> int:
        test, path, _ = _origin(loop.callee("condition").root, (), ())
        if test.opcode != "parameter":
            return self._first_failure(loop, loop.callee("condition").root, (), (), depth)
        # The state carries the answer, which the body works out for the next trip.
        if not self._is_true(loop.operands[0], path, depth):
            return 0
        return 1 + self._first_failure(loop, loop.callee("body").root, path, (), depth)

    def _is_true(self, instruction: Instruction, path: _Path, depth: int) -> bool:
        test, _, callers = _origin(instruction, path, ())
        if test.opcode != "compare" or callers:
            return bool(self._constant(instruction, path, depth))
        lhs, rhs = (self._constant(side, (), depth) for side in test.operands)
        return _solve(test.attr("direction") or "", lhs - rhs, 0) != 0

    def _first_failure(
        self, loop: Instruction, value: Instruction, path: _Path, callers: _Callers, depth: int
    ) -> int:
        """After how many trips a test of the loop's state is first false."""
        self._count_step(depth)
        test, _, callers = _origin(value, path, callers)
        if constant_values(test) == [0]:
            return 0
        if test.opcode == "and":
            return min(self._first_failure(loop, side, (), callers, depth + 1) for side in test.operands)
        direction = test.attr("direction") or ""
        if test.opcode == "not":
            test, _, callers = _origin(test.operands[0], (), callers)
            direction = _NEGATED.get(test.attr("direction") or "", "")
        if test.opcode != "compare":
            raise _Unknown
        lhs, rhs = (self._linear(side, (), callers, depth) for side in test.operands)
        # A value compares with itself alike whatever it is.
        sides = [(0, 0) if lhs == rhs else self._progression(loop, side, depth) for side in (lhs, rhs)]
        (left, left_step), (right, right_step) = sides
        trips = _solve(direction, left - right, left_step - right_step)
        if trips is None:
            raise _Unknown
        dtype = test.operands[0].shape.dtype
        if not all(_holds(dtype, start + n * step) for start, step in sides for n in (0, trips)):
            raise _Unknown  # the counter wraps around, or stalls, before the test fails
        return trips

    def _progression(self, loop: Instruction, value: _Linear, depth: int) -> tuple[int, int]:
        """A function of the state before the first trip, and what each trip adds to it."""
        start, step = value.offset, 0
        for path, scale in value.terms:
            start += scale * self._constant(loop.operands[0], path[1:], depth)
            step += scale * self._stride(loop, path, depth)
        return start, step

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

    def _count_step(self, depth: int) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS or depth > _MOST_DEPTH:
            raise _Unknown

    def _linear(self, instruction: Instruction, path: _Path, callers: _Callers, depth: int) -> _Linear:
        self._count_step(depth)
        source, path, callers = _origin(instruction, path, callers)
        if source.opcode == "parameter":
            return _Linear(0, (((source.parameter_number, *path), 1),))
        if source.opcode == "while":
            if callers:
                raise _Unknown
            stride = self._stride(source, (0, *path), depth + 1)
            gained = stride and stride * self._derive(source, depth + 1)
            return self._linear(source.operands[0], path, (), depth + 1).plus(_Linear(gained))
        if source.opcode == "negate":
            return _Linear().plus(self._linear(source.operands[0], (), callers, depth + 1), -1)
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
    def _callers(self) -> Callers:
        return control_callers(self._module)


def _origin(
    value: Instruction, path: _Path, callers: _Callers, through: frozenset[str] = _PASSES_VALUE_ON
) -> tuple[Instruction, _Path, _Callers]:
    """Follows element `path` of a value back through tuples, copies, fusions and calls."""
    for _ in range(_MOST_HOPS):
        opcode = value.opcode
        if opcode == "get-tuple-element":
            value, path = value.operands[0], (value.integer("index"), *path)
        elif opcode == "tuple" and path:
            value, path = value.operands[path[0]], path[1:]
        elif opcode in through or opcode == "copy-start":
            value = value.operands[0]
        elif opcode in ("fusion", "call"):
            value, callers = value.callees[0].root, (*callers, value)
        elif opcode == "parameter" and callers:
            value, callers = callers[-1].operands[value.parameter_number], callers[:-1]
        elif opcode == "custom-call" and value.string("custom_call_target") == "Sharding":
            value = value.operands[0]
        else:
            return value, path, callers
    raise _Unknown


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
    if dtype.startswith("s"):
        return -(1 << bits) <= 2 * value < 1 << bits
    return abs(value) <= _LARGEST_EXACT.get(dtype, 1)
