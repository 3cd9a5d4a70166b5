"""The cost model's face: what passes ask while they rewrite, and the estimate of a whole module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from hlotool.analysis.arguments import Contents
from hlotool.analysis.loops import peeled_trips
from hlotool.costmodel import collectives, layouts, offload, ragged
from hlotool.costmodel.control import Control
from hlotool.costmodel.cost import FREE, OpCost
from hlotool.costmodel.custom_calls import BOOKKEEPING, CustomCallCost
from hlotool.costmodel.estimate import Estimate
from hlotool.costmodel.kernels import KernelOptions
from hlotool.costmodel.kernels.timing import KernelTiming
from hlotool.costmodel.kernels.work import KERNEL_TARGET, KernelWork
from hlotool.costmodel.network import Network
from hlotool.costmodel.recorded import used_vmem_bytes
from hlotool.costmodel.region import Node, Region, region_of
from hlotool.costmodel.summary import summarise
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.costmodel.timeline import Timeline, play
from hlotool.costmodel.work import count_work
from hlotool.hlo import Computation, HloError, Instruction, Module, opcodes
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.groups import Groups
from hlotool.machine.chip import Chip
from hlotool.machine.machine import Machine

_DYNAMIC_SIZES = {
    "<=": "A dimension of dynamic size is taken to be at its bound.",
    "?": "A dimension of unknown size (?) is taken to be 1, so the real step may be far longer.",
}
_ONE_GROUP = (
    "A ragged_dot is taken to multiply each row with one group. The compiler often multiplies it with all of "
    "them: analyze a compiled dump."
)
_BESIDE_KERNEL = "it holds a custom call beside other matmuls or calls, and only that one call counts"
# The verifier has no shape rule for some rare opcodes, so their operands can be anything.
_MISFITS = (ArithmeticError, LookupError, StopIteration)

KernelReader = Callable[[Instruction], KernelWork]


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
        contents: Contents | None = None,
        known: KernelOptions | None = None,
    ) -> None:
        """`compiled_vmem_limit` is the limit under which the dump's tiles and prefetches were chosen.

        `name_of` gives the name by which the user knows a loop or a custom call, whatever passes call it.
        """
        self._name_of = name_of
        self.machine = machine
        self._trip_counts = dict(trip_counts or {})
        self._kernels = kernels
        self._contents, self._routing = contents or Contents(), known or KernelOptions()
        self._custom_calls = custom_calls or {}
        self._network = Network(machine)
        compiled_limit = compiled_vmem_limit or machine.vmem_limit
        # With more scoped VMEM than it was compiled for, the compiler would choose and place anew.
        self._as_compiled = compiled_limit >= machine.vmem_limit
        self._keeps_placement = compiled_limit == machine.vmem_limit
        self._core = TensorCore(machine, keeps_placement=self._keeps_placement)

    def on(self, chip: Chip) -> CostModel:
        """The same model with other constants, which reads no kernel again."""
        other = copy(self)
        other.machine = replace(self.machine, chip=chip)
        other._network = Network(other.machine)
        other._core = TensorCore(other.machine, keeps_placement=self._keeps_placement)
        return other

    def op(self, instruction: Instruction) -> OpCost:
        """One run of an instruction that isn't control flow, with nothing else going on."""
        opcode = instruction.opcode
        if opcode in opcodes.FREE or opcodes.is_async_update(opcode):
            return FREE
        if opcodes.is_async_done(opcode):
            return OpCost(phase="done")
        if opcode in ("reshape", "bitcast-convert") and not layouts.has_tiles(instruction.shape):
            return FREE
        target = instruction.string("custom_call_target") if opcode == "custom-call" else ""
        if target in BOOKKEEPING and not self._given(instruction):
            return FREE
        try:
            if opcode in ("send", "recv", "infeed", "outfeed"):
                return collectives.message_cost(instruction, self._network)
            region = region_of([instruction], [instruction])
            routing: tuple[str, ...] = ()
            for node in region.nodes:
                if node.opcode == "ragged-dot":
                    node.group_ends, routing = ragged.group_ends(node, self._contents, self._routing)
            return _with_assumptions(self._region(region, instruction), region, routing)
        except _MISFITS as error:
            raise _misfit(instruction, error) from error

    def fused(
        self, instructions: Sequence[Instruction], *, outputs: Iterable[Instruction] | None = None
    ) -> OpCost:
        """What these instructions, operands first, would cost as one fusion."""
        try:
            return self._core.cost(count_work(region_of(instructions, outputs)))
        except _MISFITS as error:
            raise _misfit(instructions[-1], error) from error

    def collective(self, kind: str, operand_bytes: float, groups: Groups) -> float:
        """The seconds of a collective that doesn't exist yet. For a permute, `groups` are its pairs."""
        driver = self.machine.driver_of(kind) if self.machine.overlaps(kind) else "blocking"
        return self._network.transfer(kind, operand_bytes, groups, driver).seconds

    def trip_counts(self, module: Module) -> Control:
        """For each loop, the user's count, or else the one that the module shows."""

        def given(loop: Instruction) -> int | None:
            count = self._trip_counts.get(self._name_of(loop))
            return count and max(count - peeled_trips(loop), 0)

        return Control(module, given, self._contents)

    def timeline(self, computation: Computation) -> Timeline:
        with gc_paused():
            return play(computation, self.machine, self.op, self.trip_counts(computation.module))

    def seconds(self, computation: Computation) -> float:
        """One run of a computation in its present order, with overlap, and loops multiplied out."""
        return self.timeline(computation).seconds

    def estimate(self, module: Module) -> Estimate:
        """The module as it stands: this neither fuses nor schedules it."""
        return summarise(module, self.machine, self.timeline(module.entry), self._name_of)

    def _given(self, call: Instruction) -> CustomCallCost | None:
        given = self._custom_calls
        if not given:
            return None
        name = self._name_of(call)
        stem = name.rstrip("0123456789").rstrip(".")
        return given.get(name) or given.get(stem) or given.get(call.string("custom_call_target"))

    def _region(self, region: Region, instruction: Instruction) -> OpCost:
        if found := [node for node in region.nodes if node.opcode in opcodes.COLLECTIVE]:
            return self._collective(found, region, instruction)
        is_start = opcodes.is_async_start(instruction.opcode)
        phase = "start" if is_start else ""
        machine = self.machine
        on_sparsecore = is_start and machine.sparsecores > 0 and offload.is_on_sparsecore(instruction)
        for node in region.nodes:
            if node.opcode == "custom-call" and (cost := self._custom_call(node, instruction, phase)):
                return replace(cost, unmodelled=_BESIDE_KERNEL) if _has_other_work(region, node) else cost
        work = count_work(region)
        if on_sparsecore:
            cores = offload.sparsecores_used(instruction)
            cost = OpCost.of_transfer(offload.sparsecore_work(work, region, cores, machine), phase)
            return replace(cost, unmodelled=work.unmodelled)
        uses_host = any(access.shape.memory_space == layouts.HOST for access in work.accesses)
        if (is_start or uses_host) and offload.is_copy(region) and not offload.is_on_sparsecore(instruction):
            transfer = offload.copy_transfer(work, self._core, machine)
            if instruction.attr("cross_program_prefetch_index"):
                phase = "ahead"
            return OpCost.of_transfer(transfer, phase) if transfer else FREE
        return self._core.cost(work, self._compiler_tiles(instruction) if work.matmuls else None)

    def _custom_call(self, node: Node, holder: Instruction, phase: str) -> OpCost | None:
        call, machine = node.instruction, self.machine
        is_kernel = node.target == KERNEL_TARGET
        if given := self._given(call):
            touched = sum(layouts.stored_bytes(n.shape) for n in (node, *node.operands))
            size = touched if given.hbm_bytes is None else given.hbm_bytes
            work = KernelWork(matmul_flops=given.flops, hbm_bytes=size, parallel=True)
            cost = KernelTiming(work, machine).cost()
            if given.seconds is None:
                return cost
            # A time alone doesn't change what a kernel computes.
            if self._kernels and is_kernel and not given.flops:
                cost = replace(cost, matmul_flops=self._kernels(call).matmul_flops)
            busy = min(cost.hbm_seconds, given.seconds)
            return replace(cost, seconds=given.seconds, hbm_seconds=busy)
        if self._kernels is None or not is_kernel:
            return None
        work = self._kernels(call)
        if work.core != "sparsecore" or not machine.sparsecores:
            return KernelTiming(work, machine).cost()
        cores = offload.sparsecores_used(holder) if phase else machine.sparsecores
        transfer = offload.sparsecore_transfer("kernel", work.hbm_bytes, 0, cores, machine)
        return replace(
            OpCost.of_transfer(transfer, phase), assumptions=work.assumptions, unmodelled=work.unmodelled
        )

    def _collective(self, found: list[Node], region: Region, instruction: Instruction) -> OpCost:
        phase, chain = collectives.phase_of(found[0].instruction, region, instruction)
        if phase == "done":
            return OpCost(phase=phase, chain=chain)
        if phase == "step":
            compute = self._core.cost(count_work(region), self._compiler_tiles(instruction))
            return replace(compute, phase=phase, chain=chain)
        cost = collectives.transfer_cost(found, instruction, self._network, phase, chain, self._contents)
        if not any(node.opcode in opcodes.MATMUL for node in region.nodes):
            return cost
        compute = self._core.cost(count_work(region))
        hbm_bytes = compute.hbm_bytes + cost.hbm_bytes
        return replace(
            compute,
            hbm_bytes=hbm_bytes,
            transfer=cost.transfer,
            phase=phase,
            chain=chain,
            assumptions=cost.assumptions,
        )

    def _compiler_tiles(self, fusion: Instruction) -> dict[str, Any] | None:
        if not fusion.mentions("window_config"):
            return None
        config = fusion.backend_config
        window = config.get("window_config")
        fits = used_vmem_bytes(config) <= self.machine.vmem_limit
        return window if self._as_compiled and fits and isinstance(window, dict) else None


def _misfit(instruction: Instruction, error: Exception) -> HloError:
    return instruction.error(
        f"it can't be costed: the operands or attributes of this {instruction.opcode} aren't understood",
        hint=f"If XLA accepts the module, this is a bug in hlotool ({error!r}).",
    )


def _with_assumptions(cost: OpCost, region: Region, routing: tuple[str, ...]) -> OpCost:
    marks = {mark for node in region.nodes for mark in node.shape.dynamic}
    said = [sentence for mark, sentence in _DYNAMIC_SIZES.items() if mark in marks]
    if cost.matmul_flops and any(node.opcode == "ragged-dot" for node in region.nodes):
        said += [_ONE_GROUP, *routing]
    return replace(cost, assumptions=(*cost.assumptions, *said)) if said else cost


def _has_other_work(region: Region, call: Node) -> bool:
    return any(
        node.opcode in opcodes.MATMUL or (node.target and node.target not in BOOKKEEPING)
        for node in region.nodes
        if node is not call
    )
