"""What a matmul or attention kernel would do with other blocks, scaled from the count of its own."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from hlotool.costmodel import mxu
from hlotool.costmodel.kernels import KernelWork
from hlotool.costmodel.kernels.masks import Blocking, Mask
from hlotool.costmodel.layouts import LANES
from hlotool.hlo.kernel import Matmul
from hlotool.hlo.shape import dtype_bits
from hlotool.tools.analyze.kernels import CountedKernel

Tile = tuple[int, ...]

_F32_BYTES = 4
_LARGEST_BLOCK = 4096
# Smaller blocks skip more of a mask, but lose to costs for each block that nothing here counts.
_SMALLEST_ATTENTION_BLOCK = 1024
_LARGEST_ATTENTION_BLOCK = 2048


class Tiling(ABC):
    kind: str
    axes: tuple[str, ...]
    sizes: Tile
    present: Tile

    @abstractmethod
    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]: ...

    @abstractmethod
    def work(self, tile: Tile) -> KernelWork:
        """Its VMEM includes an allowance for a step's f32 results."""


def tiling_of(kernel: CountedKernel) -> Tiling | None:
    if kernel.work.source != "body" or kernel.work.unmodelled or not kernel.work.matmuls:
        return None
    if kernel.attention:
        return _Attention(kernel, *kernel.attention)
    return _Matmul.recognised(kernel)


def tiling_as_kernel(matmul: mxu.Matmul) -> Tiling:
    """For a matmul that isn't a kernel yet, starting from one block that holds all of it."""
    m, k, n = sizes = matmul.m, math.ceil(matmul.k), matmul.n
    lhs, rhs = dtype_bits(matmul.lhs_dtype), dtype_bits(matmul.rhs_dtype)
    out = max(lhs, rhs, 16)
    work = KernelWork(
        matmuls=(Matmul(m, k, n, matmul.lhs_dtype, matmul.rhs_dtype, count=matmul.batch),),
        vector_ops=matmul.batch * m * n,
        hbm_bytes=matmul.batch * (m * k * lhs + k * n * rhs + m * n * out) / 8,
        steps=matmul.batch,
        parallel=True,
    )
    return _Matmul(work, sizes, sizes, (lhs, rhs, out), None)


def _divisors(size: int, high: int) -> list[int]:
    return [block for block in range(LANES, min(size, high) + 1, LANES) if size % block == 0]


class _Attention(Tiling):
    kind, axes = "attention kernel", ("q", "kv")

    def __init__(self, kernel: CountedKernel, blocking: Blocking, mask: Mask, holds_keys: bool) -> None:
        self.sizes = blocking.queries, blocking.keys
        self.present = blocking.query_block, blocking.key_block
        self._work, self._mask, self._held = kernel.work, mask, int(holds_keys)
        self._blocks = self._visited(self.present)

    def _visited(self, tile: Tile) -> int:
        return len(Blocking(*self.sizes, *tile).blocks(self._mask))

    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]:
        def blocks(size: int, now: int) -> set[int]:
            least = LANES if must_shrink else min(now, _SMALLEST_ATTENTION_BLOCK)
            return {now, *(block for block in _divisors(size, _LARGEST_ATTENTION_BLOCK) if block >= least)}

        return itertools.product(*map(blocks, self.sizes, self.present))

    def work(self, tile: Tile) -> KernelWork:
        work, now = self._work, self.present
        blocks = self._visited(tile) / self._blocks
        area, streamed = math.prod(tile) / math.prod(now), 1 - self._held
        scores = blocks * area
        growth = max(new / old for new, old in zip(tile, now, strict=True))
        return replace(
            work,
            matmuls=tuple(replace(matmul, count=matmul.count * scores) for matmul in work.matmuls),
            vector_ops=work.vector_ops * scores,
            transcendentals=work.transcendentals * scores,
            cross_lane_elements=work.cross_lane_elements * scores,
            hbm_bytes=work.hbm_bytes * blocks * tile[streamed] / now[streamed],
            first_block_bytes=work.first_block_bytes * growth,
            last_block_bytes=work.last_block_bytes * growth,
            steps=work.steps * (blocks if work.steps == work.active_steps else 1 / area),
            vmem_bytes=int(work.vmem_bytes * growth) + _F32_BYTES * math.prod(tile),
        )


