"""Peak HBM, from the order of the instructions, aliasing, donation and padding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hlotool.analysis.aliasing import donated_arguments
from hlotool.costmodel.memory.allocation import Allocation, Allocator, move_into
from hlotool.costmodel.memory.liveness import Liveness, Value, leaves, subtree
from hlotool.hlo import Computation, Instruction, Module, Shape
from hlotool.hlo.gc_pause import gc_paused

__all__ = ["LiveBuffer", "MemoryProfile", "peak_memory"]


@dataclass(frozen=True, slots=True)
class LiveBuffer:
    instruction: Instruction  # the one that made it
    shape: Shape
    bytes: int  # with padding
    unpadded_bytes: int
    kind: str  # "argument", "output", "constant" or "temporary"
    index: int = 0  # among the instruction's results


@dataclass(frozen=True)
class MemoryProfile:
    peak_bytes: int
    buffers: tuple[LiveBuffer, ...]
    """Those alive at the peak, largest first. They add up to `peak_bytes`."""
    peak_instruction: Instruction
    """Inside any loops and calls."""
    profile: Mapping[Computation, tuple[int, ...]]
    """All the bytes in use at each instruction of the entry and of the loops, calls and branches under it.

    At a `while` or a `call` that is the peak inside it; a computation with several callers has its worst.
    """

    def bytes_of(self, kind: str) -> int:
        return sum(buffer.bytes for buffer in self.buffers if buffer.kind == kind)


def peak_memory(module: Module) -> MemoryProfile:
    """The HBM that one device needs to run the instructions in the order in which they stand."""
    with gc_paused():
        allocator = Allocator()
        entry = allocator.liveness(module.entry)
        donated = _donations(module, entry)
        slots = allocator.assign(entry, donated)
        # The runtime allocates the outputs before the program starts, and frees no argument until it ends.
        outputs = []
        reusing = {output: argument for argument, output in donated.items()}
        for output in dict.fromkeys(leaves(entry.root)):
            if output in reusing:
                move_into(slots, reusing[output], output)
            elif output.size and slots[output].counted:
                slots[output].counted = False
                outputs.append(output)
        allocation = allocator.allocate(entry, slots, "entry")
        held = {"argument": leaves(entry.parameters), "output": outputs, "constant": allocator.constants()}
        buffers = [_buffer(value, kind) for kind, values in held.items() for value in values if value.size]
        resident = sum(buffer.bytes for buffer in buffers)
        buffers += (
            _buffer(value, "temporary") for value in allocation.alive(allocation.peak_time) if value.size
        )
        return MemoryProfile(
            peak_bytes=resident + max(allocation.in_use),
            buffers=tuple(sorted(buffers, key=lambda buffer: -buffer.bytes)),
            peak_instruction=_peak_instruction(allocation),
            profile=_profile(allocator, allocation, resident),
        )


def _buffer(value: Value, kind: str) -> LiveBuffer:
    shape = value.shape
    return LiveBuffer(value.instruction, shape, value.size, shape.unpadded_bytes, kind, value.index)


def _donations(module: Module, entry: Liveness) -> dict[Value, Value]:
    """Each donated argument with the output that takes its place."""
    pairs = (
        (subtree(entry.parameters, argument), subtree(entry.root, output))
        for output, argument in donated_arguments(module).items()
    )
    return {old: new for old, new in pairs if isinstance(old, Value) and isinstance(new, Value)}


def _peak_instruction(allocation: Allocation) -> Instruction:
    while call := allocation.busiest(allocation.peak_time):
        allocation = call.allocation
    return allocation.computation.instructions[allocation.peak_time]


def _profile(allocator: Allocator, entry: Allocation, resident: int) -> dict[Computation, tuple[int, ...]]:
    around = {entry: resident}
    profile: dict[Computation, tuple[int, ...]] = {}
    for allocation in reversed(allocator.allocations.values()):
        base = around[allocation]
        in_use = tuple([base + size for size in allocation.in_use])
        profile[allocation.computation] = tuple(map(max, in_use, profile.get(allocation.computation, in_use)))
        for calls in allocation.nested.values():
            for size, call in calls:
                around[call.allocation] = max(around.get(call.allocation, 0), base + size)
    return profile
