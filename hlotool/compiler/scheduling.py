"""Schedules as the TPU compiler does, which hides less than the `schedule` pass.

Evidence: the compiled dumps. Only the kinds that the chip's flags allow are asynchronous in them, and no
collective is in flight across a loop.
"""

from __future__ import annotations

from hlotool.hlo import Computation, Instruction, Module
from hlotool.machine.torus import DCN
from hlotool.passes.schedule import Schedule
from hlotool.passes.schedule.forms import kind_of
from hlotool.passes.schedule.policy import Policy
from hlotool.rewrite.base import PassContext


def run(module: Module, context: PassContext) -> list[str]:
    XlaSchedule().run(module, context)
    return []


class _XlaPolicy(Policy):
    pipelines = False

    def separate(self, computation: Computation) -> None:
        """A collective of several arrays stays one."""

    def overlaps(self, collective: Instruction) -> bool:
        machine = self.context.machine
        return machine.overlaps(kind_of(collective)) or self._is_sent_by_hosts(collective)

    def _is_sent_by_hosts(self, collective: Instruction) -> bool:
        """One that is only between slices is a send and a receive, which need no flag."""
        machine = self.context.machine
        if machine.slices == 1 or machine.collectives == "blocking":
            return False
        transfer = self.context.cost.op(collective).transfer
        return transfer is not None and transfer.links == DCN

    def is_fence(self, instruction: Instruction) -> bool:
        return instruction.opcode == "while"


class XlaSchedule(Schedule):
    policy = _XlaPolicy
