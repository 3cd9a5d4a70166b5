"""Asks the cost model into how many chunks a computation's work is best split, and what that gains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hlotool.passes.base import PassContext
from hlotool.passes.lookahead import scratch_copy, seconds_when_compiled
from hlotool.passes.overdecompose.flow import Flow
from hlotool.passes.overdecompose.regions import Region, find_regions
from hlotool.passes.overdecompose.rewrite import rewrite

LEAST_GAIN = 0.01
"""Of the computation's time. Less is within the model's error, and not worth a larger program."""

_MOST_CHUNKS = 16


@dataclass(frozen=True)
class Choice:
    chunks: int
    found: Sequence[Region]
    regions: Sequence[Region]
    """Those of the regions found that are to be split."""
    gain_seconds: float | None = None
    pays: bool = True


class Chooser:
    """Tries chunk counts on scratch copies of one computation, each fused and scheduled."""

    def __init__(self, flow: Flow, context: PassContext) -> None:
        self._flow, self._context = flow, context
        self._whole_seconds: float | None = None

    def best(self) -> Choice:
        """Doubles the count while that gains more: too many chunks lose to latency and re-read weights."""
        best = self.attempt(2)
        while best.pays and best.regions and best.chunks < _MOST_CHUNKS:
            finer = self.attempt(best.chunks * 2)
            if not self._beats(finer, best):
                if best.chunks == 2 and self._beats(finer := self.attempt(3), best):
                    return finer
                break
            best = finer
        return best

    def attempt(self, chunks: int) -> Choice:
        found = find_regions(self._flow, chunks)
        regions = [region for region in found if region.collectives or self._context.force]
        if not any(region.collectives for region in regions):
            return Choice(chunks, found, regions, pays=False)
        if not self._context.force and not self._has_enough_to_hide(regions):
            return Choice(chunks, found, regions, pays=False)
        if self._whole_seconds is None:
            self._whole_seconds = seconds_when_compiled(self._flow.computation, self._context)
        gain = self._whole_seconds - self._seconds_when_split(regions, chunks)
        return Choice(chunks, found, regions, gain, pays=gain > LEAST_GAIN * self._whole_seconds)

    def _beats(self, finer: Choice, best: Choice) -> bool:
        extra = (finer.gain_seconds or 0.0) - (best.gain_seconds or 0.0)
        return extra > LEAST_GAIN * (self._whole_seconds or 0.0)

    def _has_enough_to_hide(self, regions: Sequence[Region]) -> bool:
        """A bound that saves most trials: the gain is at most the time of the collectives that are split."""
        cost = self._context.cost
        transfers = sum(cost.op(op).seconds for region in regions for op in region.collectives)
        return transfers > LEAST_GAIN * sum(cost.op(op).seconds for op in self._flow.flops)

    def _seconds_when_split(self, regions: Sequence[Region], chunks: int) -> float:
        original = self._flow.computation
        scratch = scratch_copy(original)
        twins = dict(zip(original.instructions, scratch.instructions, strict=True))
        plans = {twins[op]: plan for region in regions for op, plan in region.plans.items()}
        rewrite(Flow(scratch), plans, chunks)
        return seconds_when_compiled(scratch, self._context)
