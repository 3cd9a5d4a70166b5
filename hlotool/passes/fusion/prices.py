"""Asks the cost model about groups, once for each distinct one: a model's layers repeat."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Instruction

# By cost model, since a pass that tries rewrites has much the same computation fused many times.
_REMEMBERED: WeakKeyDictionary[CostModel, tuple[dict[Hashable, int], dict[Hashable, OpCost]]] = (
    WeakKeyDictionary()
)


class Prices:
    """Good for as long as no instruction's shape or attributes change."""

    def __init__(self, cost: CostModel) -> None:
        self.model = cost
        self._kinds, self._known = _REMEMBERED.setdefault(cost, ({}, {}))
        self._kind_of: dict[Instruction, int] = {}

    def alone(self, instruction: Instruction) -> OpCost:
        key = self._kind(instruction)
        if key not in self._known:
            self._known[key] = self.model.op(instruction)
        return self._known[key]

    def fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        key = self.key(members, outputs)
        if key not in self._known:
            self._known[key] = self.model.fused(members, outputs=outputs)
        return self._known[key]

    def key(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> Hashable:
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
