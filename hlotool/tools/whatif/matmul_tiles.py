"""What a plain or grouped matmul kernel would do with other blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from hlotool.costmodel import mxu
from hlotool.costmodel.kernels import KernelWork
from hlotool.costmodel.kernels.grouped import Grouped, local_offsets, recognise_grouped, tile_visits
from hlotool.costmodel.kernels.work import Steps
from hlotool.costmodel.layouts import LANES
from hlotool.hlo.kernel import Matmul, Work
from hlotool.hlo.shape import dtype_bits, round_up
from hlotool.tools.analyze.kernels import CountedKernel
from hlotool.tools.whatif.kernel_tiles import F32_BYTES, Tile, Tiling, divisors

_LARGEST_BLOCK = 4096
_LARGEST_WEIGHT_BLOCK = 8192  # a group's matrix is read once only if a block spans its depth
_MOST_PARTS = 8


def matmul_tiling(kernel: CountedKernel) -> Tiling | None:
    grouped = recognise_grouped(kernel.call)
    return _Grouped.recognised(kernel, grouped) if grouped else _Matmul.recognised(kernel)


def tiling_as_kernel(matmul: mxu.Matmul) -> Tiling:
    """For a matmul that isn't a kernel yet, starting from one block that holds all of it."""
    m, k, n = sizes = matmul.m, math.ceil(matmul.k), matmul.n
    lhs, rhs = dtype_bits(matmul.lhs_dtype), dtype_bits(matmul.rhs_dtype)
    product = Matmul(m, k, n, matmul.lhs_dtype, matmul.rhs_dtype, count=matmul.batch)
    return _Matmul(KernelWork(matmuls=(product,), parallel=True), sizes, sizes, (lhs, rhs, max(lhs, rhs, 16)))


