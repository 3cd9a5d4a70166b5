"""Decides which engine runs an instruction, and asks that engine's model for its cost."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlotool.costmodel import collectives, layouts, offload
from hlotool.costmodel.cost import FREE, OpCost
from hlotool.costmodel.custom_calls import BOOKKEEPING, CustomCallCost
from hlotool.costmodel.kernels.work import KERNEL_TARGET, KernelWork
from hlotool.costmodel.network import Network
from hlotool.costmodel.region import Node, Region, region_of
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.costmodel.work import count_work
from hlotool.hlo import HloError, Instruction, opcodes
from hlotool.hlo.groups import replica_groups
from hlotool.machine.machine import Machine

_DONE = replace(FREE, phase="done")
_FULL_BUFFER = "A ragged all-to-all is assumed to send its whole input, spread evenly."
_ALONE = (
    "A collective with no replica groups has only one device in its group here, so it costs nothing: "
    "check the header's num_partitions and replica_count, and its channel_id."
)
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


class OpCosts:
    def __init__(
        self,
        machine: Machine,
        kernels: KernelReader | None,
        custom_calls: Mapping[str, CustomCallCost],
        compiled_vmem_limit: int | None,
        name_of: Callable[[Instruction], str],
    ) -> None:
        self._name_of = name_of
        self.network = Network(machine)
        self._machine = machine
        self._kernels = kernels
        self._custom_calls = custom_calls
        # With more scoped VMEM than it was compiled for, the compiler would choose and place anew.
        self._as_compiled = compiled_vmem_limit is not None and compiled_vmem_limit >= machine.vmem_limit
        self._core = TensorCore(machine, keeps_placement=compiled_vmem_limit == machine.vmem_limit)

    def of(self, instruction: Instruction) -> OpCost:
        opcode = instruction.opcode
        if opcode in opcodes.FREE or opcodes.is_async_update(opcode):
            return FREE
        if opcodes.is_async_done(opcode):
            return _DONE
        if opcode in ("reshape", "bitcast-convert") and not layouts.has_tiles(instruction.shape):
            return FREE
        target = instruction.string("custom_call_target") if opcode == "custom-call" else ""
        if target in BOOKKEEPING and not self._given(instruction):
            return FREE
        try:
            if opcode in ("send", "recv", "infeed", "outfeed"):
                return self._message(instruction)
            region = region_of([instruction], [instruction])
            return _with_assumptions(self._region(region, instruction), region)
        except _MISFITS as error:
            raise _misfit(instruction, error) from error

    def fused(self, instructions: Sequence[Instruction], outputs: Iterable[Instruction] | None) -> OpCost:
        try:
            return self._core.cost(count_work(region_of(instructions, outputs)))
        except _MISFITS as error:
            raise _misfit(instructions[-1], error) from error

    def _given(self, call: Instruction) -> CustomCallCost | None:
        given = self._custom_calls
        if not given:
            return None
        name = self._name_of(call)
        stem = name.rstrip("0123456789").rstrip(".")
        return given.get(name) or given.get(stem) or given.get(call.string("custom_call_target"))

    def _message(self, instruction: Instruction) -> OpCost:
        is_start = instruction.opcode in opcodes.POINT_TO_POINT
        if is_start and (cost := collectives.send_or_recv(instruction, self.network)):
            return cost
        to_host = instruction.opcode in ("send", "outfeed")
        data = instruction.operands[0] if to_host else instruction
        transfer = offload.host_transfer(data.shape.unpadded_bytes, self._machine, to_host=to_host)
        return OpCost.of_transfer(transfer, "start" if is_start else "")

    def _region(self, region: Region, instruction: Instruction) -> OpCost:
        if found := [node for node in region.nodes if node.opcode in opcodes.COLLECTIVE]:
            return self._collective(found, region, instruction)
        is_start = opcodes.is_async_start(instruction.opcode)
        phase = "start" if is_start else ""
        machine = self._machine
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
        call, machine = node.instruction, self._machine
        is_kernel = node.target == KERNEL_TARGET
        if given := self._given(call):
            touched = sum(layouts.stored_bytes(n.shape) for n in (node, *node.operands))
            size = touched if given.hbm_bytes is None else given.hbm_bytes
            cost = self._core.kernel(KernelWork(matmul_flops=given.flops, hbm_bytes=size, parallel=True))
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
            return self._core.kernel(work)
        cores = offload.sparsecores_used(holder) if phase else machine.sparsecores
        cost = OpCost.of_transfer(
            offload.sparsecore_transfer("kernel", work.hbm_bytes, 0, cores, machine), phase
        )
        return replace(cost, assumptions=work.assumptions, unmodelled=work.unmodelled)

    def _collective(self, found: list[Node], region: Region, instruction: Instruction) -> OpCost:
        machine = self._machine
        is_start = opcodes.is_async_start(instruction.opcode)
        phase, chain = "start" if is_start else "", None
        if instruction.opcode == "fusion" and (phase := collectives.fused_phase(region)):
            chain = collectives.chain_of(found[0].instruction)
        if phase == "done":
            return replace(_DONE, chain=chain)
        if phase == "step":
            compute = self._core.cost(count_work(region), self._compiler_tiles(instruction))
            return replace(compute, phase=phase, chain=chain)
        driver = "fused" if chain else machine.driver if phase else "blocking"
        offloaded = is_start and offload.is_on_sparsecore(instruction) and machine.chip.sparsecore_collectives
        if offloaded and machine.collectives == "as-compiled":
            driver = "sparsecore"
        elif not phase and machine.collectives == "sparsecore":
            driver = "sparsecore"  # it blocks for want of anything to overlap, but is offloaded all the same
        transfer = collectives.transfer_of(found, instruction, self.network, driver)
        if offloaded and transfer.sparsecores:
            transfer = replace(
                transfer, sparsecores=min(offload.sparsecores_used(instruction), machine.sparsecores)
            )
        cost = OpCost.of_transfer(transfer, phase, chain) if transfer.seconds else FREE
        if (
            cost is FREE
            and transfer.kind != "collective-permute"
            and not replica_groups(found[0].instruction)
        ):
            cost = replace(FREE, assumptions=(_ALONE,))
        if any(node.opcode in opcodes.MATMUL for node in region.nodes):
            compute = self._core.cost(count_work(region))
            hbm_bytes = compute.hbm_bytes + cost.hbm_bytes
            cost = replace(compute, hbm_bytes=hbm_bytes, transfer=transfer, phase=phase, chain=chain)
        return replace(cost, assumptions=(_FULL_BUFFER,)) if transfer.kind == "ragged-all-to-all" else cost

    def _compiler_tiles(self, fusion: Instruction) -> dict[str, Any] | None:
        if not fusion.mentions("window_config"):
            return None
        config = fusion.backend_config
        window = config.get("window_config")
        fits = used_vmem_bytes(config) <= self._machine.vmem_limit
        return window if self._as_compiled and fits and isinstance(window, dict) else None


def _misfit(instruction: Instruction, error: Exception) -> HloError:
    return instruction.error(
        f"it can't be costed: the operands or attributes of this {instruction.opcode} aren't understood",
        hint=f"If XLA accepts the module, this is a bug in hlotool ({error!r}).",
    )


def _with_assumptions(cost: OpCost, region: Region) -> OpCost:
    marks = {mark for node in region.nodes for mark in node.shape.dynamic}
    said = [sentence for mark, sentence in _DYNAMIC_SIZES.items() if mark in marks]
    if cost.matmul_flops and any(node.opcode == "ragged-dot" for node in region.nodes):
        said.append(_ONE_GROUP)
    return replace(cost, assumptions=(*cost.assumptions, *said)) if said else cost


def _has_other_work(region: Region, call: Node) -> bool:
    return any(
        node.opcode in opcodes.MATMUL or (node.target and node.target not in BOOKKEEPING)
        for node in region.nodes
        if node is not call
    )


def used_vmem_bytes(config: dict[str, Any], key: str = "used_scoped_memory_configs") -> int:
    """The scoped VMEM that a backend config says that its op uses, or under another key, may use."""
    entries = config.get(key)
    sizes = [
        int(entry["size"])
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
        and str(entry.get("memory_space")) == "1"
        and str(entry.get("size")).isdecimal()
    ]
    return max(sizes, default=0)
