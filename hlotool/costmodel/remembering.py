"""A cost model for timing much the same program many times over, as a search among rewrites does."""

from __future__ import annotations

from collections.abc import Hashable

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Instruction, opcodes

# What these cost follows from their own text and their operands' shapes.
_FUSED = opcodes.ELEMENTWISE | opcodes.MOVES | opcodes.FREE | {"convolution", "dot", "iota", "reduce"}
_FUSED -= {"gather"}
_TRANSFERS = opcodes.COLLECTIVE - {"ragged-all-to-all"} | {"copy"}
_ALONE = (_FUSED - opcodes.FREE) | _TRANSFERS | {"fusion", *(f"{opcode}-start" for opcode in _TRANSFERS)}


class RememberingModel(CostModel):
    """Costs each distinct op once."""

    def __init__(self, model: CostModel) -> None:
        vars(self).update(vars(model))
        self._known: dict[Hashable, OpCost] = {}

    def op(self, instruction: Instruction) -> OpCost:
        key = instruction.opcode in _ALONE and _key(instruction)
        if not key:
            return super().op(instruction)
        if (cost := self._known.get(key)) is None:
            cost = self._known[key] = super().op(instruction)
        return cost


def _key(instruction: Instruction) -> Hashable:
    """None if it holds an op whose cost depends on more."""
    operands = instruction.operands
    key: list[Hashable] = [instruction.opcode, str(instruction.shape), instruction.settings]
    key += [(str(operand.shape), operands.index(operand)) for operand in operands]
    for callee in instruction.callees:
        places: dict[Instruction, int] = {}
        for inner in callee.instructions:
            if inner.opcode not in _FUSED:
                return None
            places[inner] = len(places)
            key += (inner.opcode, str(inner.shape), inner.settings, inner.payload[:32])
            key += map(places.__getitem__, inner.operands)
            if inner.opcode == "reduce":
                key.append(_key(inner))
        key.append(places[callee.root])
    return tuple(key)