class _Matmul(Tiling):
    kind, axes = "matmul kernel", ("m", "k", "n")

    def __init__(self, work: KernelWork, sizes: Tile, present: Tile, widths: Tile) -> None:
        """`widths` are the bits of the m by k, the k by n and the m by n array."""
        self.sizes, self.present, self._work, self._widths = sizes, present, work, widths
        products = sum(matmul.flops for matmul in work.matmuls) / (2 * math.prod(present))
        self._batch = products / sum(steps.count for steps in self._steps(present))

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
        (_, left, lhs), (_, _, rhs), (_, out, result) = *operands, results[0]
        m, n = result.dims[-2:]
        across = -1 if (left[-2], lhs.dims[-2]) == (out[-2], m) else -2
        k = lhs.dims[across]
        if sorted(lhs.dims[-2:]) != sorted((m, k)) or sorted(rhs.dims[-2:]) != sorted((k, n)):
            return None
        return _Matmul(work, (out[-2], left[across], out[-1]), (m, k, n), (lhs.bits, rhs.bits, result.bits))

    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]:
        sides = zip(self.sizes, self.present, strict=True)
        return itertools.product(*({now, *divisors(size, _LARGEST_BLOCK)} for size, now in sides))

    def vmem_bytes(self, tile: Tile) -> int:
        m, _, n = self._product(tile)
        return int(2 * sum(self._block_bytes(tile))) + 2 * F32_BYTES * m * n

    def work(self, tile: Tile) -> KernelWork:
        work, kinds = self._work, self._steps(tile)
        kinds = [replace(each, count=each.count * self._batch) for each in kinds if each.count]
        (m, k, n), steps = self._product(tile), sum(each.count for each in kinds)
        # Besides its matmul, a step adds to the f32 sum. It may mask or convert its operands and its result.
        (sums, *before), (_, *after) = self._elements(self.present), self._elements(tile)
        operands, results = (new / old for new, old in zip(after, before, strict=True))
        beside = max(sum(r.vector_ops * runs for r, runs in work.regions if r.matmuls) - sums, 0)
        masks = beside * (results if self._masks_results else operands)
        product = replace(work.matmuls[0], m=m, k=k, n=n, count=1)
        step = Work(
            (product,), m * n + int(masks / steps), 0, int(work.cross_lane_elements * operands / steps)
        )
        lhs, rhs, out = self._block_bytes(tile)
        return replace(
            work,
            regions=((step, steps), *((r, runs * results) for r, runs in work.regions if not r.matmuls)),
            step_kinds=tuple(kinds),
            hbm_bytes=sum(each.count * each.traffic for each in kinds),
            first_block_bytes=lhs + rhs,
            last_block_bytes=out,
            dmas=work.dmas / work.steps * steps,
        )

    @property
    def _masks_results(self) -> bool:
        return False

    def _product(self, tile: Tile) -> Tile:
        return tile

    def _finished(self, tile: Tile) -> float:
        """How often a block of the result is completed."""
        rows, _, columns = self._counts(tile)
        return rows * columns

    def _elements(self, tile: Tile) -> tuple[float, float, float]:
        """Added to the sums, in the steps' operands, and in completed results."""
        (m, k, n), steps = self._product(tile), self._batch * sum(each.count for each in self._steps(tile))
        return steps * m * n, steps * k * (m + n), self._finished(tile) * m * n

    def _counts(self, tile: Tile) -> Tile:
        return tuple(-(-size // block) for size, block in zip(self.sizes, tile, strict=True))

    def _block_bytes(self, tile: Tile) -> tuple[float, ...]:
        m, k, n = (size / count for size, count in zip(self.sizes, self._counts(tile), strict=True))
        return tuple(area * bits / 8 for area, bits in zip((m * k, k * n, m * n), self._widths, strict=True))

    def _steps(self, tile: Tile) -> list[Steps]:
        """With the contraction innermost. A block that the next step reads too isn't fetched again."""
        (rows, depth, columns), (lhs, rhs, out) = self._counts(tile), self._block_bytes(tile)
        if depth > 1:
            return _accumulating(rows * depth * columns, rows * columns, lhs + rhs, out)
        return _accumulating(rows * columns, rows, out + (rhs if columns > 1 else rhs / rows), lhs)


def _accumulating(steps: int, some: int, each: float, more: float) -> list[Steps]:
    return [Steps(steps - some, True, each), Steps(some, True, each + more)]


class _Grouped(_Matmul):
    """Its axes are those of megablox's `tiling`: m is the rows, also where `tgmm` sums over them."""

    def __init__(self, kernel: CountedKernel, grouped: Grouped, sizes: Tile, present: Tile, widths: Tile):
        self._kernel, self._grouped = kernel, grouped
        self._visits: dict[int, Tile] = {}
        super().__init__(kernel.work, sizes, present, widths)

    @staticmethod
    def recognised(kernel: CountedKernel, grouped: Grouped) -> _Grouped | None:  # type: ignore[override]
        """A kernel that is given only the sizes has tiles of its own choosing."""
        call, work, product = kernel.call, kernel.work, kernel.work.matmuls[0]
        lhs, result = grouped.last + 1, call.inputs
        if grouped.tiles is None or len(call.arrays) <= result:
            return None
        sizes = grouped.rows, call.arrays[lhs].dims[-1], call.arrays[result].dims[-1]
        flops = sum(matmul.flops for matmul in work.matmuls) / work.active_steps
        present = grouped.tile, round(flops / (2 * grouped.tile * product.n)), product.n
        bits = dtype_bits(product.lhs_dtype), dtype_bits(product.rhs_dtype), call.kernel.buffers[result].bits
        widths = (bits[0], bits[2], bits[1]) if grouped.is_transposed else bits
        return _Grouped(kernel, grouped, sizes, present, widths)

    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]:
        def blocks(size: int, now: int) -> set[int]:
            """The last may be partly empty."""
            even = (round_up(-(-size // parts), LANES) for parts in range(1, _MOST_PARTS + 1))
            return {now, *(b for b in (*even, *divisors(size, 1024)) if b <= _LARGEST_WEIGHT_BLOCK)}

        rows = {self.present[0], *divisors(self.sizes[0], 2048)}
        return itertools.product(rows, *map(blocks, self.sizes[1:], self.present[1:]))

    @property
    def _masks_results(self) -> bool:
        return not self._grouped.is_transposed

    def _product(self, tile: Tile) -> Tile:
        return (tile[1], tile[0], tile[2]) if self._grouped.is_transposed else tile

    def _visited(self, rows: int) -> Tile:
        """The pairs of a group and a tile of rows, the groups among them, and the tiles."""
        if rows not in self._visits:
            known, grouped = self._kernel.known, replace(self._grouped, tiles=-(-self.sizes[0] // rows))
            offsets, _ = local_offsets(self._kernel.call, grouped, known.group_imbalance, known.sizes)
            visits = tile_visits(offsets[: grouped.local + 1], rows, empty_too=grouped.is_transposed)
            self._visits[rows] = len(visits), *(len(set(each)) for each in zip(*visits, strict=True))
        return self._visits[rows]

    def _finished(self, tile: Tile) -> float:
        (visits, groups, _), (_, depth, columns) = self._visited(tile[0]), self._counts(tile)
        return columns * (groups * depth if self._grouped.is_transposed else visits)

    def _steps(self, tile: Tile) -> list[Steps]:
        (visits, groups, tiles), (_, depth, columns) = self._visited(tile[0]), self._counts(tile)
        lhs, weights, out = self._block_bytes(tile)
        if depth > 1 and not self._grouped.is_transposed:
            return _accumulating(visits * depth * columns, tiles * columns, lhs + weights, out)
        both = max(groups + tiles - visits, 0)  # a new group starts on a tile's edge
        moves = (tiles - both, lhs + out), (groups - both, weights), (both, lhs + out + weights)
        return [Steps(count * depth * columns, True, size) for count, size in moves]
