"""What has to change in a copy of an instruction, and when a computation has to be copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hlotool.hlo import Builder, Computation, Instruction, Module, opcodes

EXCERPT = "excerpt"
"""The hint on a scratch module whose parameters and results aren't those of a whole program."""


def renew_channel(copy: Instruction) -> None:
    """No two collectives share a channel. One without a channel gets none: its ids count replicas."""
    if opcodes.synchronous(copy.opcode) in opcodes.COLLECTIVE and copy.attr("channel_id") is not None:
        copy.set_attrs(channel_id=copy.computation.module.new_channel_id())


def independent_copy(
    into: Computation, original: Instruction, operands: Sequence[Instruction]
) -> Instruction:
    copy = Builder(into).clone(original, operands)
    _make_independent(copy)
    return copy


def independent_computation(original: Computation) -> Computation:
    clone = original.module.clone_computation(original)
    for instruction in clone.instructions:
        _make_independent(instruction)
    return clone


def _make_independent(copy: Instruction) -> None:
    """XLA lets no two fusions or wrappers share a computation, and collectives in flight need channels."""
    if copy.opcode in opcodes.CONTROL_FLOW:
        return
    if _continues(copy):
        start = copy.operands[0]
        while _continues(start):
            start = start.operands[0]
        if copy.attr("calls") and opcodes.is_async_start(start.opcode):
            copy.set_attrs(calls=start.attr("calls"))
        renew_channel(copy)
    elif copy.attr("calls"):
        copy.set_attrs(calls=independent_computation(copy.callee("calls")))
    else:
        renew_channel(copy)


def _continues(op: Instruction) -> bool:
    return opcodes.is_async_done(op.opcode) or opcodes.is_async_update(op.opcode)


def scratch_copy(computation: Computation) -> Computation:
    """The entry of a new module that holds only this and its callees, under the same names."""
    module = computation.module.copy(entry=computation)
    module.hints = _hints(computation.module)
    if computation is not computation.module.entry:
        module.hints[EXCERPT] = "true"
    return module.entry


def scratch_module(like: Module) -> Module:
    """A module for the same devices, with an empty entry."""
    module = Module("scratch")
    module.attrs = {
        name: like.attrs[name] for name in ("num_partitions", "replica_count") if name in like.attrs
    }
    module.hints = _hints(like) | {EXCERPT: "true"}
    module.entry = module.add_computation("scratch")
    return module


def _hints(module: Module) -> dict[str, str]:
    """The partitioner's only mark is on the entry's name, so another entry needs a hint."""
    return {"partitioner": "xla", **module.hints} if "_spmd" in module.entry.name else dict(module.hints)


def caller_counts(module: Module) -> Counter[Computation]:
    return Counter(callee for instruction in module.instructions() for callee in instruction.callees)
