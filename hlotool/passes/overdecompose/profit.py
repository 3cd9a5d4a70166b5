"""Asks the cost model into how many chunks a computation's work is best split, and what that gains."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hlotool.hlo import Instruction, opcodes
from hlotool.passes.overdecompose.flow import Dataflow
from hlotool.passes.overdecompose.regions import Region, find_regions
from hlotool.passes.overdecompose.rewrite import rewrite
from hlotool.rewrite import scratch_copy
from hlotool.rewrite.base import PassContext

LEAST_GAIN = 0.01
"""Of the computation's time. Less is within the model's error, and not worth a larger program."""

_MOST_CHUNKS = 16


@dataclass(frozen=True)
class ChunkChoice:
    chunks: int
    found: Sequence[Region]
    regions: Sequence[Region]
    """Those of the regions found that are to be split."""
    gain_seconds: float | None = None
    pays: bool = True


class ChunkChooser:
    """Tries chunk counts on scratch copies of one computation, each fused and scheduled."""

    def __init__(self, flow: Dataflow, context: PassContext) -> None:
        self._flow, self._context = flow, context

    def best(self) -> ChunkChoice:
        """Doubles the count while that gains more: too many chunks lose to latency and re-read weights."""
        best = self.attempt(2)
        while best.pays and best.chunks < _MOST_CHUNKS:
            finer = self.attempt(best.chunks * 2)
            if self._beats(finer, best):
                best = finer
            elif best.chunks == 2 and self._beats(between := self.attempt(3), best):
                return between
            else:
                break
        return best

    def attempt(self, chunks: int) -> ChunkChoice:
        found = find_regions(self._flow, chunks)
        promising = [region for region in found if self._may_pay(region)]
        regions = found if self._context.force else promising
        if not promising:
            return ChunkChoice(chunks, found, regions, pays=False)
        gain = self._whole_seconds - self._seconds_when_split(regions, chunks)
        return ChunkChoice(chunks, found, regions, gain, pays=gain > LEAST_GAIN * self._whole_seconds)

    def _beats(self, finer: ChunkChoice, best: ChunkChoice) -> bool:
        return (finer.gain_seconds or 0.0) - (best.gain_seconds or 0.0) > LEAST_GAIN * self._whole_seconds

    def _may_pay(self, region: Region) -> bool:
        """A bound that saves most trials: a region hides at most its transfers, behind at most its work."""
        transfers = region.collectives
        if not transfers or self._context.machine.collectives == "blocking":
            return False
        work = [op for op in region.chunkings if op not in transfers and op.opcode != "copy"]
        return min(self._seconds(transfers), self._seconds(work)) > LEAST_GAIN * self._heavy_seconds

    def _seconds(self, ops: Iterable[Instruction]) -> float:
        return sum(self._context.cost.op(op).seconds for op in ops)

    @cached_property
    def _heavy_seconds(self) -> float:
        """What no order can shorten: the computation's matmuls and kernels."""
        return self._seconds(self._flow.computation.find(*opcodes.MATMUL, "custom-call"))

    @cached_property
    def _whole_seconds(self) -> float:
        return self._context.seconds_once_compiled(self._flow.computation)

    def _seconds_when_split(self, regions: Sequence[Region], chunks: int) -> float:
        original = self._flow.computation
        scratch = scratch_copy(original)
        twins = dict(zip(original.instructions, scratch.instructions, strict=True))
        chunkings = {twins[op]: chunking for region in regions for op, chunking in region.chunkings.items()}
        rewrite(Dataflow(scratch), chunkings, chunks)
        return self._context.seconds_once_compiled(scratch)
