"""Hands the predicted compiler to passes, which can't import it: it is built of them."""

from __future__ import annotations

from hlotool.compiler import estimate_once_compiled
from hlotool.compiler.fusion import XlaFusion
from hlotool.compiler.scheduling import XlaSchedule
from hlotool.hlo import Computation
from hlotool.passes.fusion import Fusion
from hlotool.rewrite import base
from hlotool.rewrite.copies import scratch_copy


class PassContext(base.PassContext):
    """The context that every pass is run with. It is `hlotool.PassContext`."""

    def seconds_once_compiled(self, computation: Computation) -> float:
        if computation is not computation.module.entry:
            computation = scratch_copy(computation)
        return estimate_once_compiled(computation.module, self.cost).step_seconds

    def as_the_compiler_does(self, chosen: base.Pass) -> base.Pass:
        imitation = XlaFusion if isinstance(chosen, Fusion) else XlaSchedule
        return imitation(**(vars(chosen) | {"like_xla": False}))
