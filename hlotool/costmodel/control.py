"""How often loops run and which branches are taken. Where devices differ, the slowest sets the step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from hlotool.analysis.arguments import Contents, holds_integers
from hlotool.analysis.asynchronous import start_of
from hlotool.analysis.loops import TripCounts
from hlotool.analysis.run_time import RunTime
from hlotool.analysis.values import Value
from hlotool.hlo import Computation, Instruction, Module, Shape, opcodes

Choices = dict[Instruction, int]  # a loop's trips, or the place of a conditional's branch among its callees

_SLOWEST = "Devices take different branches or trips: between two collectives, the slowest one is timed."


class Control:
    def __init__(
        self, module: Module, given: Callable[[Instruction], int | None], contents: Contents
    ) -> None:
        self._given, self._derived, self._run_time = given, TripCounts(module), RunTime(module, contents)

    def __call__(self, loop: Instruction) -> int | None:
        """The user's count, or else the one that the module shows: the most that any device runs."""
        trips = self._everywhere(loop)
        if trips is not None:
            return trips
        return max((each[loop] for each in self._choices([loop])[0] if loop in each), default=None)

    def at_most(self, loop: Instruction) -> int | None:
        return self._derived.at_most(loop)

    def slowest(
        self, computation: Computation, seconds: Callable[[Computation], float]
    ) -> Iterator[tuple[Choices, tuple[str, ...]]]:
        """What device ids or known arguments decide, on the device that others wait for, with assumptions."""

        def total(choices: Choices) -> float:
            return sum(
                seconds(op.callee("body")) * choice if op.opcode == "while" else seconds(op.callees[choice])
                for op, choice in choices.items()
            )

        undecided = {
            op
            for op in computation.instructions
            if op.opcode == "conditional" or (op.opcode == "while" and self._everywhere(op) is None)
        }
        for stretch in _between_collectives(computation, undecided) if undecided else ():
            kinds, assumptions = self._choices(stretch)
            differ = any(each != kinds[0] for each in kinds)
            if kinds[0] and (differ or assumptions):
                yield max(kinds, key=total), (*assumptions, *[_SLOWEST] * differ)

    def _everywhere(self, loop: Instruction) -> int | None:
        given = self._given(loop)
        return self._derived.of(loop) if given is None else given

    def _choices(self, ops: Sequence[Instruction]) -> tuple[list[Choices], tuple[str, ...]]:
        """For each kind of device."""
        asked = [(op, value) for op in ops for value in deciding_scalars(op)]
        outcomes = self._run_time.of([value for _, value in asked])
        kinds = []
        for kind in outcomes.kinds:
            scalars: dict[Instruction, dict[tuple[int, ...], int]] = {}
            for (op, value), known in zip(asked, kind, strict=True):
                if known:
                    scalars.setdefault(op, {})[value.path] = known[0]
            chosen = {
                op: self._derived.starting_from(op, known) if op.opcode == "while" else _branch(op, known[()])
                for op, known in scalars.items()
            }
            kinds.append({op: choice for op, choice in chosen.items() if choice is not None})
        return kinds, outcomes.assumptions


def deciding_scalars(op: Instruction) -> list[Value]:
    """A conditional's selector, or the integers that a loop starts with."""
    given = op.operands[0]
    parts: list[tuple[tuple[int, ...], Shape]] = [((n,), s) for n, s in enumerate(given.shape.elements)]
    parts = parts or [((), given.shape)]
    return [Value(given, path) for path, shape in parts if holds_integers(shape) and shape.element_count == 1]


def _branch(conditional: Instruction, selector: int) -> int:
    branches = conditional.callees
    if conditional.attr("true_computation"):
        return branches.index(conditional.callee("true_computation" if selector else "false_computation"))
    if conditional.operands[0].shape.dtype == "pred":
        selector = 1 - selector
    return selector if 0 <= selector < len(branches) else len(branches) - 1


def _between_collectives(computation: Computation, ops: set[Instruction]) -> Iterator[list[Instruction]]:
    stretch: list[Instruction] = []
    for instruction in computation.instructions:
        if instruction in ops:
            stretch.append(instruction)
        if stretch and _waits_for_others(instruction):
            yield stretch
            stretch = []
    if stretch:
        yield stretch


def _waits_for_others(op: Instruction) -> bool:
    if opcodes.is_async_start(op.opcode):
        return False
    callees = (start_of(op) or op).callees if opcodes.is_async_done(op.opcode) else op.callees
    inside = op.computation.module.callees_first(callees) if callees else []
    members = [op, *(member for computation in inside for member in computation)]
    names = (member.opcode.removesuffix("-done") for member in members)
    return any(name in opcodes.COLLECTIVE or name == "recv" for name in names)
