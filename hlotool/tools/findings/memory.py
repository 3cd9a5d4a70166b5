"""Running out of HBM or of VMEM, and matmuls that more VMEM would speed up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hlotool.costmodel.memory import MemoryProfile
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.machine.flags import vmem_flag, vmem_limits
from hlotool.tools.analyze.fit import ops_that_overflow
from hlotool.tools.findings.step import Flaw, Rebuild, Step, lasting
from hlotool.units import brief_bytes, bytes_apart

_BUFFERS_NAMED = 8
_WORTH_RETILING = 0.05  # of an op's time: less is the noise of one tiling against another
_ROOMY = 3 / 4  # of VMEM; the rest is for prefetches


def out_of_hbm(step: Step) -> Iterator[Flaw]:
    memory, room = step.estimate.memory, step.machine.usable_hbm_bytes
    if memory.peak_bytes <= room:
        return
    largest, excess = memory.buffers[0], memory.peak_bytes - room
    need, has = bytes_apart(memory.peak_bytes, room, brief_bytes)
    yield Flaw(
        "out-of-hbm",
        largest.instruction,
        f"Out of HBM: {need} where {has} is usable. "
        f"The largest buffer is {largest.instruction.name}, {largest.shape.bare}: "
        f"{brief_bytes(largest.bytes)}",
        _hbm_remedy(memory),
        size=excess,
        others=tuple(buffer.instruction for buffer in memory.buffers[1:_BUFFERS_NAMED]),
        always=True,
    )


def _hbm_remedy(memory: MemoryProfile) -> str:
    largest = memory.buffers[0]
    if 2 * largest.bytes > memory.peak_bytes:
        return "Shard that array, or work on it a block at a time (jax.lax.map, or a flash attention kernel)."
    if 2 * memory.bytes_of("argument") > memory.peak_bytes:
        return "Most is arguments: shard weights and optimizer state over more devices, or keep them in bf16."
    return (
        "Most is temporaries: recompute more (jax.checkpoint), offload to the host, or use a smaller batch."
    )


def out_of_vmem(step: Step) -> Iterator[Flaw]:
    machine = step.machine
    over = ops_that_overflow(step.estimate)
    needed = max((op.cost.vmem_bytes for op, _ in over), default=0)
    enough = next((limit for limit in vmem_limits(machine.chip) if limit > needed), None)
    for op, limit in over:
        holds = " for its double-buffered blocks and scratch" if op.cost.is_kernel else ""
        smaller = "Make its blocks smaller" if op.cost.is_kernel else "Fuse fewer operands into it"
        rebuild = None
        if not enough:
            otherwise = f": {machine.chip.name} has only {brief_bytes(machine.chip.core_vmem_bytes)} of VMEM"
        elif limit != machine.vmem_limit:
            otherwise = f", or raise its vmem_limit_bytes to {enough}"
        else:
            otherwise = f", or set {vmem_flag(enough)}"
            rebuild = Rebuild({"vmem_limit": enough})
        yield Flaw(
            "out-of-vmem",
            op.instruction,
            f"Out of VMEM: {op.name} needs {brief_bytes(op.cost.vmem_bytes)}{holds}, "
            f"against a limit of {brief_bytes(limit)}",
            f"{smaller}{otherwise}.",
            size=op.cost.vmem_bytes - limit,
            always=True,
            rebuild=rebuild,
        )


def short_of_vmem(step: Step) -> Iterator[Flaw]:
    machine = step.machine
    limit = int(machine.chip.core_vmem_bytes * _ROOMY)
    if limit <= machine.vmem_limit:
        return
    roomy = TensorCore(replace(machine, vmem_limit=limit), keeps_placement=False)
    remedy, rebuild = f"Set {vmem_flag(limit)}.", Rebuild({"vmem_limit": limit})
    is_unrecorded = step.is_compiled and machine.vmem_limit_is_assumed
    for work, ops in step.matmuls:
        cost = ops[0].cost
        if not cost.tiles or cost.tiles.steps == 1:
            continue
        # Our best tiles on both sides, or the gain would include our disagreement with the compiler.
        now, then = step.core.cost(work), roomy.cost(work)
        saved = min(now.seconds, ops[0].seconds) - then.seconds
        if saved < _WORTH_RETILING * now.seconds or then.hbm_bytes >= cost.hbm_bytes:
            continue
        doubt = "Unless it was compiled with more (say so with --vmem-limit), "
        lead = doubt if is_unrecorded and not cost.tiles.from_compiler else ""
        for op in ops:
            title = (
                f"{lead}{op.name} is short of VMEM: its tiles for {brief_bytes(machine.vmem_limit)} move "
                f"{brief_bytes(cost.hbm_bytes)} of HBM, and those for {brief_bytes(limit)} "
                f"{brief_bytes(then.hbm_bytes)}"
            )
            costs = lasting(op, op.cost.seconds - saved)
            yield Flaw(
                "short-of-vmem", op.instruction, title, remedy, costs, rebuild=rebuild, everywhere=True
            )
