"""A loop seen slot by slot, and the means to build another in its place."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

from hlotool.hlo import Builder, Computation, Instruction, Shape, opcodes
from hlotool.rewrite.copies import renew_channel

Copies = dict[Instruction, Instruction]


class Loop:
    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.body = instruction.callee("body")
        self.condition = instruction.callee("condition")
        self._neighbours = instruction.computation.instructions
        self.slot_count = len(instruction.shape.elements)
        self.reads = _slots_read(self.body)
        """Each reader of the state in the body, with its slot."""
        self.tested = set(_slots_read(self.condition).values())
        self.results = self.body.root.operands
        self.invariant = {slot for slot, result in enumerate(self.results) if self.reads.get(result) == slot}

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

    def needed(self, wanted: Iterable[Instruction], known: Copies) -> list[Instruction]:
        """What the body runs to get from `known` to `wanted`, in its order."""
        found = set(wanted)
        for instruction in reversed(self.body.instructions):
            if instruction in found and instruction not in known:
                found.update(instruction.operands)
        return [i for i in self.body.instructions if i in found and i not in known]

    def copy(self, into: Computation, wanted: Sequence[Instruction], known: Copies) -> list[Instruction]:
        """Copies of `wanted`. All that it copies on the way is added to `known`."""
        builder = Builder(into)
        for original in self.needed(wanted, known):
            known[original] = _own_copy(builder, original, [known[operand] for operand in original.operands])
        return [known[original] for original in wanted]

    def given(self, state: Sequence[Instruction]) -> Copies:
        """Where the body's reads lead, for a state of these values."""
        return {reader: state[slot] for reader, slot in self.reads.items()}

    def initial_state(self) -> list[Instruction]:
        return unpacked(self.instruction.operands[0])

    def new_body(self, carried: Sequence[Instruction]) -> tuple[Computation, list[Instruction]]:
        """An empty body with further slots shaped like `carried`, and its state."""
        body = self.body.module.add_computation(self.body.name)
        shape = Shape.tuple_of([*self.instruction.shape.elements, *(value.shape for value in carried)])
        return body, unpacked(Builder(body).parameter(shape, name="state"))

    def run(self, body: Computation, state: Sequence[Instruction], trips: int | None) -> Instruction:
        """A loop of `body` beside the old one, under the same condition."""
        old = self.instruction
        condition = _own_computation(self.condition)
        condition.parameters[0].shape = shape = body.parameters[0].shape
        condition.parameters[0].attrs.pop("sharding", None)
        builder = Builder(old.computation, like=old)
        new = builder.clone(old, [builder.op("tuple", *state)], shape=shape)
        new.attrs.update(condition=f"%{condition.name}", body=f"%{body.name}")
        for stale in ("sharding", "origin", "backend_config"):
            new.attrs.pop(stale, None)
        if trips is not None:
            new.attrs["backend_config"] = json.dumps(
                {"known_trip_count": {"n": str(trips)}}, separators=(",", ":")
            )
        return new

    def retire(self, new: Instruction, results: Sequence[Instruction]) -> None:
        """Gives the old loop's users `results`, and its name and its place among side effects to `new`."""
        old, computation = self.instruction, self.instruction.computation
        known, place = set(self._neighbours), self._neighbours.index(old)
        added = [instruction for instruction in computation.instructions if instruction not in known]
        computation.reorder([*self._neighbours[:place], *added, *self._neighbours[place:]])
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


def unpacked(state: Instruction) -> list[Instruction]:
    if state.opcode == "tuple":
        return list(state.operands)
    builder = Builder(state.computation)
    return [builder.element(state, slot) for slot in range(len(state.shape.elements))]


def close(body: Computation, results: Sequence[Instruction]) -> None:
    """Gives a new body its root."""
    body.root = Builder(body).op("tuple", *results)
    for reader in body.parameters[0].users:
        if not reader.users:
            body.remove(reader)


def keep_names(copies: Mapping[Instruction, Instruction], body: Computation) -> None:
    """The user knows the loop's instructions by their old names, which are free once the old body is gone."""
    for original, copy in copies.items():
        if copy.computation is body and copy.opcode == original.opcode != "get-tuple-element":
            copy.name = original.name


def _slots_read(computation: Computation) -> dict[Instruction, int]:
    readers = (user for state in computation.parameters for user in state.users)
    return {reader: reader.integer("index") for reader in readers if reader.opcode == "get-tuple-element"}


def _own_copy(builder: Builder, original: Instruction, operands: Sequence[Instruction]) -> Instruction:
    copy = builder.clone(original, operands)
    _make_independent(copy)
    return copy


def _own_computation(original: Computation) -> Computation:
    clone = original.module.clone_computation(original)
    for instruction in clone.instructions:
        _make_independent(instruction)
    return clone


def _make_independent(copy: Instruction) -> None:
    """XLA lets no two fusions or wrappers share a computation, and collectives in flight need channels."""
    if copy.opcode in opcodes.CONTROL_FLOW:
        return
    if copy.attr("calls") and not opcodes.is_async_done(copy.opcode):
        copy.attrs["calls"] = f"%{_own_computation(copy.callee('calls')).name}"
    else:
        renew_channel(copy)
