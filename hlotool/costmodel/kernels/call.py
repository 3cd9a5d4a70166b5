"""A kernel together with the arrays that one instruction gives it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hlotool.analysis.run_time import RunTime
from hlotool.analysis.values import Value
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
    tables: Mapping[int, Sequence[int]]  # the operands in scalar memory whose contents are known
    assumptions: tuple[str, ...] = ()
    filled_rows: int | None = None  # of a grouped matmul that is sized for the worst routing


@dataclass(frozen=True)
class Inputs:
    """The grid and the tables with which a kernel is run, once whatever is missing has been assumed."""

    tables: Mapping[int, Sequence[int]]
    grid: tuple[int, ...]
    assumptions: tuple[str, ...] = ()
    useful_flops: float = math.inf


def scalar_operands(instruction: Instruction, kernel: Kernel) -> dict[int, Instruction]:
    """The tables in scalar memory by their buffers' numbers, after the grid's sizes, which count up to -1."""
    dynamic = kernel.grid.count(None)
    return {
        number: operand
        for number, operand in enumerate(instruction.operands[: dynamic + kernel.arguments], -dynamic)
        if number < 0 or kernel.buffers[number].space == "smem"
    }


def bind(instruction: Instruction, kernel: Kernel, run_time: RunTime) -> list[Call]:
    """The call as each kind of device makes it."""
    dynamic = kernel.grid.count(None)
    operands = instruction.operands[dynamic:]
    shapes = [operand.shape for operand in operands] + list(instruction.shape.leaves())
    if len(shapes) > kernel.arguments or len(instruction.operands) < dynamic:
        raise UncountableError(f"it takes {kernel.arguments} buffers, but the call has {len(shapes)} arrays")
    scalars = {
        number: Value(operand)
        for number, operand in scalar_operands(instruction, kernel).items()
        if number < 0 or math.prod(kernel.buffers[number].dims) == operand.shape.element_count
    }
    outcomes, arrays, calls = run_time.of(list(scalars.values())), tuple(map(Array.of, shapes)), []
    for kind in outcomes.kinds:
        known = {number: table for number, table in zip(scalars, kind, strict=True) if table}
        sizes = iter([known.pop(number, (None,))[0] for number in range(-dynamic, 0)])
        grid = tuple(next(sizes) if size is None else size for size in kernel.grid)
        calls.append(Call(kernel, arrays, len(operands), grid, known, outcomes.assumptions))
    return calls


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
