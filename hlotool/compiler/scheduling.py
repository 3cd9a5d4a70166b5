"""Schedules as the TPU compiler does, which hides less than the `schedule` pass.

Evidence: the compiled dumps. Only the kinds that the chip's flags allow are asynchronous in them, and a
transfer is in flight across a loop only if that loop makes none itself.
"""

from __future__ import annotations

from hlotool.compiler import rematerialization
from hlotool.compiler.late_order import late_order
from hlotool.compiler.sparsecore import is_left_to_tensorcore
from hlotool.hlo import Computation, Instruction, Module, opcodes
from hlotool.machine.torus import DCN
from hlotool.passes.schedule import Schedule, choose_forms
from hlotool.passes.schedule.forms import kind_of
from hlotool.passes.schedule.graph import Graph, Order
from hlotool.passes.schedule.policy import Policy
from hlotool.passes.schedule.scheduler import Scheduler
from hlotool.passes.schedule.search import Allowance, Candidate
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import EXCERPT


def run(module: Module, context: PassContext) -> list[str]:
    if module.is_scheduled:  # only its collectives change: it has been rematerialized, or is timed as it is
        XlaSchedule().run(module, context)
        return []
    policy = _XlaPolicy(context)
    choose_forms(module, policy, context)
    scheduler = _RematerializingScheduler(module, context, policy, buffers_assigned=False)
    limit = scheduler.default_limit()
    # A loop's body by itself has its state twice, and in HBM even where the whole step keeps it on the host.
    state = sum(value.shape.size_bytes for value in (*module.entry.parameters, module.entry.root))
    scheduler.run(limit + state if EXCERPT in module.hints and state > limit else limit, pipeline=False)
    module.is_scheduled = True
    return scheduler.assumed


class _XlaPolicy(Policy):
    pipelines = False

    def separate(self, computation: Computation) -> None:
        """A collective of several arrays stays one."""

    def overlaps(self, collective: Instruction) -> bool:
        machine, kind = self.context.machine, kind_of(collective)
        overlaps = machine.overlaps(kind) and not is_left_to_tensorcore(collective, kind, machine)
        return overlaps or self._is_sent_by_hosts(collective)

    def _is_sent_by_hosts(self, collective: Instruction) -> bool:
        """One that is only between slices is a send and a receive, which need no flag."""
        machine = self.context.machine
        if machine.slices == 1 or machine.collectives == "blocking":
            return False
        transfer = self.context.cost.op(collective).transfer
        return transfer is not None and transfer.links == DCN

    def is_fence(self, instruction: Instruction) -> bool:
        return instruction.opcode == "while" and _transfers(instruction)


def _transfers(op: Instruction) -> bool:
    if op.opcode in opcodes.COLLECTIVE or opcodes.is_async_start(op.opcode):
        return True
    return any(_transfers(inner) for callee in op.callees for inner in callee)


class _XlaScheduler(Scheduler):
    def default_limit(self) -> int:
        """What a higher limit lets an order take, rematerialization takes back."""
        if self._was_scheduled:
            return super().default_limit()
        machine, switches = self._context.machine, self._context.machine.switches
        share = min(switches.scheduler_memory_share, switches.rematerialization_memory_share)
        return int(machine.usable_hbm_bytes * share)

    def choose(self, graph: Graph, bases: list[Order], allowance: Allowance) -> Candidate:
        """XLA reorders only a computation that has something asynchronous."""
        if graph.movable and not self._was_scheduled:
            bases = [late_order(graph, min(bases, key=graph.buffers.peak), allowance.budget)]
        return super().choose(graph, bases, allowance)


class _RematerializingScheduler(_XlaScheduler):
    """Ops are repeated in the leanest order, before anything overlaps, so a second gather is hidden too."""

    assumed: list[str]

    def make_room(self) -> int:
        least, self.assumed = super().make_room(), []
        if least > rematerialization.limit_of(self._context.machine):
            self.assumed = rematerialization.run(self._module, self._context)
        if self.assumed:
            self._queries.loops_changed()
            least = super().make_room()
        self._module.hints["least_hbm_bytes"] = str(least)
        return least


class XlaSchedule(Schedule):
    policy = _XlaPolicy
    scheduler = _XlaScheduler