class _Matmul(Tiling):
    kind, axes = "matmul kernel", ("m", "k", "n")

    def __init__(self, work: KernelWork, sizes: Tile, present: Tile, widths: Tile, fixed: int | None) -> None:
        """`widths` are the bits of the operands and the result. Groups divide the `fixed` axis unevenly."""
        self.sizes, self.present = sizes, present
        self._work, self._widths, self._fixed = work, widths, fixed

    @staticmethod
    def recognised(kernel: CountedKernel) -> _Matmul | None:
        """One product a step, of a block of each of two operands, into a block of the one result."""
        call, work = kernel.call, kernel.work
        blocked = [
            (number, array.dims, buffer)
            for number, (array, buffer) in enumerate(zip(call.arrays, call.kernel.buffers, strict=False))
            if buffer.space == "vmem" and len(array.dims) >= 2 and min(buffer.dims[-2:]) > 1
        ]
        operands = [each for each in blocked if each[0] < call.inputs][:2]
        results = [each for each in blocked if each[0] >= call.inputs]
        if work.transcendentals or len(operands) != 2 or len(results) != 1:
            return None
        (_, left, lhs), (_, right, rhs), (_, out, result) = *operands, results[0]
        m, n = result.dims[-2:]
        across = -1 if (left[-2], lhs.dims[-2]) == (out[-2], m) else -2
        k = lhs.dims[across]
        if sorted(lhs.dims[-2:]) != sorted((m, k)) or sorted(rhs.dims[-2:]) != sorted((k, n)):
            return None
        fixed = 0 if len(right) > len(out) else 1 if len(out) > len(left) else None
        return _Matmul(
            work, (out[-2], left[across], out[-1]), (m, k, n), (lhs.bits, rhs.bits, result.bits), fixed
        )

    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]:
        return itertools.product(
            *(
                {now} if axis == self._fixed else {now, *_divisors(size, _LARGEST_BLOCK)}
                for axis, (size, now) in enumerate(zip(self.sizes, self.present, strict=True))
            )
        )

    def _counts(self, tile: Tile) -> Tile:
        return tuple(-(-size // block) for size, block in zip(self.sizes, tile, strict=True))

    def _block_bytes(self, tile: Tile) -> Tile:
        m, k, n = tile
        return tuple(
            count * bits // 8 for count, bits in zip((m * k, k * n, m * n), self._widths, strict=True)
        )

    def _traffic(self, tile: Tile) -> float:
        """With the contraction innermost. A block that the next step reads too isn't fetched again."""
        (rows, depth, columns), (lhs, rhs, out) = self._counts(tile), self._block_bytes(tile)
        steps = rows * depth * columns
        return (
            lhs * (steps if depth > 1 else rows)
            + rhs * (steps if depth * columns > 1 else 1)
            + out * rows * columns
        )

    def _vmem_bytes(self, tile: Tile) -> int:
        return 2 * sum(self._block_bytes(tile)) + 2 * _F32_BYTES * tile[0] * tile[2]

    def work(self, tile: Tile) -> KernelWork:
        work, (m, k, n) = self._work, tile
        steps = math.prod(self._counts(tile)) / math.prod(self._counts(self.present))
        lhs, rhs, out = self._block_bytes(tile)
        whole = sum(matmul.flops for matmul in work.matmuls) / (2 * math.prod(self.present))
        # Besides its matmul, a step adds to the f32 sum and may mask or convert its operands.
        vector = (
            steps * (m * n + m * k + k * n) / sum(a * b for a, b in itertools.combinations(self.present, 2))
        )
        return replace(
            work,
            matmuls=(replace(work.matmuls[0], m=m, k=k, n=n, count=whole * steps),),
            vector_ops=work.vector_ops * vector,
            cross_lane_elements=work.cross_lane_elements * vector,
            hbm_bytes=work.hbm_bytes * self._traffic(tile) / self._traffic(self.present),
            first_block_bytes=lhs + rhs,
            last_block_bytes=out,
            steps=work.steps * steps,
            vmem_bytes=self._vmem_bytes(tile),
        )
