"""What an op's matmuls would cost in another type."""

from __future__ import annotations

from dataclasses import replace

from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.region import region_of
from hlotool.costmodel.work import Access, Work, count_work
from hlotool.hlo.shape import dtype_bits, is_float

FP8 = "f8e4m3fn"


def is_matmul(op: OpEstimate) -> bool:
    """One that XLA tiles, as opposed to a kernel."""
    return bool(op.cost.matmul_flops and op.cost.tiles)


def work_of(op: OpEstimate) -> Work:
    return count_work(region_of([op.instruction], [op.instruction]))


def operand_bits(work: Work) -> int:
    """Of the wider operand of its largest matmul, which sets the MXU's rate. 0 unless both are floats."""
    dtypes = work.matmuls[0].lhs_dtype, work.matmuls[0].rhs_dtype
    return max(map(dtype_bits, dtypes)) if all(map(is_float, dtypes)) else 0


def narrowed(work: Work, dtype: str) -> Work:
    """The same work, with the matmuls' operands stored and multiplied in `dtype`."""

    def stored(access: Access) -> Access:
        if access.side not in ("lhs", "rhs") or not is_float(access.shape.dtype):
            return access
        return replace(access, size=access.size * min(dtype_bits(dtype) / dtype_bits(access.shape.dtype), 1))

    matmuls = [replace(m, lhs_dtype=dtype, rhs_dtype=dtype, precision="default") for m in work.matmuls]
    return replace(work, matmuls=matmuls, accesses=[stored(access) for access in work.accesses])


def quantising_bytes(work: Work) -> float:
    """Each operand is read for its scale, read again, and written as FP8. Two matmuls share each one."""
    main = work.matmuls[0]
    elements = main.batch * main.k * (main.m + main.n)
    return elements * (2 + 2 + 1) / 2
