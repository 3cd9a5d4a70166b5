"""What XLA refuses when it compiles a module from text, which it does by way of StableHLO."""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction, Module, opcodes
from hlotool.hlo.groups import replica_groups
from hlotool.rewrite import computations_free_to_change, detach, ordered_by_hand, replace_each, touches_host


def obstacle_to_compiling(module: Module) -> str | None:
    """What it holds that only a compiler may write, in the plural."""
    found = {op.opcode for op in module.instructions()}
    if "fusion" in found:
        return "fusions"
    if "bitcast" in found:
        return "bitcasts"
    return "prefetches" if "copy-start" in found or "slice-start" in found else None


def make_compilable(module: Module) -> None:
    """For an unfused module. The other passes don't need this, and would be timed as slower after it."""
    for computation in computations_free_to_change(module):
        pinned = ordered_by_hand(computation)
        for collective in computation.find(*opcodes.COLLECTIVE):
            if collective.shape.is_tuple and collective.opcode == "all-to-all":  # its groups can't be a mesh
                collective.set_attrs(replica_groups=replica_groups(collective))
            elif collective.shape.is_tuple and collective not in pinned and _has_own_results(collective):
                detach(collective, range(len(collective.operands)))
    for computation in module.control_computations():
        replace_each(computation, _zeros_for_fresh_buffer)


def _has_own_results(collective: Instruction) -> bool:
    return len(collective.shape.elements) == len(collective.operands)


def _zeros_for_fresh_buffer(op: Instruction) -> Instruction | None:
    """The TPU compiler skips the zeros of an array that a loop fills. Other compilers lack its call."""
    if op.opcode != "custom-call" or op.string("custom_call_target") != "AllocateBuffer":
        return None
    return (
        None if op.shape.is_tuple or touches_host(op) else Builder(op.computation, like=op).full(op.shape, 0)
    )
