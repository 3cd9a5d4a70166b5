"""Keeps the rewrites that shorten the computation once it is fused and scheduled.

A ring that beats its collective side by side may still lose: the scheduler could have hidden the
collective behind other work, at no cost to the matmul. Only the whole computation shows that.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from hlotool.hlo import Computation, Module
from hlotool.passes.decompose.driver import Driver, Label, Rewrite
from hlotool.passes.decompose.planner import Planner
from hlotool.rewrite import scratch_copy
from hlotool.rewrite.base import PassContext

_INSTRUCTIONS_TO_TRY = 1200  # a trial takes time in proportion to the computation's length
_FEWEST_TRIALS = 2
# Of what a ring gains beside its matmul alone. Less only reflects how the smaller matmuls happen to tile.
_LEAST_SHARE_OF_GAIN = 0.05


class Trials:
    """Ask about the entry last, and apply each answer before asking again."""

    def __init__(self, module: Module, planner: Planner, context: PassContext) -> None:
        self._module, self._planner, self._context = module, planner, context
        self._step_seconds: float | None = None

    def paying(self, computation: Computation, rewrites: Sequence[Rewrite]) -> dict[Label, float]:
        """The candidates to rewrite, each with its share of the seconds saved."""
        is_entry = computation is self._module.entry
        best = self._whole_step() if is_entry else self._context.seconds_once_compiled(computation)
        kept: dict[Label, float] = {}
        most = max(_INSTRUCTIONS_TO_TRY // len(computation.instructions), _FEWEST_TRIALS)
        for batch in _batches(rewrites, most):
            labels = {label for rewrite in batch for label in rewrite.labels}
            done = self._rewrite(copy := scratch_copy(computation), labels | kept.keys())
            seconds = self._context.seconds_once_compiled(copy) if labels & done else best
            scale = (best - seconds) / sum(rewrite.choice.gain for rewrite in batch)
            if scale > _LEAST_SHARE_OF_GAIN:
                kept |= {label: r.choice.gain * scale / len(r.labels) for r in batch for label in r.labels}
                best = seconds
        return kept if not kept or is_entry or self._shortens_the_step(computation, kept) else {}

    def _shortens_the_step(self, callee: Computation, labels: Container[Label]) -> bool:
        """A loop's body, seen alone, lacks the neighbouring iterations that could hide its collectives."""
        copy = self._module.copy()
        self._rewrite(copy.computation(callee.name), labels)
        before, after = self._whole_step(), self._context.seconds_once_compiled(copy.entry)
        self._step_seconds = min(before, after)
        return after < before

    def _whole_step(self) -> float:
        if self._step_seconds is None:
            self._step_seconds = self._context.seconds_once_compiled(self._module.entry)
        return self._step_seconds

    def _rewrite(self, copy: Computation, labels: Container[Label]) -> set[Label]:
        rewrites = Driver(copy, self._planner, force=False).run(labels).rewrites
        return {label for rewrite in rewrites for label in rewrite.labels}


def _batches(rewrites: Sequence[Rewrite], most: int) -> list[list[Rewrite]]:
    """At most `most` sets to try one after another. Those of one kind and a like gain tend to fare alike."""
    kinds = [[r for r in rewrites if r.choice.plan.site.gathers == gathers] for gathers in (False, True)]
    batches = []
    for kind in filter(None, kinds):
        kind.sort(key=lambda rewrite: -rewrite.choice.gain)
        size = -(-len(kind) // max(most * len(kind) // len(rewrites), 1))
        batches += [kind[start : start + size] for start in range(0, len(kind), size)]
    return batches
