"""Moves a loop's gradient reductions into the iteration after the one that makes the gradients.

The first iteration is peeled off without them, and the last one's run after the loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.analysis.collectives import collectives_in
from hlotool.hlo import Instruction
from hlotool.passes.schedule.forms import kind_of
from hlotool.passes.schedule.queries import FREE, ModuleQueries, is_heavy
from hlotool.rewrite import Builder, Loop
from hlotool.rewrite.loop import Copies

_KINDS = ("all-reduce", "reduce-scatter", "dynamic-update-slice")  # an asynchronous update goes to the host


class LateReductions:
    """A new body, which `commit` puts to use."""

    moves = "reductions into the iteration after"

    @staticmethod
    def refusals(
        loop: Loop, dones: Sequence[Instruction], queries: ModuleQueries
    ) -> dict[Instruction, str | None]:
        """Each reduction, with None if it can be moved."""
        reductions = [
            done
            for done in dones
            if kind_of(done.operands[0]) in _KINDS
            and not all(operand in loop.reads for operand in done.operands[0].operands)
        ]
        if not queries.proven_trips(loop.instruction):
            return dict.fromkeys(reductions, "the loop isn't known to run at least once")
        if any(map(queries.has_effect, loop.condition.instructions)):
            return dict.fromkeys(
                reductions, "the loop's condition has a side effect, and would run once less"
            )
        readers = _readers_by_slot(loop)
        obstacles = {reader: "the loop's condition" for slot in loop.tested for reader in readers[slot]}
        obstacles |= {loop.results[slot]: "the loop's condition" for slot in loop.tested}
        obstacles |= {
            instruction: f"%{instruction.name}"
            for instruction in loop.body.instructions
            if is_heavy(instruction) or queries.has_effect(instruction) or instruction.opcode == "opt-barrier"
        }
        feeds = _spread_back(loop, obstacles)
        return {
            done: (needs := feeds.get(done.operands[0])) and f"{needs} can't wait an iteration for its result"
            for done in reductions
        }

    def __init__(self, loop: Loop, dones: Sequence[Instruction], queries: ModuleQueries) -> None:
        self._loop = loop
        self._trips = queries.proven_trips(loop.instruction) or 1
        late = _downstream(loop, [done.operands[0] for done in dones])
        self._late_slots = [slot for slot, result in enumerate(loop.results) if result in late]
        self._early_slots = [slot for slot, result in enumerate(loop.results) if result not in late]
        self._effects = list(filter(queries.has_effect, loop.body.instructions))
        late_work = [i for i in loop.body.instructions if i in late and i not in loop.reads]
        constant = _constant(loop, queries)
        inputs = (operand for instruction in late_work for operand in instruction.operands)
        self.carried = [
            value for value in dict.fromkeys(inputs) if value not in late and value not in constant
        ]
        self._epilogue_seconds = sum(queries.cost(instruction).seconds for instruction in late_work)
        self.body, state = loop.new_body(self.carried)
        finished, late_copies = self._finish(state)
        following, copies = self._begin(state)
        self.copies = late_copies | copies
        for slot in self._late_slots:
            following[slot] = finished[slot]
        loop.close(self.body, following)

    def _begin(self, state: Sequence[Instruction]) -> tuple[list[Instruction], Copies]:
        """An iteration up to its reductions: the state after it, with what they need in further slots."""
        loop, count = self._loop, len(self._early_slots)
        wanted = [*(loop.results[slot] for slot in self._early_slots), *self.carried]
        copies = loop.given(state)
        made = loop.copy(state[0].computation, [*wanted, *self._effects], copies)
        following = list(state[: loop.slot_count])
        for slot, value in zip(self._early_slots, made, strict=False):
            following[slot] = value
        return [*following, *made[count : len(wanted)]], copies

    def _finish(self, state: Sequence[Instruction]) -> tuple[list[Instruction], Copies]:
        """The rest of the iteration that `state` carries."""
        loop = self._loop
        copies = loop.given(state) | dict(zip(self.carried, state[loop.slot_count :], strict=True))
        made = loop.copy(state[0].computation, [loop.results[slot] for slot in self._late_slots], copies)
        finished = list(state[: loop.slot_count])
        for slot, value in zip(self._late_slots, made, strict=True):
            finished[slot] = value
        return finished, copies

    def seconds(self, body_seconds: float, old_body_seconds: float, trips: int) -> float:
        return old_body_seconds + (trips - 1) * body_seconds + self._epilogue_seconds

    def commit(self) -> Instruction:
        loop = self._loop
        new = loop.run(self.body, self._begin(loop.initial_state())[0], self._trips - 1)
        loop.retire(new, self._finish(Builder(new.computation).elements(new))[0])
        return new


def _readers_by_slot(loop: Loop) -> list[list[Instruction]]:
    readers: list[list[Instruction]] = [[] for _ in loop.results]
    for reader, slot in loop.reads.items():
        readers[slot].append(reader)
    return readers


def _downstream(loop: Loop, starts: Sequence[Instruction]) -> set[Instruction]:
    """All that depends on them, in this iteration or, through the state, in a later one."""
    following: dict[Instruction, list[Instruction]] = {}
    for result, readers in zip(loop.results, _readers_by_slot(loop), strict=True):
        following.setdefault(result, []).extend(readers)
    found, pending = set(starts), list(starts)
    while pending:
        value = pending.pop()
        for user in (*value.users, *following.get(value, ())):
            if user not in found and not user.is_root:
                found.add(user)
                pending.append(user)
    return found


def _spread_back(loop: Loop, labels: dict[Instruction, str]) -> dict[Instruction, str]:
    """Gives each instruction the label of one that depends on it, in any iteration."""
    labels, pending = dict(labels), list(labels)
    for value in pending:
        for source in [loop.results[loop.reads[value]]] if value in loop.reads else value.operands:
            if source not in labels:
                labels[source] = labels[value]
                pending.append(source)
    return labels


def _constant(loop: Loop, queries: ModuleQueries) -> set[Instruction]:
    """What is the same in every iteration, and is cheaper to make again than to carry."""
    found = {reader for reader, slot in loop.reads.items() if slot in loop.invariant}
    for instruction in loop.body.instructions:
        if instruction.opcode != "parameter" and found.issuperset(instruction.operands):
            is_costly = instruction.opcode not in FREE and (
                is_heavy(instruction) or collectives_in(instruction)
            )
            if not is_costly and not queries.has_effect(instruction):
                found.add(instruction)
    return found
