"""The `schedule` pass: makes collectives asynchronous, and orders the program to hide them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hlotool.analysis.effects import main_computations
from hlotool.hlo import HloError, Instruction, Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.schedule.arrays import separate_arrays
from hlotool.passes.schedule.forms import kind_of, set_forms
from hlotool.passes.schedule.scheduler import Scheduler
from hlotool.rewrite.base import Pass, PassContext

__all__ = ["Schedule"]


@dataclass(frozen=True, kw_only=True)
class Schedule(Pass):
    """Makes collectives asynchronous and orders the program to hide them, under a cap on memory."""

    name: ClassVar[str] = "schedule"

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
        with gc_paused():
            if not self.reorder_only:
                self._set_forms(module, context)
            scheduler = Scheduler(module, context, like_xla=self.like_xla, buffers_assigned=self.reorder_only)
            pipeline = (
                self.pipeline_loops and not self.reorder_only and not (self.like_xla and module.is_scheduled)
            )
            scheduler.run(self.memory_limit, pipeline=pipeline)
            module.is_scheduled = True

    def _set_forms(self, module: Module, context: PassContext) -> None:
        machine = context.machine
        whole: set[Instruction] = set()

        def overlaps(collective: Instruction) -> bool:
            if not collective.shape.size_bytes:
                return False  # XLA folds it to a constant, which it then refuses to start
            if self.like_xla:
                return machine.overlaps(kind_of(collective))
            return machine.collectives != "blocking" and collective not in whole

        keep_offloads = machine.collectives in ("as-compiled", "sparsecore")
        for computation in main_computations(module):
            if not self.like_xla and machine.collectives != "blocking":
                whole |= separate_arrays(computation, context)
            for start in set_forms(computation, overlaps, keep_offloads=keep_offloads):
                context.changed(start, f"made the {kind_of(start)} asynchronous")
        module.remove_unused_computations()
