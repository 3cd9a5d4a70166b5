"""Asks the cost model into how many chunks a computation's work is best split, and what that gains."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from hlotool.hlo import Computation, Instruction, opcodes
from hlotool.passes.overdecompose.flow import Dataflow
from hlotool.passes.overdecompose.regions import Region, find_regions
from hlotool.passes.overdecompose.rewrite import rewrite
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
        self._op_seconds = cache(lambda op: context.cost.op(op).seconds)
        self._rehearsal = context.rehearsal(flow.computation)

    def best(self) -> ChunkChoice:
        """Doubles the count while that gains more: too many chunks lose to latency and re-read weights."""
        best = halves = self.attempt(2)
        # Halves leave half of the first and the last transfer exposed, so quarters may pay where they tie.
        if not self._at_least_ties(halves):
            return halves
        excerpt = Dataflow(self._rehearsal.excerpt) if self._rehearsal.excerpt else None
        while best.chunks < _MOST_CHUNKS:
            finer = self.attempt(best.chunks * 2, excerpt)
            if not self._beats(finer, best):
                if best is halves and best.pays and self._beats(between := self.attempt(3, excerpt), best):
                    best = between
                break
            best = finer
        if excerpt and best is not halves:
            best = self.attempt(best.chunks)
        return best if self._beats(best, halves) else halves

    def attempt(self, chunks: int, excerpt: Dataflow | None = None) -> ChunkChoice:
        """Regions that are found in an `excerpt` only serve to choose the count."""
        flow = excerpt or self._flow
        found = find_regions(flow, chunks)
        heavy = self._heavy_seconds(flow.computation) if found else 0.0
        promising = [region for region in found if self._most_hidden(region) > LEAST_GAIN * heavy]
        if promising and sum(map(self._most_hidden, promising)) < LEAST_GAIN * self._seconds_in_loops:
            promising = []  # its loops take nearly all the time
        regions = found if self._context.force else promising
        if not promising:
            return ChunkChoice(chunks, found, regions, pays=False)
        gain = self._whole_seconds - self._rehearsal.seconds(partial(_split, flow, regions, chunks))
        return ChunkChoice(chunks, found, regions, gain, pays=gain > LEAST_GAIN * self._whole_seconds)

    def within_the_step(self, choice: ChunkChoice) -> ChunkChoice:
        """Breaks a tie. By itself a loop's body has memory to spare, with which whole transfers hide too."""
        body = self._flow.computation
        entry = body.module.entry
        loop = next((loop for loop in entry.find("while") if loop.callee("body") is body), None)
        if loop is None or choice.pays or not self._at_least_ties(choice):
            return choice

        def split(scratch: Computation) -> None:
            for twin in scratch.module.computations:
                if twin.name == body.name:
                    _split(self._flow, choice.regions, choice.chunks, twin)

        step, trips = self._context.rehearsal(entry), self._context.cost.trip_counts(body.module)(loop)
        gain = (step.seconds() - step.seconds(split)) / (trips or 1)
        return replace(choice, gain_seconds=gain, pays=gain > LEAST_GAIN * self._whole_seconds)

    def _at_least_ties(self, choice: ChunkChoice) -> bool:
        return choice.gain_seconds is not None and choice.gain_seconds > -LEAST_GAIN * self._whole_seconds

    def _beats(self, finer: ChunkChoice, best: ChunkChoice) -> bool:
        return (finer.gain_seconds or 0.0) - (best.gain_seconds or 0.0) > LEAST_GAIN * self._whole_seconds

    def _most_hidden(self, region: Region) -> float:
        """A bound that saves most trials: a region hides at most its transfers, behind at most its work."""
        transfers = [op for op in region.collectives if self._context.machine.overlaps(op.opcode)]
        if not transfers:
            return 0.0
        work = [op for op in region.chunkings if op.opcode not in opcodes.COLLECTIVE and op.opcode != "copy"]
        return min(self._seconds(transfers), self._seconds(work))

    def _seconds(self, ops: Iterable[Instruction]) -> float:
        return sum(map(self._op_seconds, ops))

    def _heavy_seconds(self, computation: Computation) -> float:
        """What no order can shorten: its matmuls and kernels."""
        return self._seconds(computation.find(*opcodes.MATMUL, "custom-call"))

    @cached_property
    def _seconds_in_loops(self) -> float:
        computation = self._flow.computation
        trips = self._context.cost.trip_counts(computation.module)
        return sum(
            (trips(loop) or 0) * self._heavy_seconds(loop.callee("body"))
            for loop in computation.find("while")
        )

    @cached_property
    def _whole_seconds(self) -> float:
        return self._rehearsal.seconds()


def _split(flow: Dataflow, regions: Sequence[Region], chunks: int, scratch: Computation) -> None:
    twins, scratch_flow = {op.name: op for op in scratch}, Dataflow(scratch)
    chunkings = {
        twin: chunking
        for region in regions
        for op, chunking in region.chunkings.items()
        if (twin := twins.get(op.name)) and (twin in scratch_flow.fenced) == (op in flow.fenced)
    }
    rewrite(scratch_flow, chunkings, chunks)
