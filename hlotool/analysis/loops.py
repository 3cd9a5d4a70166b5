"""Trip counts, found by running the scalars that a loop's condition depends on."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping

from hlotool.analysis import counters
from hlotool.analysis.counters import Counter, Unknown
from hlotool.analysis.values import COPIES, Value, ValueFlow, local_origin
from hlotool.hlo import Instruction, Module
from hlotool.hlo.attributes import frontend_attributes
from hlotool.hlo.limits import MAX_TRIPS

_Path = tuple[int, ...]
_Calls = tuple[Instruction, ...]  # the calls and fusions that were entered on the way to a value
_State = dict[_Path, Counter]
_Formula = Callable[[_State], Counter]

_SAME_SCALAR = COPIES | {"broadcast", "reshape"}
_MOST_HOPS = 100_000  # computations that call another twice double the path at each level
_MOST_STEPS = 2000  # of arithmetic followed for one loop; a counter takes a handful
_MOST_DEPTH = 100
_MOST_OPERATIONS_RUN = 200_000  # a few tenths of a second
_PEELED = "hlotool_peeled_trips"


def peeled_trips(loop: Instruction) -> int:
    """How many trips a pass has taken out of it. A count that the user gives includes them."""
    text = frontend_attributes(loop).get(_PEELED, "")
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else 0


def mark_peeled(loop: Instruction, trips: int) -> None:
    if trips:
        others = re.sub(rf'{_PEELED}="[^"]*",?', "", (loop.attr("frontend_attributes") or "{}")[1:-1])
        marks = filter(None, [f'{_PEELED}="{peeled_trips(loop) + trips}"', others.strip(", ")])
        loop.set_attrs(frontend_attributes=marks)


class TripCounts:
    """How often each loop of a module runs its body."""

    def __init__(self, module: Module) -> None:
        self._flow = ValueFlow(module)
        self._remembered: dict[Instruction, int | None] = {}
        self._unchanged: dict[Value, bool] = {}
        self._steps = self._operations = 0

    def of(self, loop: Instruction) -> int | None:
        """None where the count depends on data or on how floats are rounded, or the loop never ends."""
        recorded = loop.backend_config.get("known_trip_count")
        if isinstance(recorded, dict) and re.fullmatch("[0-9]{1,19}", str(recorded.get("n", 0))):
            return int(recorded.get("n", 0))
        if loop in self._remembered:
            return self._remembered[loop]
        self._steps, self._operations, self._unchanged = 0, 0, {}
        try:
            trips = self._count(loop, {})
        except Unknown:
            trips = None
        # A quick count is made anew each time, so that it follows a pass's edits.
        if trips is None or self._operations > _MOST_STEPS:
            self._remembered[loop] = trips
        return trips

    def starting_from(self, loop: Instruction, known: Mapping[_Path, int]) -> int | None:
        """The trips, given some elements of the loop's first state."""
        self._steps, self._operations, self._unchanged = 0, 0, {}
        try:
            return self._count(loop, known)
        except Unknown:
            return None

    def at_most(self, loop: Instruction) -> int | None:
        """The limit of a loop that may end early, as `(i < 32) & ~done` does."""
        limits: list[int] = []
        tests: list[tuple[Value, _Calls]] = [(Value(loop.callee("condition").root), ())]
        self._steps, self._operations, self._unchanged = 0, 0, {}
        while tests and self._steps < _MOST_STEPS:
            self._steps += 1
            with contextlib.suppress(Unknown):
                test, calls = self._origin(*tests.pop())
                if test.instruction.opcode == "and":
                    tests += [(Value(side), calls) for side in test.instruction.operands]
                else:
                    limits.append(self._count(loop, {}, test, calls))
        return min(limits, default=None)

    def _count(
        self, loop: Instruction, known: Mapping[_Path, int], test: Value | None = None, calls: _Calls = ()
    ) -> int:
        def first(paths: Iterable[_Path]) -> _State:
            return {
                path: Counter(known[path])
                if path in known
                else self._constant(Value(loop.operands[0], path), 0)
                for path in paths
            }

        used: list[_Path] = []
        goes_on = self._formula(test or Value(loop.callee("condition").root), calls, used, 0)
        if not goes_on(first(used)).now:
            return 0  # whatever the body would do
        following = self._body(loop, used, 0)
        return self._run(goes_on, following, first(used))[0]

    def _body(self, loop: Instruction, used: list[_Path], depth: int) -> dict[_Path, _Formula]:
        root = loop.callee("body").root
        return {path: self._formula(Value(root, path), (), used, depth) for path in used}  # `used` grows

    def _run(self, goes_on: _Formula, following: dict[_Path, _Formula], state: _State) -> tuple[int, _State]:
        """The trips and the last state. Where a trip adds what the one before it added, it leaps ahead."""
        trips, seen = 0, set()
        while (test := goes_on(state)).now:
            self._operations += self._steps
            pairs = {path: (state[path], formula(state)) for path, formula in following.items()}
            if all((new.now, new.step) == (old.now + old.step, old.step) for old, new in pairs.values()):
                leap = int(min([MAX_TRIPS, test.lasts, *(new.lasts for _, new in pairs.values())]))
                state = {path: Counter(old.now + leap * old.step, old.step) for path, old in state.items()}
            else:
                breaks_stride = any(old.step not in (0, new.now - old.now) for old, new in pairs.values())
                if breaks_stride and trips > _MOST_OPERATIONS_RUN:
                    raise Unknown  # a counter that overflows after so long wasn't meant to
                leap = 1
                state = {path: Counter(new.now, new.now - old.now) for path, (old, new) in pairs.items()}
            trips += leap
            reached = tuple(state.values())
            if trips >= MAX_TRIPS or self._operations > _MOST_OPERATIONS_RUN or reached in seen:
                raise Unknown
            seen.add(reached)
        return trips, state

    def _formula(self, value: Value, calls: _Calls, used: list[_Path] | None, depth: int) -> _Formula:
        """A scalar as a function of the loop's state, whose elements it adds to `used`. None: of nothing."""
        self._steps += 1
        if self._steps > _MOST_STEPS or depth > _MOST_DEPTH:
            raise Unknown
        (source, path), calls = self._origin(value, calls)
        if source.opcode == "parameter" and used is not None:
            if path not in used:
                used.append(path)
            return lambda state: state[path]
        if source.opcode == "while":
            return self._left_by(Value(source, path), calls, used, depth + 1)
        if source.opcode == "parameter":
            argument = self._argument(Value(source, path), depth + 1)
            return lambda state: argument
        if source.opcode == "constant":
            literal = counters.literal(source)
            return lambda state: literal
        apply = counters.operation(source)
        if source.opcode == "compare" and counters.is_integer(source.operands[0]):
            lhs, rhs = (self._origin(Value(side), calls) for side in source.operands)
            if lhs == rhs:  # an integer compares with itself alike whatever it is
                return lambda state: apply(Counter(0), Counter(0))
        operands = [self._formula(Value(operand), calls, used, depth + 1) for operand in source.operands]
        return lambda state: apply(*[operand(state) for operand in operands])

    def _left_by(self, element: Value, calls: _Calls, used: list[_Path] | None, depth: int) -> _Formula:
        """What another loop leaves in an element of its state."""
        loop, inner = element.instruction, [element.path]
        goes_on = self._formula(Value(loop.callee("condition").root), (), inner, depth)
        following = self._body(loop, inner, depth)
        given = {path: self._formula(Value(loop.operands[0], path), calls, used, depth) for path in inner}

        def left(state: _State) -> Counter:
            first = {path: formula(state) for path, formula in given.items()}
            _, last = self._run(goes_on, following, {path: Counter(x.now) for path, x in first.items()})
            return Counter(last[element.path].now, 0, min(1 if x.step else x.lasts for x in first.values()))

        return left

    def _constant(self, value: Value, depth: int) -> Counter:
        return self._formula(value, (), None, depth)({})

    def _argument(self, parameter: Value, depth: int) -> Counter:
        """What every enclosing call, branch or trip gives it."""
        given = set()
        for source in self._flow.sources(parameter):
            caller = source.instruction
            is_own_loop = caller.opcode == "while" and parameter.instruction.computation in caller.callees
            if is_own_loop and not self._is_unchanged(source):
                raise Unknown
            given.add(self._constant(source, depth))
        if len(given) != 1:
            raise Unknown
        return given.pop()

    def _origin(self, value: Value, calls: _Calls) -> tuple[Value, _Calls]:
        """Back through tuples, copies, fusions, calls, and loops that leave it as it is."""
        for _ in range(_MOST_HOPS):
            source, path = value = local_origin(value, _SAME_SCALAR)
            if source.opcode in ("fusion", "call"):
                value, calls = Value(source.callees[0].root, path), (*calls, source)
            elif source.opcode == "parameter" and calls:
                value, calls = Value(calls[-1].operands[source.parameter_number], path), calls[:-1]
            elif self._passes_on(value):
                value = Value(source.operands[0], path)
            else:
                return value, calls
        raise Unknown

    def _passes_on(self, value: Value) -> bool:
        op = value.instruction
        if op.opcode in ("bitcast", "convert"):
            return op.shape.dtype == op.operands[0].shape.dtype
        if op.opcode == "custom-call":
            return op.string("custom_call_target") == "Sharding"
        return op.opcode == "while" and self._is_unchanged(value)

    def _is_unchanged(self, element: Value) -> bool:
        if element not in self._unchanged:
            body = element.instruction.callee("body")
            last, _ = self._origin(Value(body.root, element.path), ())
            self._unchanged[element] = last == Value(body.parameters[0], element.path)
        return self._unchanged[element]
