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
            self._known[key] = self.model.op(instruction)
        return self._known[key]

    def fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        key = self._key(members, outputs)
        if key not in self._known:
            self._known[key] = self.model.fused(members, outputs=outputs)
        return self._known[key]

    def _key(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> Hashable:
        numbers = {member: n for n, member in enumerate(members)}
        wiring = [numbers.setdefault(x, len(numbers)) for member in members for x in member.operands]
        return tuple(map(self._kind, members)), tuple(wiring), tuple([numbers[output] for output in outputs])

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

    def __init__(self, true_prices: Prices) -> None:
        super().__init__(true_prices.model)
        self._true = true_prices

    def alone(self, instruction: Instruction) -> OpCost:
        is_matmul = instruction.opcode in MATMULS
        return self.fused([instruction], [instruction]) if is_matmul else self._true.alone(instruction)

    def fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        if not any(member.opcode in MATMULS for member in members):
            return self._true.fused(members, outputs)
        key = self._true._key(members, outputs)
        if key not in self._known:
            size = sum(access.size for access in count_work(region_of(members, outputs)).accesses)
            self._known[key] = OpCost(size / self.model.machine.hbm_rate, "hbm", hbm_bytes=size)
        return self._known[key]
