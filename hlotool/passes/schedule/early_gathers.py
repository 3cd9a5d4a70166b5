"""Moves a loop's weight gathers into the iteration before the one that needs them.

The first is fetched ahead of the loop. The last iteration fetches one that nobody reads, which is
safe because a dynamic-slice clamps its offsets. So the trip count needn't be known, and may be 0.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.analysis.collectives import collectives_in
from hlotool.hlo import Instruction
from hlotool.passes.schedule.forms import kind_of
from hlotool.passes.schedule.queries import ModuleQueries, is_heavy
from hlotool.rewrite import Builder, Loop

_KINDS = ("all-gather", "dynamic-slice")  # an asynchronous slice fetches from the host


class EarlyGathers:
    """A new body, which `commit` puts to use."""

    moves = "gathers into the iteration before"

    @staticmethod
    def refusals(
        loop: Loop, dones: Sequence[Instruction], queries: ModuleQueries
    ) -> dict[Instruction, str | None]:
        """Each gather, with None if it can be moved."""
        gathers = [
            done
            for done in dones
            if kind_of(done.operands[0]) in _KINDS and done.users not in ((), (loop.body.root,))
        ]
        if not queries.proven_trips(loop.instruction):
            ahead = (c for step in loop.needed(gathers, {}) for c in collectives_in(step))
            if not all(queries.divergence.can_run(c, loop.instruction.computation) for c in ahead):
                return dict.fromkeys(gathers, "the loop may run no trip, and not all devices may reach it")
        known = _predictable(loop, queries)
        return {done: None if done in known else _why_not(loop, done, known) for done in gathers}

    def __init__(self, loop: Loop, dones: Sequence[Instruction], queries: ModuleQueries) -> None:
        self._loop = loop
        self._trips = queries.proven_trips(loop.instruction)
        wanted = [*loop.results, *filter(queries.has_effect, loop.body.instructions)]
        staying = loop.needed(wanted, {done: done for done in dones})
        read = {*wanted, *(operand for instruction in staying for operand in instruction.operands)}
        self.carried = [done for done in dones if done in read]
        self.body, state = loop.new_body(self.carried)
        self.copies = loop.given(state) | dict(zip(self.carried, state[loop.slot_count :], strict=True))
        results = loop.copy(self.body, wanted, self.copies)[: loop.slot_count]
        loop.close(self.body, [*results, *loop.copy(self.body, self.carried, loop.given(results))])
        self._prologue_seconds = sum(queries.cost(i).seconds for i in loop.needed(self.carried, {}))

    def seconds(self, body_seconds: float, old_body_seconds: float, trips: int) -> float:
        return self._prologue_seconds + trips * body_seconds

    def commit(self) -> Instruction:
        loop = self._loop
        state = loop.initial_state()
        first = loop.copy(loop.instruction.computation, self.carried, loop.given(state))
        new = loop.run(self.body, [*state, *first], self._trips)
        loop.retire(new, Builder(new.computation).elements(new)[: loop.slot_count])
        return new


def _predictable(loop: Loop, queries: ModuleQueries) -> set[Instruction]:
    """What light work makes of counters and invariants alone, and so can be made an iteration ahead."""
    light = [
        instruction
        for instruction in loop.body.instructions
        if instruction.opcode not in ("parameter", "opt-barrier", "custom-call")
        and not (is_heavy(instruction) or queries.has_effect(instruction))
    ]
    counters = {slot for slot, result in enumerate(loop.results) if result.shape.element_count == 1}
    while True:
        known = {reader for reader, slot in loop.reads.items() if slot in counters or slot in loop.invariant}
        known.update(i for i in light if known.issuperset(i.operands))
        following = {slot for slot in counters if loop.results[slot] in known}
        if following == counters:
            return known
        counters = following


def _why_not(loop: Loop, done: Instruction, known: set[Instruction]) -> str:
    """Looks through the light work that leads up to the gather."""
    source = done
    while source not in loop.reads and source.opcode != "opt-barrier" and not is_heavy(source):
        unknown = [operand for operand in source.operands if operand not in known]
        if not unknown:
            break
        source = unknown[0]
    if source.opcode == "opt-barrier":
        return f"the barrier %{source.name} holds it in its own iteration"
    return f"its operand isn't known an iteration ahead, as it depends on %{source.name}"
