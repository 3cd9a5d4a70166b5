"""What an attention kernel would do with other blocks, scaled from the count of its own."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from hlotool.costmodel.kernels import KernelWork
from hlotool.costmodel.kernels.masks import Blocking, Mask
from hlotool.costmodel.kernels.paged import Paged, paged_inputs, recognise_paged
from hlotool.costmodel.kernels.timing import KernelTiming
from hlotool.costmodel.layouts import LANES
from hlotool.hlo.kernel import Matmul, Work
from hlotool.machine.machine import Machine
from hlotool.tools.analyze.kernels import CountedKernel

Tile = tuple[int, ...]

F32_BYTES = 4
# Measured sweeps end here: beyond it the spills, which nothing counts, take back what is gained.
_LARGEST_ATTENTION_BLOCK = 2048
_MOST_PAGED_TOKENS = 4096


class Tiling(ABC):
    kind: str
    axes: tuple[str, ...]
    sizes: Tile
    present: Tile

    @abstractmethod
    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]: ...

    @abstractmethod
    def work(self, tile: Tile) -> KernelWork:
        """Only as far as it decides the time."""

    @abstractmethod
    def vmem_bytes(self, tile: Tile) -> int:
        """With an allowance for a step's f32 results."""

    def seconds(self, tile: Tile, machine: Machine) -> float:
        return KernelTiming(self.work(tile), machine).seconds(machine.chip)


def attention_tiling(kernel: CountedKernel) -> Tiling | None:
    if kernel.attention:
        return _Attention(kernel, *kernel.attention)
    paged = recognise_paged(kernel.call)
    return _Paged(kernel, paged) if paged else None


def divisors(size: int, high: int, unit: int = LANES) -> list[int]:
    return [block for block in range(unit, min(size, high) + 1, unit) if size % block == 0]


def _reblocked(work: KernelWork, blocks: float, area: float, streamed: tuple[int, int]) -> KernelWork:
    """`blocks` times as many, each `area` times as large. `streamed` is one side, as it is and would be.

    What multiplies no matrices starts or ends a row of blocks, and stays as it is.
    """

    def resized(matmul: Matmul) -> list[Matmul]:
        (old, new), count = streamed, matmul.count * area
        options = [replace(matmul, k=new)] * (matmul.k == old) + [replace(matmul, n=new)] * (matmul.n == old)
        shared = [replace(each, count=count * old / new / len(options)) for each in options]
        return shared or [replace(matmul, count=count)]

    def scaled(region: Work) -> Work:
        counts = region.vector_ops, region.transcendentals, region.cross_lane_elements
        matmuls = tuple(each for matmul in region.matmuls for each in resized(matmul))
        return Work(matmuls, *(round(count * area) for count in counts))

    return replace(
        work,
        regions=tuple((scaled(r), runs * blocks) if r.matmuls else (r, runs) for r, runs in work.regions),
        step_kinds=tuple(
            replace(steps, count=steps.count * (blocks if steps.multiplies else 1 / area))
            for steps in work.step_kinds
        ),
    )


class _Attention(Tiling):
    kind, axes = "attention kernel", ("q", "kv")

    def __init__(self, kernel: CountedKernel, blocking: Blocking, mask: Mask, holds_keys: bool) -> None:
        self.sizes = blocking.queries, blocking.keys
        self.present = blocking.query_block, blocking.key_block
        self._work, self._mask, self._streamed = kernel.work, mask, int(not holds_keys)
        self._blocks = self._visited(self.present)
        self._once = min(sum(a.stored_bytes for a in kernel.call.arrays if a.in_hbm), kernel.work.hbm_bytes)

    def _visited(self, tile: Tile) -> int:
        return len(Blocking(*self.sizes, *tile).blocks(self._mask))

    def _growth(self, tile: Tile) -> float:
        return max(new / old for new, old in zip(tile, self.present, strict=True))

    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]:
        def blocks(size: int, now: int) -> set[int]:
            least = LANES if must_shrink else min(now, 512)
            return {now, *(block for block in divisors(size, _LARGEST_ATTENTION_BLOCK) if block >= least)}

        return itertools.product(*map(blocks, self.sizes, self.present))

    def vmem_bytes(self, tile: Tile) -> int:
        return int(self._work.vmem_bytes * self._growth(tile)) + F32_BYTES * math.prod(tile)

    def work(self, tile: Tile) -> KernelWork:
        work, growth = self._work, self._growth(tile)
        blocks, area = self._visited(tile) / self._blocks, math.prod(tile) / math.prod(self.present)
        old, new = self.present[self._streamed], tile[self._streamed]
        return replace(
            _reblocked(work, blocks, area, (old, new)),
            hbm_bytes=self._once + (work.hbm_bytes - self._once) * blocks * new / old,
            first_block_bytes=work.first_block_bytes * growth,
            last_block_bytes=work.last_block_bytes * growth,
        )


class _Paged(Tiling):
    """A sequence's last block is read and computed whole."""

    kind, axes = "paged attention kernel", ("pages",)

    def __init__(self, kernel: CountedKernel, paged: Paged) -> None:
        self.sizes, self.present = (paged.row,), (paged.block,)
        inputs = paged_inputs(kernel.call, kernel.known.values.get("lengths"))
        assert inputs is not None
        self._work, self._page, self._lengths = kernel.work, paged.page, inputs.tables[0]

    def _blocks(self, tile: Tile) -> int:
        return max(sum(-(-length // (tile[0] * self._page)) for length in self._lengths), 1)

    def candidates(self, *, must_shrink: bool = False) -> Iterator[Tile]:
        pages = divisors(self.sizes[0], max(_MOST_PAGED_TOKENS // self._page, 1), 1)
        return itertools.product({*self.present, *(n for n in pages if n * self._page % LANES == 0)})

    def vmem_bytes(self, tile: Tile) -> int:
        rows = max(matmul.m for matmul in self._work.matmuls)
        return self._work.vmem_bytes * tile[0] // self.present[0] + F32_BYTES * rows * tile[0] * self._page

    def work(self, tile: Tile) -> KernelWork:
        work, old, new = self._work, self.present[0] * self._page, tile[0] * self._page
        blocks = self._blocks(tile) / self._blocks(self.present)
        tokens = blocks * new / old
        return replace(
            _reblocked(work, blocks, new / old, (old, new)),
            hbm_bytes=work.hbm_bytes * tokens,
            dmas=work.dmas * tokens,
        )
