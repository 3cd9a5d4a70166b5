"""A kernel together with the arrays that one instruction gives it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hlotool.analysis.values import ValueFlow
from hlotool.costmodel.kernels.constants import constant_integers
from hlotool.costmodel.kernels.counting import UncountableError
from hlotool.costmodel.layouts import HBM, VMEM, stored_bytes
from hlotool.hlo import Instruction, Shape
from hlotool.hlo.kernel import Kernel, grid_index


@dataclass(frozen=True, slots=True)
class Array:
    dims: tuple[int, ...]
    stored_bytes: int
    padding: float  # bytes stored for each byte of data
    in_hbm: bool
    in_vmem: bool

    @staticmethod
    def of(shape: Shape) -> Array:
        size, space = stored_bytes(shape), shape.memory_space
        return Array(shape.dims, size, size / max(shape.unpadded_bytes, 1), space == HBM, space == VMEM)


@dataclass(frozen=True)
class Call:
    """`arrays` line up with the kernel's buffers: `inputs` operands, then the results."""

    kernel: Kernel
    arrays: tuple[Array, ...]
    inputs: int
    grid: tuple[int | None, ...]  # None where the size is data
    tables: Mapping[int, Sequence[int]]  # the operands in scalar memory that are constants


@dataclass(frozen=True)
class Inputs:
    """The grid and the tables with which a kernel is run, once whatever is missing has been assumed."""

    tables: Mapping[int, Sequence[int]]
    grid: tuple[int, ...]
    assumptions: tuple[str, ...] = ()
    useful_flops: float = math.inf


def bind(instruction: Instruction, kernel: Kernel, flow: ValueFlow) -> Call:
    dynamic = kernel.grid.count(None)
    operands = instruction.operands[dynamic:]
    shapes = [operand.shape for operand in operands] + list(instruction.shape.leaves())
    if len(shapes) > kernel.arguments or len(instruction.operands) < dynamic:
        raise UncountableError(f"it takes {kernel.arguments} buffers, but the call has {len(shapes)} arrays")
    sizes = (constant_integers(operand, flow) or (None,) for operand in instruction.operands[:dynamic])
    tables = {
        number: values
        for number, (operand, buffer) in enumerate(zip(operands, kernel.buffers, strict=False))
        if buffer.space == "smem" and math.prod(buffer.dims) == operand.shape.element_count
        if (values := constant_integers(operand, flow)) is not None
    }
    grid = tuple(next(sizes)[0] if size is None else size for size in kernel.grid)
    return Call(kernel, tuple(map(Array.of, shapes)), len(operands), grid, tables)


def plain_inputs(call: Call) -> Inputs:
    """For a kernel of no known family. An axis whose size is data is taken to cover its array."""
    grid = tuple(_covering(call, axis) if size is None else size for axis, size in enumerate(call.grid))
    notes = [f"The grid of kernel {call.kernel.name} depends on data: it is taken to cover its operands."]
    return Inputs(call.tables, grid, tuple(notes) if None in call.grid else ())


def _covering(call: Call, axis: int) -> int:
    sizes = [
        -(-size // max(block, 1))
        for array, buffer in zip(call.arrays, call.kernel.buffers, strict=False)
        if buffer.index_map
        for index, size, block in zip(buffer.index_map.yields, array.dims, buffer.dims, strict=False)
        if index == grid_index(axis)
    ]
    if not sizes:
        raise UncountableError("the size of its grid depends on data")
    return min(sizes)
