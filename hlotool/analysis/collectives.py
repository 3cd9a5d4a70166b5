"""One view of a collective, whether it is plain, asynchronous, wrapped or fused with compute."""

from __future__ import annotations

from dataclasses import dataclass

from hlotool.analysis.asynchronous import done_of, is_custom_fusion
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.groups import Groups, device_groups


@dataclass(frozen=True)
class Collective:
    instruction: Instruction
    """The one that has its attributes and operands."""
    start: Instruction
    """What runs or starts it: that same instruction, or the wrapper or fusion that it is in."""

    @property
    def kind(self) -> str:
        """Its plain opcode. Before 7x, a reduce-scatter is a fusion of an all-reduce and a slice."""
        op = self.instruction
        if op.opcode == "all-reduce" and op is not self.start:
            is_scattered = {user.opcode for user in op.users} == {"dynamic-slice"}
            return "reduce-scatter" if is_scattered else "all-reduce"
        return opcodes.synchronous(op.opcode)

    @property
    def groups(self) -> Groups:
        """As device numbers. For a permute, its pairs."""
        return device_groups(self.instruction)

    @property
    def operand_bytes(self) -> int:
        """The data that each device puts in, without padding."""
        operands = self.instruction.operands
        if self.kind == "ragged-all-to-all" or self.instruction.attr("slice_sizes"):
            operands = operands[:1]  # the others are the buffer to write into, and offsets
        elif self.instruction.flag("has_dynamic_root"):
            operands = operands[:-1]
        return sum(operand.shape.unpadded_bytes for operand in operands)

    @property
    def done(self) -> Instruction:
        """What holds its result: `start` itself if it is synchronous, or is finished elsewhere."""
        return done_of(self.start) or self.start


def collectives_in(instruction: Instruction) -> list[Collective]:
    """Those that it runs or starts. Control flow isn't looked into."""
    started = instruction.opcode.removesuffix("-start")
    if started in opcodes.COLLECTIVE:
        return [Collective(instruction, instruction)]
    is_wrapper = started != instruction.opcode and started in opcodes.WRAPS
    if not (is_wrapper or is_custom_fusion(instruction)) or not instruction.callees:
        return []
    inside = instruction.computation.module.callees_first(instruction.callees)
    return [
        Collective(op, instruction) for callee in inside for op in callee if op.opcode in opcodes.COLLECTIVE
    ]
