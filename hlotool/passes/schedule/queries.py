"""What the scheduler asks about instructions, each question answered once."""

from __future__ import annotations

from collections.abc import Hashable

from hlotool.analysis.collectives import collectives_in
from hlotool.analysis.divergence import Divergence
from hlotool.analysis.effects import Effects
from hlotool.costmodel.cost import FREE as NO_COST
from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.memory.liveness import Liveness
from hlotool.costmodel.timeline import play
from hlotool.hlo import Computation, Instruction, Module, opcodes
from hlotool.passes.schedule.policy import Policy
from hlotool.rewrite import Loop
from hlotool.rewrite.base import PassContext

#: These take no time and no memory of their own, and read nothing.
FREE = frozenset({"parameter", "constant", "get-tuple-element", "tuple", "bitcast"})

_HEAVY = opcodes.MATMUL | opcodes.CONTROL_FLOW | {"custom-call", "sort"}


def is_heavy(instruction: Instruction) -> bool:
    """Whether it is, or holds, a matmul, a kernel or control flow."""
    if instruction.opcode == "fusion":
        return any(is_heavy(inner) for inner in instruction.callees[0].instructions)
    if instruction.opcode == "custom-call":
        return instruction.string("custom_call_target") == "tpu_custom_call"
    return instruction.opcode in _HEAVY


class ModuleQueries:
    def __init__(
        self, module: Module, context: PassContext, policy: Policy, *, buffers_assigned: bool
    ) -> None:
        self.module = module
        self.buffers_assigned = buffers_assigned
        """Whether XLA has already decided, from the present order, which values share a buffer."""
        self._moves_copies = not module.is_scheduled
        self.timed = any(
            self._is_ours(instruction)
            for computation in module.control_computations()
            for instruction in computation.instructions
        )
        """With nothing to hide every order takes as long, and the cost model is left alone."""
        self.loop_bodies = {
            loop.callee("body") for c in module.control_computations() for loop in c.find("while")
        }
        self.run_seconds: dict[Computation, float] = {}
        self.peak_bytes: dict[Computation, int] = {}
        self.policy = policy
        self._context = context
        self._costs: dict[Instruction, OpCost] = {}
        self._first_cores: dict[int, int] = {}  # by a transfer's links
        self._effects = Effects()
        self.divergence = Divergence(module)
        self._fixed = self.divergence.answered_elsewhere
        self._liveness: dict[Computation, Liveness] = {}
        self.loops_changed()

    def liveness(self, computation: Computation) -> Liveness:
        """For which arrays each result is made of. Its times are those of an earlier order."""
        known = self._liveness.get(computation)
        if known is None or known.trees.keys() != set(computation.instructions):
            known = self._liveness[computation] = Liveness(computation, self.liveness)
        return known

    def loops_changed(self) -> None:
        self.expected_trips = self._context.cost.trip_counts(self.module)
        """With the user's counts: for judging what pays."""
        self.proven_trips = Loop.trip_counts(self.module)
        """For what is legal, and for what is written into the module."""
        self._liveness.clear()

    def cost(self, instruction: Instruction) -> OpCost:
        if not self.timed or instruction.opcode in FREE or instruction.opcode in opcodes.CONTROL_FLOW:
            return NO_COST
        if instruction not in self._costs:
            self._costs[instruction] = self._context.cost.op(instruction)
        return self._costs[instruction]

    def modelled_seconds(self, computation: Computation) -> float:
        """In its present order, on the cost model's own timeline: slower than ours, and finer."""
        return play(computation, self._context.machine, self.cost, self.expected_trips).seconds

    def busy_seconds(self, instruction: Instruction) -> float:
        """For how long nothing else can be issued. Callees must have been scheduled."""
        if instruction.opcode not in opcodes.CONTROL_FLOW:
            cost = self.cost(instruction)
            lead = cost.transfer.lead_seconds if cost.transfer else 0.0
            return cost.core_seconds + lead if cost.phase else cost.seconds
        once = max((self.run_seconds.get(callee, 0.0) for callee in instruction.callees), default=0.0)
        trips = self.expected_trips(instruction) if instruction.opcode == "while" else None
        return once if trips is None else once * trips

    def inner_bytes(self, instruction: Instruction) -> int:
        """The memory that a loop, call or conditional needs while it runs."""
        return max((self.peak_bytes.get(callee, 0) for callee in instruction.callees), default=0)

    def _is_ours(self, instruction: Instruction) -> bool:
        """Collectives, and the other asynchronous transfers unless a compiler has already placed them."""
        is_unplaced = self._moves_copies and instruction.opcode.endswith("-start")
        return is_unplaced or bool(collectives_in(instruction))

    def links(self, instruction: Instruction) -> tuple[Hashable, ...]:
        """What a transfer that is ours to move queues for. Empty for anything else."""
        transfer = self.cost(instruction).transfer
        if transfer is None or not self._is_ours(instruction):
            return ()
        bits = range(transfer.links.bit_length())
        links: list[Hashable] = [bit for bit in bits if transfer.links >> bit & 1]
        if transfer.sparsecores:  # transfers on other links take other cores, while there are any
            first = self._first_cores.setdefault(transfer.links, len(self._first_cores))
            cores = max(self._context.machine.sparsecores, 1)
            links += sorted({("sparsecore", (first + n) % cores) for n in range(transfer.sparsecores)})
        return tuple(links) or (transfer.resource,)

    def has_effect(self, instruction: Instruction) -> bool:
        if instruction.computation in self._fixed:
            return True  # its order must go on matching that of the place that answers it
        if not self._effects.of(instruction):
            return False
        # An offloaded collective holds a no-op that is marked as an effect, only to keep it from removal.
        return instruction.attr("async_execution_thread") is None or not collectives_in(instruction)
