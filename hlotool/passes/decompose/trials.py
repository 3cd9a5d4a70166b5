"""Keeps the rewrites that shorten the computation once it is fused and scheduled.

A ring that beats its collective side by side may still lose: the scheduler could have hidden the
collective behind other work, at no cost to the matmul. Only the whole computation shows that.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.hlo import Computation
from hlotool.passes.base import PassContext
from hlotool.passes.decompose.driver import Driver, Label, Rewrite
from hlotool.passes.decompose.planner import Planner
from hlotool.passes.lookahead import scratch_copy, seconds_when_compiled

_INSTRUCTIONS_TO_TRY = 2000  # a trial takes time in proportion to the computation's length
_FEWEST_TRIALS = 2


def paying(
    computation: Computation, rewrites: Sequence[Rewrite], planner: Planner, context: PassContext
) -> dict[Label, float]:
    """The candidates to rewrite, each with its share of the seconds saved."""
    kept: dict[Label, float] = {}
    best = seconds_when_compiled(computation, context)
    trials = max(_INSTRUCTIONS_TO_TRY // len(computation.instructions), _FEWEST_TRIALS)
    for batch in _batches(rewrites, trials):
        labels = {label for rewrite in batch for label in rewrite.labels}
        trial = Driver(copy := scratch_copy(computation), planner, force=False).run(labels | kept.keys())
        if not any(labels.intersection(rewrite.labels) for rewrite in trial.rewrites):
            continue
        seconds = seconds_when_compiled(copy, context)
        if seconds < best:
            scale = (best - seconds) / sum(rewrite.choice.gain for rewrite in batch)
            kept |= {label: r.choice.gain * scale / len(r.labels) for r in batch for label in r.labels}
            best = seconds
    return kept


def _batches(rewrites: Sequence[Rewrite], most: int) -> list[list[Rewrite]]:
    """At most `most` sets to try one after another. Those of one kind and a like gain tend to fare alike."""
    kinds = [[r for r in rewrites if r.choice.plan.site.gathers == gathers] for gathers in (False, True)]
    batches = []
    for kind in filter(None, kinds):
        kind.sort(key=lambda rewrite: -rewrite.choice.gain)
        size = -(-len(kind) // max(most * len(kind) // len(rewrites), 1))
        batches += [kind[start : start + size] for start in range(0, len(kind), size)]
    return batches
