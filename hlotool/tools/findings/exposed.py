"""Transfers that compute waits for, each with the remedies that might apply. Trying them tells which do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from hlotool.analysis.asynchronous import done_of
from hlotool.analysis.collectives import collectives_in
from hlotool.costmodel.cost import Transfer
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.network import Network
from hlotool.hlo import Instruction
from hlotool.machine.flags import asynchronous_flag, flags_to_set, safe_driver
from hlotool.tools.findings.collective_matmul import is_in_a_window
from hlotool.tools.findings.slicing import VIEWS
from hlotool.tools.findings.step import LEAST_SHARE, Flaw, Rebuild, Step, sending
from hlotool.units import brief_bytes, brief_flops

_VERBS = {
    "all-gather": "gathers",
    "all-reduce": "reduces",
    "reduce-scatter": "reduces and scatters",
    "collective-permute": "sends",
}
_WHOLLY = 0.99
_SMALL_BYTES = 1 << 15  # below this a collective takes no less time
_MOST_STEPS = 4
_MOST_KINDS = 16

_PASSES = {
    "decompose-collectives": "Overlap it with that matmul, piece by piece",
    "over-decompose": "Split the batch, so that one part computes while another is sent",
}
_SEND_LESS = {
    "all-gather": "keep the array whole on each device, shard it over fewer, or gather it in a narrower type",
    "all-reduce": "sum over fewer devices, or less often, as with a larger batch",
    "reduce-scatter": "sum over fewer devices, or less often, as with a larger batch",
}


def collectives(step: Step) -> Iterator[Flaw]:
    waits = [(op, transfer) for op, transfer in step.collectives() if op.exposed_seconds]
    flags = _flags(step)
    matmuls = {op.instruction: op for op in step.ops if op.cost.tiles}
    computing = sum(op.runs * op.cost.core_seconds for op in step.ops)
    passes = {name: Rebuild(passes=name, most_seconds=computing) for name in _PASSES}
    for op, transfer in waits:
        matmul = _matmul_beside(op, transfer, matmuls)
        free = Flaw(
            "exposed-collective",
            op.instruction,
            _title(op, transfer, matmul),
            _last_resort(step, op, transfer),
            sending(op, transfer.hbm_bytes / step.machine.hbm_rate, hbm_bytes=transfer.hbm_bytes),
            is_bound=True,
            everywhere=True,
            command=("whatif", "--axes", "collectives,passes"),
        )
        if transfer.size_bytes >= _SMALL_BYTES and step.machine.collectives != "blocking":
            if flags and transfer.kind in flags[0] and transfer.resource != "dcn":
                yield replace(free, remedy=flags[1], rebuild=flags[2])
            for name in _PASSES if matmul else ("over-decompose",):
                remedy = f"{_PASSES[name]}: hlotool.jit(step, passes=[{name!r}])."
                yield replace(free, remedy=remedy, rebuild=passes[name])
            if _is_f32(op):
                remedy = "If accuracy allows, cast to bf16 before it is sent."
                costs = sending(op, transfer.seconds / 2)
                yield replace(free, remedy=remedy, costs=costs, is_bound=False, is_symptom=True, command=())
        yield free


def _flags(step: Step) -> tuple[set[str], str, Rebuild] | None:
    """The kinds that block for want of a flag, the remedy, and how to try it."""
    machine, waiting = step.machine, defaultdict[str, float](float)
    # One that is asynchronous shows that the flag for its kind is set already.
    drivers = {t.kind: t.driver for op, t in step.collectives() if op.cost.phase and t.driver != "blocking"}
    asynchronous = set(drivers)
    drivers |= machine.switches.drivers
    for op, transfer in step.collectives():
        waiting[transfer.kind] += op.exposed_seconds
    too_wide = {kind for kind, _ in machine.switches.not_offloaded} - asynchronous
    blocking = (kind for kind in waiting if kind not in drivers or kind in too_wide)
    kinds = [kind for kind in blocking if step.share(waiting[kind]) >= LEAST_SHARE]
    offloads = "sparsecore" in (machine.chip.default_driver, *drivers.values())
    driver = "sparsecore" if offloads else safe_driver(machine.chip)
    if not kinds or not driver or machine.collectives != "as-compiled":
        return None
    # A compiled step can only be scheduled again with one driver for all.
    changed = kinds + [kind for kind in drivers if step.is_compiled and drivers[kind] != driver]
    wanted = (asynchronous_flag(kind, driver, machine.chip) or "" for kind in sorted(changed))
    if not (flags := " ".join(flags_to_set(" ".join(wanted), dict(machine.flags), machine.chip))):
        return None
    options = {"collectives": driver} if step.is_compiled else {"flags": flags}
    rebuild = Rebuild(options, most_seconds=_most_from_overlap(step, kinds, driver))
    return set(kinds), f"Every {', every '.join(sorted(kinds))} here blocks. Set {flags}.", rebuild


def _most_from_overlap(step: Step, kinds: list[str], driver: str) -> float:
    """What the other driver sends faster, and what there is to do meanwhile. One layer stands for all."""
    alike: dict[object, list[tuple[OpEstimate, Transfer]]] = {}
    for op, transfer in step.collectives():
        if transfer.kind in kinds:
            alike.setdefault((op.instruction.computation, transfer), []).append((op, transfer))
    network, most = Network(step.machine), 0.0
    groups = sorted(alike.values(), key=lambda group: -step.share_of(op for op, _ in group))
    for group in groups[:_MOST_KINDS]:
        (op, transfer), faster = group[len(group) // 2], 0.0
        for each in collectives_in(op.instruction)[:1]:
            then = network.transfer(each.kind, each.operand_bytes, each.groups, driver)
            faster = len(group) * (transfer.seconds - then.seconds)
        others = (each for each in step.ops if each.instruction.computation is op.instruction.computation)
        tied = _reached(op.instruction, "operands") | _reached(op.instruction, "users")
        meanwhile = sum(each.cost.core_seconds for each in others if each.instruction not in tied)
        most += op.runs * min(max(faster + meanwhile, 0), len(group) * transfer.seconds)
    return most + sum(op.exposed_seconds for group in groups[_MOST_KINDS:] for op, _ in group)


def _reached(start: Instruction, way: str) -> set[Instruction]:
    reached, pending = {start}, [start]
    while pending:
        fresh = [each for each in getattr(pending.pop(), way) if each not in reached]
        reached.update(fresh)
        pending += fresh
    return reached


def _last_resort(step: Step, op: OpEstimate, transfer: Transfer) -> str:
    if step.machine.collectives == "blocking":
        return "Collectives were modelled as blocking: try another --collectives."
    if transfer.resource == "dcn":
        return "Between slices, only reduce gradients, and do more work for each time: a larger batch."
    if is_in_a_window(op):
        return (
            "It is part of the compiler's collective matmul, which a larger batch would give time to hide it."
        )
    if transfer.size_bytes < _SMALL_BYTES:
        return "It is so small that its time is all latency: have fewer, or send several as one."
    how = _SEND_LESS.get(transfer.kind, "use a narrower type, or fewer and nearer devices")
    return f"Send less by {transfer.kind}: {how}."


def _is_f32(op: OpEstimate) -> bool:
    found = collectives_in(op.instruction)
    return bool(found) and all(x.shape.dtype == "f32" for each in found for x in each.instruction.operands)


def _title(op: OpEstimate, transfer: Transfer, matmul: OpEstimate | None) -> str:
    share = op.exposed_seconds / (op.runs * transfer.seconds)
    between = " between slices" if transfer.resource == "dcn" else ""
    title = (
        f"{op.name} {_VERBS.get(transfer.kind, 'exchanges')} {brief_bytes(transfer.size_bytes)}{between}, "
        f"{'wholly' if share >= _WHOLLY else f'{share:.0%}'} exposed"
    )
    if matmul:
        order = "before" if transfer.kind == "all-gather" else "after"
        title += f", {order} the {brief_flops(matmul.cost.matmul_flops)} of {matmul.name}"
    return title


def _matmul_beside(
    op: OpEstimate, transfer: Transfer, matmuls: dict[Instruction, OpEstimate]
) -> OpEstimate | None:
    """The matmul that an all-gather feeds, or that feeds a sum."""
    if transfer.kind not in _SEND_LESS:
        return None
    forwards = transfer.kind == "all-gather"
    frontier = [(done_of(op.instruction) or op.instruction) if forwards else op.instruction]
    for _ in range(_MOST_STEPS):
        nearby: list[Instruction] = [n for i in frontier for n in (i.users if forwards else i.operands)]
        if found := [matmuls[n] for n in nearby if n in matmuls]:
            return max(found, key=lambda matmul: matmul.cost.matmul_flops)
        frontier = [n for n in nearby if n.opcode in VIEWS - {"tuple"} or n.opcode == "convert"]
    return None


def host_transfers(step: Step) -> Iterator[Flaw]:
    for op in step.ops:
        transfer = op.cost.transfer
        if transfer and transfer.resource == "pcie" and op.exposed_seconds:
            yield Flaw(
                "exposed-offload",
                op.instruction,
                f"Compute waits while {op.name} moves {brief_bytes(transfer.size_bytes)} to or from the host",
                "Offload fewer arrays: keep the rest in HBM, or recompute them.",
                sending(op, 0),
                is_bound=transfer.size_bytes * op.runs
                > step.machine.usable_hbm_bytes - step.estimate.peak_hbm_bytes,
            )
