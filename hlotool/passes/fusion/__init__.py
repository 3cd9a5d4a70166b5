"""The `fusion` pass: instructions that can share a loop keep their intermediate values out of HBM.

    h = dot(x, w)                       y, s = fusion(x, w, b), kind=kOutput
    y = tanh(add(h, broadcast(b)))
    s = reduce(y)

Never fused: parameters, collectives, control flow, custom calls, gathers, scatters, sorts, random numbers,
barriers, scalar arithmetic, fusions that are already there, and either end of a control edge.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from hlotool.analysis.effects import main_computations
from hlotool.hlo import Computation, HloError, Instruction, Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.cleanup import clean_up
from hlotool.passes.fusion.emit import emit
from hlotool.passes.fusion.groups import FusionPlan, Group
from hlotool.passes.fusion.loops import plan_loops
from hlotool.passes.fusion.merging import Limits, Merger
from hlotool.passes.fusion.prices import Prices
from hlotool.passes.fusion.rules import Weight
from hlotool.rewrite.base import Pass, PassContext

__all__ = ["Fusion"]


@dataclass(frozen=True, kw_only=True)
class Fusion(Pass):
    """Fuse loops, reductions and the work around matmuls, in order of time saved."""

    name: ClassVar[str] = "fusion"
    redone_by_xla: ClassVar[bool] = True

    multi_output: bool = True
    """Whether a fusion may have several results."""

    recompute: bool = True
    """Whether `exp`, `divide` and the like may be computed once for each user, where that is faster."""

    cleanup: bool = True
    """Whether to run the clean-ups first, as XLA does: calls and repeats get in the way of fusion."""

    max_instructions: int = 256
    """The most instructions in one fusion."""

    like_xla: bool = False
    """Whether to favour matmuls' prologues as the TPU compiler does, even where the model says not to."""

    def __post_init__(self) -> None:
        if self.max_instructions < 2:
            raise HloError(f"fusion's max_instructions is {self.max_instructions}", hint="Give at least 2.")

    def run(self, module: Module, context: PassContext) -> None:
        if self.like_xla:
            context.as_the_compiler_does(self).run(module, context)
            return
        heaviest_copy = Weight.COSTLY if self.recompute else Weight.CHEAP
        limits = Limits(self.max_instructions, self.multi_output, heaviest_copy, context.force)
        with gc_paused():
            if self.cleanup and not module.is_scheduled:
                clean_up(module, context)
            prices = Prices(context.cost)
            rounds = self.rounds(prices, limits)
            for computation in main_computations(module):
                plan, merger = _planned(computation, rounds)
                gains = _gains(plan, merger, prices) if context.wants_remarks else {}
                for group, reason in merger.refusals.items():
                    if group in plan.groups and context.wants_remarks:
                        context.declined(group.owned[-1], reason)
                for group, fusion in emit(plan).items():
                    what = f"fused {len(group.members)} instructions as {fusion.attr('kind')}"
                    context.changed(fusion, what, gains.get(group))

    def rounds(self, prices: Prices, limits: Limits) -> list[tuple[Prices, Limits]]:
        """Of merging. A subclass may go by another measure before it goes by time."""
        return [(prices, limits)]


def _planned(computation: Computation, rounds: list[tuple[Prices, Limits]]) -> tuple[FusionPlan, Merger]:
    prices, limits = rounds[-1]
    vmem_limit = prices.model.machine.vmem_limit

    def fits(members: list[Instruction]) -> bool:
        return prices.fused(members, members[-1:]).vmem_bytes <= vmem_limit

    plan = plan_loops(computation, limits.most_members, fits if limits.is_short_of_vmem else None)
    for each in rounds:
        merger = Merger(plan, *each)
        merger.run()
    needs = (merger.cost_of(group).vmem_bytes for group in plan.groups if group.is_fusion)
    if not limits.is_short_of_vmem and max(needs, default=0) > vmem_limit:
        return _planned(computation, [(prices, replace(limits, is_short_of_vmem=True))])
    return plan, merger


def _gains(plan: FusionPlan, merger: Merger, prices: Prices) -> dict[Group, float]:
    """An instruction that several fusions compute counts as saved once."""
    counted = {member for group in plan.groups if not group.is_fusion for member in group.members}
    gains = {}
    for group in plan.groups:
        if group.is_fusion:
            alone = sum(prices.alone(member).seconds for member in group.members if member not in counted)
            counted.update(group.members)
            gains[group] = alone - merger.cost_of(group).seconds
    return gains
