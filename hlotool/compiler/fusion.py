"""Fuses as the TPU compiler does: first by bytes saved alone, then into fusions with several results.

Evidence: `benchmarks/fusion.py` compares the bytes that these fusions move with the compiled twins'. There
a gated MLP's `silu(a) * b` is computed again in each matmul, but the gate's gradient, which would save no
bytes, is written. So are the experts' gated activations and, unless the VMEM limit is high, a softmax's
gradient. Measured attention takes three passes over its scores, so a softmax itself isn't written. Two
measured programs that broadcast a huge bias over the scores take two more, as if it had a loop of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hlotool.costmodel.cost import FREE, OpCost
from hlotool.costmodel.region import region_of
from hlotool.costmodel.work import count_work
from hlotool.hlo import Instruction, Module, opcodes
from hlotool.passes.fusion import Fusion, rules
from hlotool.passes.fusion.groups import Group, reading
from hlotool.passes.fusion.merging import Limits
from hlotool.passes.fusion.prices import Prices
from hlotool.passes.fusion.rules import Read, Weight
from hlotool.rewrite.base import PassContext

_MOST_INSTRUCTIONS = 2048  # Threefry takes 200 for each draw, and its counters must never be written out
_MOST_BROADCAST_BYTES = 1 << 27  # in a matmul's epilogue: the largest VMEM
_AMPLE_VMEM_BYTES = 1 << 26  # above this limit, tiles are so large that a prologue is seldom repeated
_TIE_SECONDS = 1e-13  # in favour of each op, so that a merge must save bytes


def run(module: Module, context: PassContext) -> list[str]:
    XlaFusion(cleanup=False, max_instructions=_MOST_INSTRUCTIONS).run(module, context)
    return []


class XlaFusion(Fusion):
    def rounds(self, prices: Prices, limits: Limits) -> list[tuple[Prices, Limits]]:
        limits = replace(limits, refuses=partial(_refuses, prices.model.machine.vmem_limit))
        return [
            (_PricesByBytes(prices.model), replace(limits, multi_output=False)),
            (prices, replace(limits, heaviest_copy=Weight.FREE)),
        ]


def _refuses(vmem_limit: int, producer: Group, consumer: Group, as_copy: bool) -> bool:
    if producer.matmul:
        repeated = (value for value, how in consumer.reads.items() if how == Read.REPEATED)
        return any(value.shape.size_bytes > _MOST_BROADCAST_BYTES for value in repeated)
    if producer.weight != Weight.COSTLY:
        return False
    if (
        as_copy
        and vmem_limit <= _AMPLE_VMEM_BYTES
        and sum(x.shape.dtype == "f32" for x in _dear(producer)) > 1
    ):
        return True
    matmul = consumer.matmul
    batch = math.prod(matmul.shape.dims[: len(matmul.ints("lhs_batch_dims"))]) if matmul else 1
    if batch == 1 or reading(producer, consumer) == Read.ALIGNED:
        return False
    is_gated = sum(value.shape.element_count == producer.size for value in producer.reads) > 1
    return is_gated and any(member.opcode in opcodes.TRANSCENDENTAL for member in _dear(producer))


def _dear(group: Group) -> list[Instruction]:
    """The costly work that it does for each element."""
    whole = (member for member in group.members if member.shape.element_count == group.size)
    return [member for member in whole if rules.weight(member) == Weight.COSTLY]


class _PricesByBytes(Prices):
    """As the TPU compiler seems to judge: an op reads each input once, and its arithmetic is free."""

    def alone(self, instruction: Instruction) -> OpCost:
        return FREE if instruction.opcode in opcodes.FREE else self.fused([instruction], [instruction])

    def fused(self, members: Sequence[Instruction], outputs: Sequence[Instruction]) -> OpCost:
        key = "by bytes", self.key(members, outputs)
        if key not in self._known:
            size = sum(access.size for access in count_work(region_of(members, outputs)).accesses)
            self._known[key] = OpCost(size / self.model.machine.hbm_rate - _TIE_SECONDS, "hbm")
        return self._known[key]
