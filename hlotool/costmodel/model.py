"""The cost model's face: what passes ask while they rewrite, and the estimate of a whole module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from hlotool.analysis.loops import TripCounts
from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.custom_calls import CustomCallCost
from hlotool.costmodel.estimate import Estimate
from hlotool.costmodel.op_costs import KernelReader, OpCosts
from hlotool.costmodel.summary import summarise
from hlotool.costmodel.timeline import Timeline, play
from hlotool.hlo import Computation, Instruction, Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.groups import Groups
from hlotool.machine.machine import Machine


class CostModel:
    """Nothing is remembered about an instruction, so it is safe to ask again after an edit."""

    def __init__(
        self,
        machine: Machine,
        *,
        kernels: KernelReader | None = None,
        trip_counts: Mapping[str, int] | None = None,
        custom_calls: Mapping[str, CustomCallCost] | None = None,
        compiled_vmem_limit: int | None = None,
        name_of: Callable[[Instruction], str] = lambda instruction: instruction.name,
    ) -> None:
        """`compiled_vmem_limit` is the limit under which the dump's tiles and prefetches were chosen.

        `name_of` gives the name by which the user knows a loop or a custom call, whatever passes call it.
        """
        self._name_of = name_of
        self.machine = machine
        self._trip_counts = dict(trip_counts or {})
        self._ops = OpCosts(
            machine, kernels, custom_calls or {}, compiled_vmem_limit or machine.vmem_limit, name_of
        )

    def op(self, instruction: Instruction) -> OpCost:
        """One run of an instruction that isn't control flow, with nothing else going on."""
        return self._ops.of(instruction)

    def fused(
        self, instructions: Sequence[Instruction], *, outputs: Iterable[Instruction] | None = None
    ) -> OpCost:
        """What these instructions, operands first, would cost as one fusion."""
        return self._ops.fused(instructions, outputs)

    def collective(self, kind: str, operand_bytes: float, groups: Groups) -> float:
        """The seconds of a collective that doesn't exist yet. For a permute, `groups` are its pairs."""
        driver = self.machine.driver if self.machine.overlaps(kind) else "blocking"
        return self._ops.network.transfer(kind, operand_bytes, groups, driver).seconds

    def trip_counts(self, module: Module) -> Callable[[Instruction], int | None]:
        """For each loop, the user's count, or else the one that the module shows."""
        derived = TripCounts(module)

        def trips(loop: Instruction) -> int | None:
            given = self._trip_counts.get(self._name_of(loop))
            return derived.of(loop) if given is None else given

        return trips

    def timeline(self, computation: Computation) -> Timeline:
        with gc_paused():
            return play(computation, self.machine, self._ops.of, self.trip_counts(computation.module))

    def seconds(self, computation: Computation) -> float:
        """One run of a computation in its present order, with overlap, and loops multiplied out."""
        return self.timeline(computation).seconds

    def estimate(self, module: Module) -> Estimate:
        """The module as it stands: this neither fuses nor schedules it."""
        return summarise(module, self.machine, self.timeline(module.entry), self._name_of)
