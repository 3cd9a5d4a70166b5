"""The `schedule` pass: makes collectives asynchronous, and orders the program to hide them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hlotool.analysis.divergence import computations_free_to_change
from hlotool.hlo import HloError, Instruction, Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.schedule.forms import kind_of, set_forms
from hlotool.passes.schedule.policy import Policy
from hlotool.passes.schedule.scheduler import Scheduler
from hlotool.rewrite.base import Pass, PassContext

__all__ = ["Schedule"]


@dataclass(frozen=True, kw_only=True)
class Schedule(Pass):
    """Makes collectives asynchronous and orders the program to hide them, under a cap on memory."""

    name: ClassVar[str] = "schedule"
    redone_by_xla: ClassVar[bool] = True
    policy: ClassVar[type[Policy]] = Policy
    scheduler: ClassVar[type[Scheduler]] = Scheduler

    memory_limit: int | None = None
    """The most bytes of HBM in use at once. By default the device's HBM."""

    pipeline_loops: bool = True
    """Whether a loop's gathers may move to the iteration before, and its reductions to the one after."""

    like_xla: bool = False
    """Do only what the TPU compiler would, to predict its schedule."""

    reorder_only: bool = False
    """Add and remove no instruction, and keep the order of values that may share a buffer."""

    def __post_init__(self) -> None:
        if self.memory_limit is not None and self.memory_limit <= 0:
            raise HloError(
                f"the schedule's memory_limit is {self.memory_limit}", hint="Give a positive number of bytes."
            )

    def run(self, module: Module, context: PassContext) -> None:
        if self.like_xla:
            context.as_the_compiler_does(self).run(module, context)
            return
        with gc_paused():
            policy = self.policy(context)
            if not self.reorder_only:
                choose_forms(module, policy, context)
            scheduler = self.scheduler(module, context, policy, buffers_assigned=self.reorder_only)
            scheduler.run(self.memory_limit, pipeline=self.pipeline_loops and not self.reorder_only)
            module.is_scheduled = True


def choose_forms(module: Module, policy: Policy, context: PassContext) -> None:
    def overlaps(collective: Instruction) -> bool:
        # XLA folds an empty one to a constant, which it then refuses to start.
        return collective.shape.size_bytes > 0 and policy.overlaps(collective)

    keep_offloads = context.machine.collectives in ("as-compiled", "sparsecore")
    for computation in computations_free_to_change(module):
        policy.separate(computation)
        for start in set_forms(computation, overlaps, keep_offloads=keep_offloads):
            context.changed(start, f"made the {kind_of(start)} asynchronous")
    module.remove_unused_computations()
