"""Hands the predicted compiler to passes, which can't import it: it is built of them."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from hlotool.compiler import estimate_once_compiled
from hlotool.compiler.fusion import XlaFusion
from hlotool.compiler.scheduling import XlaSchedule
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Computation
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.fusion import Fusion
from hlotool.rewrite import base
from hlotool.rewrite.copies import scratch_copy

# One pass often asks for what the pass before it has timed.
_TIMED: WeakKeyDictionary[CostModel, dict[int, float]] = WeakKeyDictionary()


class PassContext(base.PassContext):
    """The context that every pass is run with. It is `hlotool.PassContext`."""

    def seconds_once_compiled(self, computation: Computation) -> float:
        with gc_paused():
            module = scratch_copy(computation).module
            known, key = _TIMED.setdefault(self.cost, {}), hash(str(module))
            if key not in known:
                known[key] = estimate_once_compiled(module, self.cost).step_seconds
            return known[key]

    def as_the_compiler_does(self, chosen: base.Pass) -> base.Pass:
        imitation = XlaFusion if isinstance(chosen, Fusion) else XlaSchedule
        return imitation(**(vars(chosen) | {"like_xla": False}))
