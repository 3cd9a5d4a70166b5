"""Fuses as the TPU compiler does: first by bytes saved alone, which favours matmuls' prologues.

Evidence: `benchmarks/fusion.py` compares the bytes that these fusions move with the compiled twins'.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.region import region_of
from hlotool.costmodel.work import count_work
from hlotool.hlo import Instruction, Module
from hlotool.passes.fusion import Fusion
from hlotool.passes.fusion.prices import Prices
from hlotool.passes.fusion.rules import MATMULS
from hlotool.rewrite.base import PassContext

_MOST_INSTRUCTIONS = 2048  # Threefry takes 200 for each draw, and its counters must never be written out


def run(module: Module, context: PassContext) -> list[str]:
    XlaFusion(cleanup=False, max_instructions=_MOST_INSTRUCTIONS).run(module, context)
    return []


class XlaFusion(Fusion):
    def first_round_prices(self, prices: Prices) -> Prices:
        return _PricesByBytes(prices.model)


class _PricesByBytes(Prices):
    """As the TPU compiler seems to judge: a matmul reads each input once, and its prologue is free."""

    def alone(self, instruction: Instruction) -> OpCost:
        is_matmul = instruction.opcode in MATMULS
        return self.fused([instruction], [instruction]) if is_matmul else super().alone(instruction)

    def fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        if not any(member.opcode in MATMULS for member in members):
            return super().fused(members, outputs)
        key = "by bytes", self.key(members, outputs)
        if key not in self._known:
            size = sum(access.size for access in count_work(region_of(members, outputs)).accesses)
            self._known[key] = OpCost(size / self.model.machine.hbm_rate, "hbm", hbm_bytes=size)
        return self._known[key]
