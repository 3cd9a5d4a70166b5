"""What a computation will cost once it is fused and scheduled: how a pass tells whether a rewrite pays."""

from __future__ import annotations

from hlotool.hlo import Computation
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.fusion import Fusion
from hlotool.passes.schedule import Schedule
from hlotool.rewrite.base import PassContext


def scratch_copy(computation: Computation) -> Computation:
    """The entry of a new module that holds only this and its callees, under the same names."""
    return computation.module.copy(entry=computation).entry


def seconds_when_compiled(computation: Computation, context: PassContext) -> float:
    """One run of it after `fusion` and `schedule`. The computation itself is left as it is."""
    with gc_paused():
        scratch, quiet = scratch_copy(computation), context.quiet()
        Fusion().run(scratch.module, quiet)
        Schedule().run(scratch.module, quiet)
        return context.cost.seconds(scratch)
