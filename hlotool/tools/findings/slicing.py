"""Finds whole arrays of which each device keeps only its own part."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice

from hlotool.analysis.values import Value, ValueFlow
from hlotool.costmodel.custom_calls import BOOKKEEPING
from hlotool.costmodel.kernels import is_kernel
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.shape import is_float

VIEWS = opcodes.REARRANGES | {"get-tuple-element", "opt-barrier", "tuple"}
_ENDS_THE_SEARCH = opcodes.MATMUL | opcodes.COLLECTIVE | opcodes.CONTROL_FLOW | {"gather"}
_MOST_STEPS = 40


@dataclass(frozen=True)
class Slicing:
    holder: Instruction
    """The slice, or the fusion that it is in."""
    kept_bytes: int
    between: tuple[Instruction, ...]
    """What the whole array passes through first."""

    @property
    def opcodes(self) -> set[str]:
        return {opcodes.synchronous(each.opcode) for each in self.between} - {"fusion", "parameter"}


def slicing_of(whole: Instruction, flow: ValueFlow) -> Slicing | None:
    """None unless every use of the array ends in a slice that depends on the device."""
    reached, pending, found = [Value(whole)], [Value(whole)], None
    while pending:
        value = pending.pop()
        if value.instruction is whole.computation.root or len(reached) > _MOST_STEPS:
            return None
        onward = list(flow.destinations(value))
        for user in value.instruction.users:
            if user.opcode == "dynamic-slice" and user.operands[0] is value.instruction:
                if not _depends_on_device(user, flow):
                    return None
                found = user
            elif user.opcode in _ENDS_THE_SEARCH or is_kernel(user):
                return None
            elif user.opcode not in ("fusion", "tuple", "get-tuple-element"):
                onward.append(Value(user))
        onward = [each for each in dict.fromkeys(onward) if each not in reached]
        reached += onward
        pending += onward
    if found is None:
        return None
    holder = found
    while holder.computation is not whole.computation:
        holder = flow.callers(holder.computation)[0]
    return Slicing(holder, found.shape.unpadded_bytes, tuple(each.instruction for each in reached[1:]))


def first_readers(whole: Instruction, flow: ValueFlow) -> tuple[Instruction, ...]:
    """The first ops that do more with an array than to pass it on."""
    reached, readers = [Value(whole)], dict[Instruction, None]()
    for value in islice(reached, _MOST_STEPS):  # which grows
        onward = list(flow.destinations(value))
        for user in value.instruction.users:
            if user.opcode in VIEWS | {"convert"} or (user.opcode == "custom-call" and not _is_work(user)):
                onward += [Value(user)] * (user.opcode not in ("tuple", "get-tuple-element"))
            elif user.opcode != "fusion":
                readers[user] = None
        reached += [each for each in dict.fromkeys(onward) if each not in reached]
    return tuple(readers)


def is_opaque(instruction: Instruction) -> bool:
    """A custom call that the partitioner saw. A Pallas kernel is always written for one device."""
    return instruction.opcode == "custom-call" and _is_work(instruction) and not is_kernel(instruction)


def _is_work(call: Instruction) -> bool:
    target = call.string("custom_call_target")
    return target not in BOOKKEEPING and not target.startswith("X64")


def _depends_on_device(cut: Instruction, flow: ValueFlow) -> bool:
    origins = flow.origins(
        map(Value, cut.operands[1:]), lambda i: () if is_float(i.shape.dtype) else i.operands
    )
    return any(origin.instruction.opcode in opcodes.DEVICE_ID for origin in origins)
