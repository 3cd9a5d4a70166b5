"""Keeps the rewrites that shorten the computation once it is fused and scheduled.

A ring that beats its collective side by side may still lose: the scheduler could have hidden the
collective behind other work, at no cost to the matmul. Only the whole computation shows that.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial
from itertools import chain, groupby

from hlotool.hlo import Computation, Module
from hlotool.passes.decompose.driver import Driver, Label, Rewrite
from hlotool.passes.decompose.planner import Planner
from hlotool.rewrite import opcodes
from hlotool.rewrite.base import PassContext

_INSTRUCTIONS_TO_TRY = 1200  # a trial takes time in proportion to the computation's length
_FEWEST_TRIALS = 2
# Of what a ring gains beside its matmul alone. Less only reflects how the smaller matmuls happen to tile.
_LEAST_SHARE_OF_GAIN = 0.05


class Trials:
    """Ask about the entry last, and apply each answer before asking again."""

    def __init__(self, module: Module, planner: Planner, context: PassContext) -> None:
        self._module, self._planner, self._context = module, planner, context
        computations = module.control_computations()
        self._caller = {
            c: each for each in computations for op in each.find(*opcodes.CONTROL_FLOW) for c in op.callees
        }
        self._known: dict[Computation, float] = {}  # the caller that was timed last, if it is still so

    def paying(self, computation: Computation, rewrites: Sequence[Rewrite]) -> dict[Label, float]:
        """The candidates to rewrite, each with its share of the seconds saved."""
        rehearsal = self._context.rehearsal(computation)
        best = self._known.get(computation) or rehearsal.seconds()
        kept: dict[Label, float] = {}
        most = max(
            _INSTRUCTIONS_TO_TRY // len((rehearsal.excerpt or computation).instructions), _FEWEST_TRIALS
        )
        for batch in _batches(rewrites, most, layers_repeat=rehearsal.excerpt is not None):
            labels = {label for rewrite in batch for label in rewrite.labels}
            seconds = rehearsal.seconds(partial(self._rewrite, computation.name, labels | kept.keys()))
            scale = (best - seconds) / sum(rewrite.choice.gain for rewrite in batch)
            if scale > _LEAST_SHARE_OF_GAIN:
                kept |= {label: r.choice.gain * scale / len(r.labels) for r in batch for label in r.labels}
                best = seconds
        is_entry = computation is self._module.entry
        return kept if not kept or is_entry or self._shortens_its_caller(computation, kept) else {}

    def _shortens_its_caller(self, callee: Computation, labels: Container[Label]) -> bool:
        """A loop's body, seen alone, lacks the neighbouring iterations that could hide its collectives."""
        caller = self._caller[callee]
        rehearsal = self._context.rehearsal(caller)
        before = self._known.get(caller) or rehearsal.seconds()
        after = rehearsal.seconds(partial(self._rewrite, callee.name, labels))
        self._known = {caller: min(before, after)}
        return after < before

    def _rewrite(self, name: str, labels: Container[Label], copy: Computation) -> None:
        for computation in copy.module.computations:
            if computation.name == name:
                Driver(computation, self._planner, force=False).run(labels)


def _batches(rewrites: Sequence[Rewrite], most: int, *, layers_repeat: bool) -> list[list[Rewrite]]:
    """At most `most` sets to try one after another. Those of one kind and a like gain tend to fare alike.

    Where layers repeat, equal gains mark the same site in each, and those are decided together.
    """
    ranked = sorted(rewrites, key=lambda rewrite: (rewrite.choice.plan.site.gathers, -rewrite.choice.gain))
    sites = [list(equal) for _, equal in groupby(ranked, lambda r: r.choice.gain if layers_repeat else id(r))]
    batches = []
    for _, alike in groupby(sites, lambda equal: equal[0].choice.plan.site.gathers):
        kind = list(alike)
        size = -(-len(kind) // max(most * len(kind) // len(sites), 1))
        batches += [list(chain(*kind[start : start + size])) for start in range(0, len(kind), size)]
    return batches
