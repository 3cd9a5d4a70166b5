"""Finds whole arrays of which each device keeps only its own part."""

from __future__ import annotations

from dataclasses import dataclass

from hlotool.analysis.values import Value, ValueFlow
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.shape import is_float

VIEWS = opcodes.REARRANGES | {"get-tuple-element", "opt-barrier", "tuple"}
_ENDS_THE_SEARCH = opcodes.MATMUL | opcodes.COLLECTIVE | opcodes.CONTROL_FLOW | {"custom-call", "gather"}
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
            elif user.opcode in _ENDS_THE_SEARCH:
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


def _depends_on_device(cut: Instruction, flow: ValueFlow) -> bool:
    origins = flow.origins(
        map(Value, cut.operands[1:]), lambda i: () if is_float(i.shape.dtype) else i.operands
    )
    return any(origin.instruction.opcode in opcodes.DEVICE_ID for origin in origins)
