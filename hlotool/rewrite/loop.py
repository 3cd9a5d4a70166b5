"""A loop seen slot by slot, and the means to edit it or to build another in its place."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from hlotool.analysis.callers import Callers, callers_among
from hlotool.analysis.collectives import collectives_in
from hlotool.analysis.divergence import ANSWERED_ELSEWHERE, Divergence
from hlotool.analysis.effects import Effects, main_computations
from hlotool.analysis.loops import TripCounts, mark_peeled
from hlotool.hlo import Builder, Computation, Instruction, Module, Shape, opcodes
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import independent_computation, independent_copy
from hlotool.rewrite.replacing import place, remove_dead_instructions

Copies = dict[Instruction, Instruction]

_TIED_TO_THE_TRIP = opcodes.CONTROL_FLOW | {"opt-barrier"}


class _Surroundings:
    """What takes a look at the whole module, and so is shared among its loops."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self.divergence, self.effects, self.trips = Divergence(module), Effects(), TripCounts(module)

    @cached_property
    def callers(self) -> Callers:
        return callers_among(self._module.instructions())


class Loop:
    """It follows edits to its body, by any means."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self._around = _Surroundings(instruction.computation.module)
        self._look()

    @staticmethod
    def all_in(module: Module, *, inner_first: bool = True) -> Iterator[Loop]:
        """With the inner ones first, what leaves one loop may go on to leave the next."""
        around, computations = _Surroundings(module), main_computations(module)
        for computation in computations if inner_first else reversed(computations):
            for instruction in computation.find("while"):
                if instruction in computation:  # an edit to another may have swept it away
                    loop = Loop(instruction)
                    loop._around = around
                    yield loop

    @staticmethod
    def trip_counts(module: Module) -> Callable[[Instruction], int | None]:
        """`trips` of any of its loops, without a look at the whole body."""
        return TripCounts(module).of

    @property
    def body(self) -> Computation:
        """Not stored, since an edit to a loop that shares it gives this one a copy."""
        return self.instruction.callee("body")

    @property
    def condition(self) -> Computation:
        return self.instruction.callee("condition")

    @property
    def reads(self) -> dict[Instruction, int]:
        """Each reader of the state in the body, with its slot."""
        self._catch_up()
        return self._reads

    def _catch_up(self) -> None:
        if self.body.instructions is not self._seen:
            self._look()

    def _look(self) -> None:
        self._seen = self.body.instructions
        self.slot_count = len(self.instruction.shape.elements)
        self._reads = reads = _slots_read(self.body)
        self.tested = set(_slots_read(self.condition).values())
        self.results = self.body.root.operands if self.body.root.opcode == "tuple" else ()
        self.invariant = {slot for slot, result in enumerate(self.results) if reads.get(result) == slot}
        self._varying: set[Instruction] = set()
        self._same = {reader for reader, slot in reads.items() if slot in self.invariant}

    @property
    def trips(self) -> int | None:
        """None unless the module proves it."""
        return self._around.trips.of(self.instruction)

    def is_invariant(self, value: Instruction) -> bool:
        """Whether this instruction of the body gives the same on every trip, and does nothing else."""
        self._catch_up()
        if value not in self._same and value not in self._varying:
            for step in self.body.instructions:
                varies = step.opcode == "parameter" or self._around.effects.of(step)
                is_same = step in self._same or (not varies and self._same.issuperset(step.operands))
                (self._same if is_same else self._varying).add(step)
        return value in self._same

    def obstacle(self) -> str | None:
        """Why it can't be rebuilt, if so."""
        parameters = (*self.body.parameters, *self.condition.parameters)
        used_whole = any(user.opcode != "get-tuple-element" for state in parameters for user in state.users)
        if used_whole or self.body.root.opcode != "tuple" or self.body.root.users:
            return "its state isn't a tuple that is read and written element by element"
        if self.instruction.control_predecessors or any(
            i.control_predecessors for i in self.body.instructions
        ):
            return "control edges fix the order of its work"
        if self.instruction.computation.control_successors(self.instruction):
            return "control edges fix the order of its work"
        return None

    # Editing it in place

    def carry(self, initial: Sequence[Instruction]) -> list[Instruction]:
        """Adds a slot for each outer value, and returns it as the body reads it. See `set_next`."""
        self._own_callees()
        return self._set_state([*self.initial_state(), *initial], ())

    def set_next(self, read: Instruction, value: Instruction) -> None:
        """Makes the slot that `read` reads hold `value` on the next trip."""
        self._own_callees()
        if read not in self.reads:
            raise read.error("it doesn't read a slot of this loop", "Give one of the loop's `reads`.")
        if self.reads[read] in self._deciding_slots():
            kept = {k: v for k, v in self.instruction.backend_config.items() if not k.startswith("known_")}
            self.instruction.set_attrs(backend_config=json.dumps(kept) if kept else None)
            self._around.trips = TripCounts(self.body.module)
        self.body.root.set_operand(self.reads[read], value)
        self._look()

    def hoist(self, values: Iterable[Instruction], context: PassContext | None = None) -> Copies:
        """Computes once, before the loop, those that can leave it. `context` is told why the others stay."""
        leaving, offered = [], list(values)
        obstacle = self._obstacle_to_editing() if offered else None
        for value in offered:
            if not (reason := obstacle or self._why_it_stays(value)):
                leaving.append(value)
            elif context:
                context.declined(value, reason)
        if not leaving:
            return {}
        self._own_callees()
        state = self.initial_state()
        before = self.given(state)
        moved = set(self.needed(leaving, before))
        self.copy(self.instruction.computation, leaving, before)
        carried = [v for v in dict.fromkeys(leaving) if v in moved and not moved.issuperset(v.users)]
        reads = self._set_state([*state, *(before[value] for value in carried)], ())
        self.body.replace_all(dict(zip(carried, reads, strict=True)))
        remove_dead_instructions(self.body, self._around.effects)
        self._look()
        return {value: before[value] for value in leaving}

    def sink(self, slots: Sequence[int], sources: Sequence[Instruction]) -> None:
        """Computes on each trip what these invariant slots held, from outer `sources`, carried instead."""
        self._own_callees()
        outer, state, order = self.instruction.computation, self.initial_state(), dict.fromkeys(sources)
        for slot in slots:
            if slot not in self.invariant or slot in self.tested:
                raise self.instruction.error(f"it changes or tests slot {slot}", "Sink another slot.")
            place(state[slot], order)
        steps = list(order)[len(set(sources)) :]
        for step in steps:
            is_tied = step.opcode in _TIED_TO_THE_TRIP or step.opcode == "parameter"
            if is_tied or collectives_in(step) or self._around.effects.of(step):
                raise step.error("it can't be computed again in a loop", "List it among the sources.")
        old_reads = {read: state[slot] for read, slot in self.reads.items() if slot in slots}
        self._unpack_result()
        for result in self.instruction.users:
            if result.integer("index") in slots:
                outer.replace(result, state[result.integer("index")])
        # The old slots keep a placeholder, so that the others keep their numbers.
        kept = [Builder(outer).constant(0, "s32") if n in slots else x for n, x in enumerate(state)]
        copies = dict(zip(sources, self._set_state([*kept, *sources], slots), strict=True))
        for step in steps:
            copies[step] = independent_copy(self.body, step, [copies[operand] for operand in step.operands])
        self.body.replace_all({read: copies[value] for read, value in old_reads.items()})
        remove_dead_instructions(outer, self._around.effects)
        self._look()

    def _deciding_slots(self) -> set[int]:
        """Those that the number of trips depends on. XLA trusts a recorded count over the condition."""
        slots, reads = set[int](), self.reads
        found = set(self.tested)
        while more := found - slots:
            slots |= more
            steps = self.needed((self.results[slot] for slot in more), {})
            found = {reads[step] for step in steps if step in reads}
        return slots

    def _why_it_stays(self, value: Instruction) -> str | None:
        if not self.is_invariant(value):
            return "it changes from trip to trip, or has a side effect"
        if opcodes.is_async_start(value.opcode) or value.is_root:
            return "it can't be carried by itself"
        steps: dict[Instruction, None] = {}
        divergence, outer = self._around.divergence, self.instruction.computation
        place(value, steps)
        if tied := next((step for step in steps if step.opcode in _TIED_TO_THE_TRIP), None):
            return f"the {tied.opcode} %{tied.name} holds it in the loop"
        collectives = [collective for step in steps for collective in collectives_in(step)]
        if collectives and self.body in divergence.answered_elsewhere:
            return ANSWERED_ELSEWHERE
        if not all(divergence.can_run(collective, outer) for collective in collectives) and not self.trips:
            return "the loop may run no trip, and not all devices may reach it"
        return None

    def _obstacle_to_editing(self) -> str | None:
        if self.instruction not in self._around.callers.get(self.body, ()):
            del self._around.callers  # it was given a copy through another Loop
        is_shared = any(
            len(self._around.callers.get(callee, ())) > 1 for callee in (self.body, self.condition)
        )
        if is_shared and not self._around.divergence.answered_elsewhere.isdisjoint(self.instruction.callees):
            return ANSWERED_ELSEWHERE
        return self.obstacle()

    def _own_callees(self) -> None:
        """Whatever else runs its body or its condition gets a copy, so that the user's instructions stay."""
        if obstacle := self._obstacle_to_editing():
            raise self.instruction.error(f"this loop can't be edited: {obstacle}", "Leave it as it is.")
        self._look()
        callers = self._around.callers
        for callee in (self.body, self.condition):
            if others := [caller for caller in callers.get(callee, ()) if caller is not self.instruction]:
                copy = independent_computation(callee)
                for other, name in [(user, name) for user in others for name in user.callee_attributes]:
                    if callee in (listed := other.callees_of(name)):
                        swapped = [copy if each is callee else each for each in listed]
                        other.set_attrs(**{name: swapped if "{" in other.attrs[name] else copy})
                callers[callee], callers[copy] = [self.instruction], others
                for inner, more in callers_among(copy).items():
                    callers.setdefault(inner, []).extend(more)

    def _unpack_result(self) -> None:
        """Afterwards it is only read element by element."""
        loop = self.instruction
        whole_users = [user for user in loop.users if user.opcode != "get-tuple-element"]
        if whole_users or loop.is_root:
            builder = Builder(loop.computation, like=loop)
            whole = builder.op("tuple", *builder.elements(loop))
            for user in whole_users:
                user.set_operands(whole if operand is loop else operand for operand in user.operands)
            if loop.is_root:
                loop.computation.root = whole

    def _set_state(self, initial: Sequence[Instruction], renewed: Sequence[int]) -> list[Instruction]:
        """The `renewed` slots and the added ones pass their values on. Returns the reads of the added."""
        self._unpack_result()
        loop, root = self.instruction, self.body.root
        (old,), (state,) = loop.operands, self.body.parameters
        loop.set_operands([Builder(loop.computation, like=old).op("tuple", *initial)])
        if old.opcode == "tuple" and not old.users and not old.is_root:
            loop.computation.replace(old, loop.operands[0])
        fresh = [*renewed, *range(self.slot_count, len(initial))]
        shapes = dict(enumerate(loop.shape.elements)) | {slot: initial[slot].shape for slot in fresh}
        for holder in (loop, root, state, *self.condition.parameters):
            holder.shape = Shape.tuple_of(shapes.values())
            holder.set_attrs(sharding=None, origin=None)
        results = dict(enumerate(root.operands)) | {
            slot: Builder(self.body).element(state, slot) for slot in fresh
        }
        root.set_operands(results.values())
        added = list(root.operands[self.slot_count :])
        self._look()
        return added

    # Building another in its place

    def needed(self, wanted: Iterable[Instruction], known: Copies) -> list[Instruction]:
        """What the body runs to get from `known` to `wanted`, in its order."""
        found = set(wanted)
        for instruction in reversed(self.body.instructions):
            if instruction in found and instruction not in known:
                found.update(instruction.operands)
        return [i for i in self.body.instructions if i in found and i not in known]

    def copy(self, into: Computation, wanted: Sequence[Instruction], known: Copies) -> list[Instruction]:
        """Copies of `wanted`. All that it copies on the way is added to `known`."""
        for original in self.needed(wanted, known):
            known[original] = independent_copy(into, original, [known[x] for x in original.operands])
        return [known[original] for original in wanted]

    def given(self, state: Sequence[Instruction]) -> Copies:
        """Where the body's reads lead, for a state of these values."""
        return {reader: state[slot] for reader, slot in self.reads.items()}

    def initial_state(self) -> list[Instruction]:
        return Builder(self.instruction.computation).elements(self.instruction.operands[0])

    def new_body(self, carried: Sequence[Instruction]) -> tuple[Computation, list[Instruction]]:
        """An empty body with further slots shaped like `carried`, and its state."""
        self._neighbours = self.instruction.computation.instructions
        builder = Builder(self.body.module.add_computation(self.body.name))
        shape = Shape.tuple_of([*self.instruction.shape.elements, *(value.shape for value in carried)])
        return builder.computation, builder.elements(builder.parameter(shape, name="state"))

    @staticmethod
    def close(body: Computation, results: Sequence[Instruction]) -> None:
        """Gives a new body its root."""
        body.root = Builder(body).op("tuple", *results)
        for reader in body.parameters[0].users:
            if not reader.users:
                body.remove(reader)

    def run(self, body: Computation, state: Sequence[Instruction], trips: int | None) -> Instruction:
        """A loop of `body` beside the old one, under the same condition."""
        old = self.instruction
        condition = independent_computation(self.condition)
        condition.parameters[0].shape = shape = body.parameters[0].shape
        condition.parameters[0].attrs.pop("sharding", None)
        builder = Builder(old.computation, like=old)
        new = builder.clone(old, [builder.op("tuple", *state)], shape=shape)
        new.set_attrs(condition=condition, body=body, sharding=None, origin=None, backend_config=None)
        if trips is not None:
            new.attrs["backend_config"] = json.dumps(
                {"known_trip_count": {"n": str(trips)}}, separators=(",", ":")
            )
            mark_peeled(new, (self.trips or trips) - trips)
        return new

    def retire(self, new: Instruction, results: Sequence[Instruction]) -> None:
        """Gives the old loop's users `results`, and its name and its place among side effects to `new`."""
        old, computation = self.instruction, self.instruction.computation
        known, at = set(self._neighbours), self._neighbours.index(old)
        added = [instruction for instruction in computation.instructions if instruction not in known]
        computation.reorder([*self._neighbours[:at], *added, *self._neighbours[at:]])
        for user in old.users:
            if user.opcode == "get-tuple-element":
                computation.replace(user, results[user.integer("index")])
        if old.users or old.is_root:
            old.replace_uses_with(Builder(computation, like=old).op("tuple", *results))
        computation.remove(old)
        new.name = old.name
        for unread in (old.operands[0], *new.users):
            if not unread.users and not unread.is_root and unread.opcode in ("tuple", "get-tuple-element"):
                computation.remove(unread)

    @staticmethod
    def keep_names(copies: Mapping[Instruction, Instruction], body: Computation) -> None:
        """The user knows its instructions by their old names, which are free once the old body is gone."""
        for original, copy in copies.items():
            if copy.computation is body and copy.opcode == original.opcode != "get-tuple-element":
                copy.name = original.name


def _slots_read(computation: Computation) -> dict[Instruction, int]:
    readers = (user for state in computation.parameters for user in state.users)
    return {reader: reader.integer("index") for reader in readers if reader.opcode == "get-tuple-element"}
