"""Asks the cost model about groups, once for each distinct one: a model's layers repeat."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.region import region_of
from hlotool.costmodel.work import count_work
from hlotool.hlo import Instruction
from hlotool.passes.fusion.rules import MATMULS

if TYPE_CHECKING:
    from hlotool.costmodel.model import CostModel


class Prices:
    """Good for as long as no instruction's shape or attributes change."""

    def __init__(self, cost: CostModel) -> None:
        self.model = cost
        self._kinds: dict[Hashable, int] = {}
        self._kind_of: dict[Instruction, int] = {}
        self._known: dict[Hashable, OpCost] = {}

    def alone(self, instruction: Instruction) -> OpCost:
        key = self._kind(instruction)
        if key not in self._known:
            self._known[key] = self._alone(instruction)
        return self._known[key]

    def fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        numbers = {member: n for n, member in enumerate(members)}
        wiring = [numbers.setdefault(x, len(numbers)) for member in members for x in member.operands]
        key = tuple(map(self._kind, members)), tuple(wiring), tuple([numbers[output] for output in outputs])
        if key not in self._known:
            self._known[key] = self._fused(members, outputs)
        return self._known[key]

    def _alone(self, instruction: Instruction) -> OpCost:
        return self.model.op(instruction)

    def _fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        return self.model.fused(members, outputs=outputs)

    def _kind(self, instruction: Instruction) -> int:
        if instruction not in self._kind_of:
            attributes = [
                pair for pair in instruction.attrs.items() if pair[0] not in ("metadata", "to_apply")
            ]
            reducer = [member.opcode for callee in instruction.callees for member in callee.instructions]
            operands = [(x.shape, instruction.operands.index(x)) for x in instruction.operands[:8]]
            rest = [x.shape for x in instruction.operands[8:]]
            kind = (instruction.opcode, instruction.shape, *attributes, *reducer, *operands, *rest)
            self._kind_of[instruction] = self._kinds.setdefault(kind, len(self._kinds))
        return self._kind_of[instruction]


class CompilerPrices(Prices):
    """As the TPU compiler seems to judge: a matmul reads each input once, and its prologue is free."""

    def _alone(self, instruction: Instruction) -> OpCost:
        is_matmul = instruction.opcode in MATMULS
        return self._fused([instruction], [instruction]) if is_matmul else super()._alone(instruction)

    def _fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        if not any(member.opcode in MATMULS for member in members):
            return super()._fused(members, outputs)
        size = sum(access.size for access in count_work(region_of(members, outputs)).accesses)
        return OpCost(size / self.model.machine.hbm_rate, "hbm", hbm_bytes=size)
