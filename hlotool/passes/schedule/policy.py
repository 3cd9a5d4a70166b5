"""How far the scheduler goes to hide transfers."""

from __future__ import annotations

from hlotool.hlo import Computation, Instruction
from hlotool.passes.schedule.arrays import separate_arrays
from hlotool.rewrite.base import PassContext


class Policy:
    """As far as is legal. The predicted compiler has a subclass that does less."""

    pipelines = True
    """Whether transfers may move into a neighbouring iteration of their loop."""

    def __init__(self, context: PassContext) -> None:
        self.context = context
        self._is_blocking = context.machine.collectives == "blocking"
        self._kept_whole: set[Instruction] = set()

    def separate(self, computation: Computation) -> None:
        """Takes apart the collectives of several arrays, so that each can be asynchronous."""
        if not self._is_blocking:
            self._kept_whole |= separate_arrays(computation, self.context)

    def overlaps(self, collective: Instruction) -> bool:
        return not self._is_blocking and collective not in self._kept_whole

    def is_fence(self, instruction: Instruction) -> bool:
        """Whether no collective may be in flight while it runs."""
        return False
