"""`decompose-collectives`: a collective beside a matmul becomes a ring of permutes and partial matmuls.

    x = all-gather(shard)          next = collective-permute(shard)     travels meanwhile
    y = dot(x, w)           =>     y[own] = dot(shard, w)
                                   y[neighbour's] = dot(next, w) ...

`find` and `legality` say where, `options`, `alone` and `trials` whether and how, and `gather` and
`scatter` rewrite. docs/decompose-collectives.md lists the cases and the refusals.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, get_args

from hlotool.analysis.divergence import Divergence
from hlotool.analysis.replication import Replication
from hlotool.hlo import Computation, HloError, Module
from hlotool.passes.decompose.driver import COLLECTIVES, Driver, Label
from hlotool.passes.decompose.options import Choices, Direction, Form, Sums
from hlotool.passes.decompose.planner import Planner
from hlotool.passes.decompose.remarks import describe, subject
from hlotool.passes.decompose.trials import Trials
from hlotool.rewrite import scratch_copy
from hlotool.rewrite.base import Pass, PassContext

_NO_GAIN_IN_CONTEXT = (
    "once fused and scheduled, the program is no faster with a ring: other work hides as much"
)
_NOT_ALL_ARRIVE = (
    "devices may differ in the branch or the trips that lead to it, and a permute waits for every device"
)


@dataclass(frozen=True, kw_only=True)
class DecomposeCollectives(Pass):
    """Overlaps all-gathers and reductions with the matmuls beside them."""

    name: ClassVar[str] = "decompose-collectives"
    needs_dataflow: ClassVar[bool] = True

    direction: Direction = "auto"
    """Whether blocks go round the ring one way, or half of each goes each way."""
    form: Form = "auto"
    """Whether the ring's steps are written out, or are a loop."""
    sums: Sums = "auto"
    """Whether running sums travel in the collective's own type (narrow) or in f32 (wide)."""

    def __post_init__(self) -> None:
        for option, values in (("direction", Direction), ("form", Form), ("sums", Sums)):
            if getattr(self, option) not in get_args(values):
                raise HloError(
                    f"{self.name} has no {option} {getattr(self, option)!r}",
                    hint=f"Choose from {', '.join(get_args(values))}.",
                )

    def run(self, module: Module, context: PassContext) -> None:
        divergence, computations = Divergence(module), []
        for computation in module.control_computations():
            collectives = computation.find(*COLLECTIVES)
            if collectives and divergence.all_arrive(computation):
                computations.append(computation)
            else:
                for collective in collectives:
                    context.declined(collective, _NOT_ALL_ARRIVE)
        if computations:
            choices = Choices(self.direction, self.form, self.sums)
            planner = Planner(context, choices, Replication(module))
            trials = Trials(module, planner, context)
            for computation in reversed(computations):
                _decompose(computation, planner, trials, context)


def _decompose(computation: Computation, planner: Planner, trials: Trials, context: PassContext) -> None:
    # A survey on a copy, so that what is declined stays exactly as it was, combined collectives too.
    survey = Driver(scratch_copy(computation), planner, force=context.force).run()
    candidates = [label for rewrite in survey.rewrites for label in rewrite.labels]
    gains: dict[Label, float] = {}
    if candidates and not context.force:
        gains = trials.paying(computation, survey.rewrites)
    final = Driver(computation, planner, force=context.force).run(set(candidates) if context.force else gains)

    refusals = dict.fromkeys(candidates, _NO_GAIN_IN_CONTEXT) | survey.refusals | final.refusals
    for rewrite in final.rewrites:
        gain = None if context.force else sum(gains[label] for label in rewrite.labels)
        context.changed(rewrite.labels[0].name, describe(rewrite), gain)
        for label in rewrite.labels:
            refusals.pop(label, None)
    for label, reason in refusals.items():
        if not label.is_second_half:
            context.declined(label.name, subject(label) + reason)
