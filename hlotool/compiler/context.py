"""Hands the predicted compiler to passes, which can't import it: it is built of them."""

from __future__ import annotations

from hlotool.compiler import estimate_once_compiled
from hlotool.compiler.fusion import XlaFusion
from hlotool.compiler.scheduling import XlaSchedule
from hlotool.hlo import Computation
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.fusion import Fusion
from hlotool.passes.schedule import Schedule
from hlotool.rewrite import base
from hlotool.rewrite.copies import scratch_copy


class PassContext(base.PassContext):
    """The context that every pass is run with. It is `hlotool.PassContext`."""

    def seconds_once_compiled(self, computation: Computation) -> float:
        with gc_paused():
            module = scratch_copy(computation).module
            for chosen in self.later_passes:
                if isinstance(chosen, Fusion | Schedule):  # they do the compiler's work in its place
                    chosen.run(module, self.quiet())
            if module.is_scheduled and not computation.module.is_scheduled:
                module.hints["scheduler"] = "hlotool"
            return estimate_once_compiled(module, self.cost).step_seconds

    def as_the_compiler_does(self, chosen: base.Pass) -> base.Pass:
        imitation = XlaFusion if isinstance(chosen, Fusion) else XlaSchedule
        return imitation(**(vars(chosen) | {"like_xla": False}))
