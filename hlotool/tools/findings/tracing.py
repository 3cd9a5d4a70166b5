"""Follows a collective's result to what becomes of it, through fusions and asynchronous forms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hlotool.costmodel.timeline import Timeline
from hlotool.hlo import Computation, Instruction, opcodes

VIEWS = frozenset({"bitcast", "copy", "get-tuple-element", "opt-barrier", "reshape", "transpose", "tuple"})
_DEVICE_NUMBERS = ("partition-id", "replica-id")
_ENDS_THE_SEARCH = opcodes.MATMUL | opcodes.COLLECTIVE | opcodes.CONTROL_FLOW | {"custom-call", "gather"}
_MOST_STEPS = 40

_Place = tuple[Instruction, Instruction | None]  # an instruction, and the fusion that it is in


def result_of(collective: Instruction) -> Instruction:
    """The instruction that holds what a collective made: its done, where it has one."""
    if collective.name.startswith("async-collective-start"):
        # The fusions that drive a fused collective lie between its ends, which XLA numbers alike.
        name = collective.name.replace("-start", "-done")
        return next((i for i in collective.computation.instructions if i.name == name), collective)
    while opcodes.is_async_start(collective.opcode) or opcodes.is_async_update(collective.opcode):
        if not collective.users:
            break
        collective = collective.users[0]
    return collective


@dataclass(frozen=True)
class Slicing:
    """Of a whole array, each device keeps only its own part."""

    holder: Instruction
    """The slice, or the fusion that it is in."""
    slice: Instruction
    between: tuple[Instruction, ...]
    """What the whole array passes through first."""

    @property
    def kept_bytes(self) -> int:
        return self.slice.shape.unpadded_bytes

    @property
    def opcodes(self) -> set[str]:
        return {opcodes.synchronous(each.opcode) for each in self.between} - {"fusion", "parameter"}


class Tracer:
    def __init__(self, entry: Timeline) -> None:
        self._loops: dict[Computation, Instruction] = {}
        pending, seen = [entry], {entry}
        while pending:
            for span in pending.pop().spans:
                if span.body and span.body not in seen:
                    seen.add(span.body)
                    pending.append(span.body)
                    if span.instruction.opcode == "while":
                        self._loops[span.body.computation] = span.instruction

    def slicing(self, whole: Instruction) -> Slicing | None:
        """None unless every use of the array ends in a slice that depends on the device."""
        pending: list[_Place] = [(whole, None)]
        seen, between, found = set(pending), [], None
        while pending:
            value, fusion = pending.pop()
            if (value.is_root and not fusion) or len(seen) > _MOST_STEPS:
                return None
            for user, within in _uses(value, fusion):
                if user.opcode == "dynamic-slice" and user.operands[0] is value:
                    if not self._depends_on_device([(offset, within) for offset in user.operands[1:]]):
                        return None
                    found = within or user, user
                elif user.opcode in _ENDS_THE_SEARCH or (within and user.opcode == "fusion"):
                    return None
                elif (user, within) not in seen:
                    between.append(user)
                    seen.add((user, within))
                    pending.append((user, within))
        return Slicing(*found, tuple(between)) if found else None

    def _depends_on_device(self, pending: list[_Place]) -> bool:
        seen = set(pending)
        while pending and len(seen) <= _MOST_STEPS:
            value, fusion = pending.pop()
            if value.opcode in _DEVICE_NUMBERS:
                return True
            sources = [place for place in self._sources(value, fusion) if place not in seen]
            seen.update(sources)
            pending += sources
        return False

    def _sources(self, value: Instruction, fusion: Instruction | None) -> list[_Place]:
        if fusion and value.opcode == "parameter":
            return [(fusion.operands[value.parameter_number], None)]
        loop = self._loops.get(value.computation)
        if loop and value.opcode == "get-tuple-element" and value.operands[0].opcode == "parameter":
            initial = loop.operands[0]  # the compiler hoists a device's offsets out of loops
            return [(initial.operands[value.integer("index")], None)] if initial.opcode == "tuple" else []
        return [(operand, fusion) for operand in value.operands]


def _uses(value: Instruction, fusion: Instruction | None) -> Iterator[_Place]:
    if fusion and value.is_root:
        yield fusion, None
    for user in value.users:
        if user.opcode == "fusion" and not fusion:
            parameters = user.callees[0].parameters
            yield from (
                (p, user) for p, given in zip(parameters, user.operands, strict=True) if given is value
            )
        else:
            yield user, fusion
