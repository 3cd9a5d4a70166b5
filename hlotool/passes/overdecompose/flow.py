"""A computation's dataflow as the search for the batch sees it."""

from __future__ import annotations

from collections.abc import Iterable

from hlotool.costmodel.mxu import matmul_of
from hlotool.hlo import Computation, Instruction, opcodes
from hlotool.passes.overdecompose.rules import chunking_for
from hlotool.passes.overdecompose.split import Chunking, Split
from hlotool.rewrite import ordered_by_hand


class Dataflow:
    """A snapshot: make another after an edit.

    It looks through `tuple -> opt-barrier -> get-tuple-element`, with which JAX fences off
    recomputation, as if each element had a barrier of its own.
    """

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.instructions = computation.instructions
        self.collectives = computation.find(*opcodes.COLLECTIVE)
        self.flops = {op: _flops(op) for op in computation.find("dot", "convolution", "ragged-dot")}
        self._ordered = ordered_by_hand(computation)
        self.fenced = {
            element: barrier.operands[0].operands[element.integer("index")]
            for barrier in computation.find("opt-barrier")
            if self._is_fence(barrier)
            for element in barrier.users
        }
        """For each element read from such a barrier, the value that went in."""
        self.readers: dict[Instruction, list[tuple[Instruction, int]]] = {op: [] for op in self.instructions}
        fences = {element.operands[0].operands[0] for element in self.fenced}
        for op in self.instructions:
            if op not in fences:
                for position, source in enumerate(self.sources(op)):
                    self.readers[source].append((op, position))
        # Sets of instructions are bits of an integer: every candidate region asks what reaches what.
        self._bit = {op: 1 << index for index, op in enumerate(self.instructions)}
        self._downstream: dict[Instruction, int] = {}
        for op in reversed(self.instructions):
            self._downstream[op] = 0
            for user in op.users:
                self._downstream[op] |= self._bit[user] | self._downstream[user]
        self._chunkings: dict[tuple[Instruction, int, Split], Chunking | str] = {}

    def sources(self, op: Instruction) -> tuple[Instruction, ...]:
        return (self.fenced[op],) if op in self.fenced else op.operands

    def chunking(self, op: Instruction, position: int, split: Split) -> Chunking | str:
        if op in self._ordered:
            return "control dependencies fix its place"
        if op in self.fenced and not op.shape.is_tuple:
            return Chunking((split,), split)
        if (op, position, split) not in self._chunkings:
            self._chunkings[op, position, split] = chunking_for(op, position, split)
        return self._chunkings[op, position, split]

    def mask(self, ops: Iterable[Instruction]) -> int:
        return sum(self._bit[op] for op in ops)

    def reaches(self, op: Instruction, mask: int) -> bool:
        return bool(self._downstream[op] & mask)

    def _is_fence(self, barrier: Instruction) -> bool:
        packed = barrier.operands[0]
        is_private = packed.opcode == "tuple" and packed.users == (barrier,) and not packed.is_root
        is_unpacked = not barrier.is_root and all(
            user.opcode == "get-tuple-element" for user in barrier.users
        )
        return is_private and is_unpacked and self._ordered.isdisjoint((packed, barrier, *barrier.users))


def is_remade(op: Instruction, split: Split) -> bool:
    """Whether each chunk makes this value for itself, which costs less than slicing it."""
    if op.opcode == "broadcast":
        return split.dimension not in op.ints("dimensions")
    if op.opcode != "iota":
        return False
    # Other types would round or overflow differently once an offset is added.
    can_offset = split.blocks == 1 and op.shape.dtype in ("s32", "u32", "s64", "u64")
    return can_offset or op.integer("iota_dimension") != split.dimension


def _flops(matmul: Instruction) -> int:
    return round(matmul_of(matmul, matmul.operands[0].shape, matmul.operands[1].shape, matmul.shape).flops)
