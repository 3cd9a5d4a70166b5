"""The compiler's own collective matmuls (windowed einsums), where the plain collective would be faster."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.costmodel.cost import OpCost, Transfer
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.network import Network
from hlotool.hlo import Instruction
from hlotool.hlo.groups import Groups, source_target_pairs
from hlotool.hlo.sources import op_name
from hlotool.tools.findings.step import Costs, Flaw, Rebuild, Step, lasting, sending
from hlotool.units import counted

_NEVER_MIB = 1_000_000
_FLAG = f"--xla_jf_spmd_threshold_for_windowed_einsum_mib={_NEVER_MIB}"


def is_in_a_window(op: OpEstimate) -> bool:
    """Only the compiler gives a permute the name of a matmul."""
    is_permute = op.cost.transfer is not None and op.cost.transfer.kind == "collective-permute"
    return is_permute and op_name(op.instruction).endswith("/dot_general")


def loops_of_permutes(step: Step) -> Iterator[Flaw]:
    permutes = [(op, transfer) for op, transfer in step.collectives() if is_in_a_window(op)]
    if not permutes or (step.machine.switches.windowed_einsum_bytes or 0) >= _NEVER_MIB << 20:
        return
    permutes.sort(key=lambda pair: -pair[0].exposed_seconds)
    names = {op_name(op.instruction) for op, _ in permutes}
    # A collective can hide behind another matmul, but not behind its own.
    overlaps = step.machine.overlaps("all-gather") and len(names) > 1
    driver = step.machine.driver_of("all-gather") if overlaps else "blocking"
    network, costs = Network(step.machine), dict[Instruction, OpCost]()
    for op, transfer in permutes:
        costs |= _as_part_of_a_collective(op, transfer, network, driver)
    # Such a loop also cuts, joins and adds its pieces, and multiplies them less well than the whole.
    bodies = {op.instruction.computation for op, _ in permutes}
    rings = {body for body in bodies for loop in step.flow.callers(body) if op_name(loop) in names}
    for op in step.ops:
        in_ring = op.instruction.computation in rings
        if op.cost.matmul_flops and in_ring:
            costs |= lasting(op, op.cost.mxu_seconds)
        elif (
            op.cost.core_seconds
            and not op.cost.matmul_flops
            and (in_ring or op_name(op.instruction) in names)
        ):
            costs |= lasting(op, 0)
    waiting = step.share(sum(op.exposed_seconds for op, _ in permutes))
    yield Flaw(
        "exposed-collective",
        permutes[0][0].instruction,
        f"The compiler's collective matmul made loops of permutes of {counted(len(names), 'matmul')}, and "
        f"compute waits for them for {waiting:.0%} of the step",
        f"Turn that off: set {_FLAG}.",
        costs,
        others=tuple(op.instruction for op, _ in permutes[1:]),
        # A compiled module is past the partitioner.
        rebuild=None if step.is_compiled else Rebuild({"flags": _FLAG}),
    )


def _as_part_of_a_collective(op: OpEstimate, transfer: Transfer, network: Network, driver: str) -> Costs:
    """A ring that goes both ways sends one piece more than it has devices."""
    groups = _rings(source_target_pairs(op.instruction))
    if not groups:
        return {}
    size = len(groups[0])
    whole = network.transfer("all-gather", transfer.size_bytes, groups, driver)
    return sending(op, whole.seconds / (size + (size % 4 == 0)), driver=driver, links=whole.links)


def _rings(pairs: Groups) -> Groups:
    onward, rings = {pair[0]: pair[1] for pair in pairs}, []
    while onward:
        ring = [next(iter(onward))]
        while (device := onward.pop(ring[-1], None)) in onward and device is not None:
            ring.append(device)
        rings.append(tuple(sorted(ring)))
    return tuple(rings)
