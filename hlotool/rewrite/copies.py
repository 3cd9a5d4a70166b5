"""What has to change in a copy of an instruction, and when a computation has to be copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from hlotool.hlo import Computation, Instruction, Module, opcodes

EXCERPT = "excerpt"
"""The hint on a scratch module whose parameters and results aren't those of a whole program."""


def renew_channel(copy: Instruction) -> None:
    """No two collectives share a channel. One without a channel gets none: its ids count replicas."""
    if opcodes.synchronous(copy.opcode) in opcodes.COLLECTIVE and copy.attr("channel_id") is not None:
        copy.attrs["channel_id"] = str(copy.computation.module.new_channel_id())


def slice_text(bounds: Iterable[tuple[int, int, int]]) -> str:
    """The `slice` attribute for a start, a limit and a stride in each dimension."""
    texts = (f"[{start}:{limit}{f':{stride}' if stride > 1 else ''}]" for start, limit, stride in bounds)
    return "{" + ", ".join(texts) + "}"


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
