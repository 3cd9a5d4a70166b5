"""Schedules as the TPU compiler does, which hides less than the `schedule` pass.

Evidence: the compiled dumps. Only the kinds that the chip's flags allow are asynchronous in them, no
collective is in flight across a loop, and only the copies of offloaded activations cross iterations.
"""

from __future__ import annotations

from hlotool.hlo import Computation, Instruction, Module
from hlotool.passes.schedule import Schedule
from hlotool.passes.schedule.forms import kind_of
from hlotool.passes.schedule.policy import Policy
from hlotool.rewrite.base import PassContext


def run(module: Module, context: PassContext) -> list[str]:
    XlaSchedule().run(module, context)
    return []


class _XlaPolicy(Policy):
    def separate(self, computation: Computation) -> None:
        """A collective of several arrays stays one."""

    def overlaps(self, collective: Instruction) -> bool:
        return self.context.machine.overlaps(kind_of(collective))

    def is_fence(self, instruction: Instruction) -> bool:
        return instruction.opcode == "while"

    def may_pipeline(self, start: Instruction) -> bool:
        is_placed = start.computation.module.is_scheduled
        return not is_placed and start.opcode in ("dynamic-slice-start", "dynamic-update-slice-start")


class XlaSchedule(Schedule):
    policy = _XlaPolicy
