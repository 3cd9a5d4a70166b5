"""A Pallas kernel's tiles: its grid, and the block of each array that a step of the grid holds."""

from __future__ import annotations

from dataclasses import dataclass

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Instruction
from hlotool.tools.analyze.kernels import counted_kernels


@dataclass(frozen=True, slots=True)
class Block:
    is_input: bool
    dtype: str
    dims: tuple[int, ...]
    array_dims: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class KernelBlocks:
    grid: tuple[int | None, ...]
    """None where the size is data."""
    blocks: tuple[Block, ...]


def kernel_blocks(estimate: Estimate) -> dict[Instruction, KernelBlocks]:
    """For each kernel whose body can be read."""
    if not any(op.cost.is_kernel and op.instruction.mentions("tpu_custom_call") for op in estimate.ops):
        return {}  # so that jaxlib isn't loaded
    found = {}
    for instruction, counted in counted_kernels(estimate.module).items():
        call = counted.call
        blocks = (
            Block(number < call.inputs, buffer.dtype, buffer.dims, array.dims)
            for number, (array, buffer) in enumerate(zip(call.arrays, call.kernel.buffers, strict=False))
            if buffer.space == "vmem"
        )
        found[instruction] = KernelBlocks(call.grid, tuple(blocks))
    return found
