"""Puts a computation's arrays into buffers, and adds up what is in use at each instruction."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hlotool.analysis.aliasing import may_overwrite
from hlotool.costmodel.memory.liveness import Liveness, Value, leaves
from hlotool.hlo import Computation, Instruction, opcodes


@dataclass(eq=False, slots=True)
class Slot:
    """Memory that holds a run of values, each written over the one before."""

    values: list[Value]
    writable: bool = True
    counted: bool = True  # False if someone else accounts for it, such as the caller


@dataclass(eq=False)
class Nested:
    """A computation that runs during one instruction. It accounts for the `handed_over` slots meanwhile."""

    allocation: Allocation
    handed_over: list[Slot]


@dataclass(eq=False)
class Allocation:
    computation: Computation
    slots: list[Slot]
    in_use: list[int]  # at each instruction, with whatever it calls
    nested: dict[int, list[tuple[int, Nested]]] = field(default_factory=dict)  # each with the bytes around it

    def alive(self, time: int) -> Iterator[Value]:
        """The arrays in use at an instruction, and at the peak of whatever it calls."""
        busiest = self.busiest(time)
        away = set(busiest.handed_over) if busiest else set()
        for slot in self.slots:
            if slot.counted and slot not in away and slot.values[0].start <= time <= slot.values[-1].end:
                yield next(value for value in reversed(slot.values) if value.start <= time)
        if busiest:
            yield from busiest.allocation.alive(busiest.allocation.peak_time)

    def busiest(self, time: int) -> Nested | None:
        calls = self.nested.get(time)
        return max(calls, key=lambda call: call[0] + call[1].allocation.peak)[1] if calls else None

    @cached_property
    def peak(self) -> int:
        return max(self.in_use)

    @property
    def peak_time(self) -> int:
        return self.in_use.index(self.peak)


class Allocator:
    def __init__(self) -> None:
        self._liveness: dict[Computation, Liveness] = {}
        self.allocations: dict[object, Allocation] = {}  # callees before their callers

    def liveness(self, computation: Computation) -> Liveness:
        if computation not in self._liveness:
            self._liveness[computation] = Liveness(computation, self.liveness)
        return self._liveness[computation]

    def constants(self) -> Iterator[Value]:
        values = (value for liveness in self._liveness.values() for value in liveness.values)
        return (value for value in values if value.instruction.opcode == "constant" and value.size)

    def assign(self, liveness: Liveness, writable: Iterable[Value]) -> dict[Value, Slot]:
        """Parameters and constants are not counted, and only the `writable` parameters may be overwritten."""
        slots = {value: Slot([value], writable=False, counted=False) for value in leaves(liveness.parameters)}
        for value in writable:
            slots[value].writable = True
        for value in liveness.values:
            if value in slots or not value.size:
                continue
            if value.instruction.opcode == "constant":
                slots[value] = Slot([value], writable=False, counted=False)
            else:
                slots[value] = _reused(liveness, slots, value) or Slot([])
                slots[value].values.append(value)
        return slots

    def allocate(self, liveness: Liveness, slots: Mapping[Value, Slot], key: object) -> Allocation:
        distinct = [slot for slot in dict.fromkeys(slots.values()) if slot.counted]
        length = len(liveness.computation.instructions)
        changes = [0] * (length + 2)
        for slot in distinct:
            changes[slot.values[0].start] += slot.values[0].size
            changes[slot.values[-1].end + 1] -= slot.values[0].size
        allocation = Allocation(liveness.computation, distinct, list(itertools.accumulate(changes[:length])))
        for time, caller in liveness.control_flow:
            calls = (
                self._loop(caller) if caller.opcode == "while" else self._calls(liveness, slots, caller, time)
            )
            own = allocation.in_use[time]
            allocation.nested[time] = [
                (own - sum(s.values[0].size for s in call.handed_over), call) for call in calls
            ]
            peaks = (around + call.allocation.peak for around, call in allocation.nested[time])
            allocation.in_use[time] = max(peaks, default=own)
        self.allocations[key] = allocation
        return allocation

    def _loop(self, loop: Instruction) -> Iterator[Nested]:
        """The caller holds the loop's state throughout, and the body builds the next state in its place."""
        for part in ("body", "condition"):
            inner = self.liveness(loop.callee(part))
            if (inner, part) not in self.allocations:
                state = list(leaves(inner.parameters)) if part == "body" else []
                slots = self.assign(inner, state)
                for before, after in zip(state, leaves(inner.root), strict=False):
                    move_into(slots, before, after)
                self.allocate(inner, slots, (inner, part))
            yield Nested(self.allocations[inner, part], [])

    def _calls(
        self, liveness: Liveness, slots: Mapping[Value, Slot], caller: Instruction, time: int
    ) -> Iterator[Nested]:
        """The callee takes over the operands that nothing reads afterwards, and makes the results."""
        results = [
            slots[value] if value.instruction is caller and value.size else None
            for value in leaves(liveness.trees[caller])
        ]
        for number, inner in enumerate(map(self.liveness, caller.callees)):
            arguments = list(leaves(liveness.arguments(caller, number)))
            uses = Counter(arguments)
            given = {
                parameter: slots[value]
                for parameter, value in zip(leaves(inner.parameters), arguments, strict=False)
                if value.size and value.end == time and uses[value] == 1 and slots[value].writable
            }
            made = zip(leaves(inner.root), results, strict=False)
            placed = tuple(value for value, slot in made if slot and not slot.counted)
            allocation = self._callee(inner, {value: slot.counted for value, slot in given.items()}, placed)
            yield Nested(allocation, [slot for slot in {*given.values(), *results} if slot and slot.counted])

    def _callee(self, inner: Liveness, given: dict[Value, bool], placed: tuple[Value, ...]) -> Allocation:
        """`given` parameters are its to overwrite, and maybe to count. `placed` results have room already."""
        key = inner, tuple(given.items()), placed
        if key not in self.allocations:
            slots = self.assign(inner, given)
            for value in filter(slots.__contains__, placed):
                slots[value].counted = False
            for parameter, counted in given.items():
                slots[parameter].counted = counted
            self.allocate(inner, slots, key)
        return self.allocations[key]


def move_into(slots: Mapping[Value, Slot], held: Value, result: Value) -> None:
    """Builds `result` where `held` is, if that is free in time. If not, it is built apart and copied."""
    if result in slots and held in slots and slots[result] is not slots[held]:
        target, slot = slots[held], slots[result]
        free = target.values[-1].end
        if slot.counted and free <= slot.values[0].start:
            slot.counted = False
        elif slot.counted:
            # Only the last values of the run can be there: the run is cut in two.
            while len(slot.values) > 1 and slot.values[-1].start >= free:
                slot.values.pop()


def _reused(liveness: Liveness, slots: Mapping[Value, Slot], value: Value) -> Slot | None:
    """The slot of an operand that is read for the last time here, and may be overwritten."""

    def free(old: Value) -> bool:
        if old.size != value.size or old.end != value.start:
            return False
        return slots[old].writable and slots[old].values[-1] is old

    instruction = value.instruction
    if value.continues:
        return slots[value.continues] if free(value.continues) else None
    if instruction.opcode in opcodes.CONTROL_FLOW:
        return None
    for number, operand in enumerate(instruction.operands):
        old = liveness.trees[operand]
        if (
            isinstance(old, Value)
            and free(old)
            and may_overwrite(instruction, value.index, value.shape, number)
        ):
            return slots[old]
    return None
