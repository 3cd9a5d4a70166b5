"""A matmul as a double-buffered pipeline of tiles through VMEM, and the search for the best tiles.

While one tile is computed the next is fetched, so the steady state runs at the slower of the
two. The first fetch (fill) and the last write (drain) overlap nothing. Smaller tiles fill
sooner, but read their operands more often.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hlotool.costmodel.cost import Tiles
from hlotool.costmodel.layouts import LANES, SUBLANES
from hlotool.hlo.shape import round_up

_ACCUMULATOR_BYTES = 4
_RESERVED_BYTES = 1 << 20  # the compiler's own tiles leave about this much of the limit unused
_SPLITS_PER_DOUBLING = 3
_LARGEST_TILE_SIDE = 1 << 17


@dataclass(frozen=True, slots=True)
class Stream:
    """One pass over a matmul's operand, or over its result and what is fused to that."""

    staged_bytes: float
    """What passes through the pipeline's buffers: all that isn't in VMEM already."""
    memory_seconds: float
    vector_seconds: float


@dataclass(frozen=True, slots=True)
class StreamedMatmul:
    batch: int
    m: int
    n: int
    k: int
    lhs: Stream
    rhs: Stream
    out: Stream
    mxu_seconds: float
    accumulate_seconds: float
    """To add one round of partial sums to the whole result."""
    side: int
    cores: int
    tile_seconds: float
    overlap_loss: float
    vector_overlap_loss: float
    dma_overlap_loss: float


@dataclass(frozen=True, slots=True)
class TiledRun:
    tiles: Tiles
    seconds: float
    lhs_reads: float
    rhs_reads: float
    memory_seconds: float
    vector_seconds: float


def overlapped(a: Any, b: Any, loss: float) -> Any:
    """Two activities side by side: the longer, and the part of the shorter that gets in its way."""
    return (a + b + abs(a - b)) / 2 + loss * (a + b - abs(a - b)) / 2


def held_up(memory: Any, vector: Any, loss: float) -> Any:
    """DMAs beside vector work, whose loads and stores compete with them for VMEM."""
    return memory + loss * (memory + vector - abs(memory - vector)) / 2


def least_vmem_bytes(p: StreamedMatmul) -> int:
    smallest = (min(size, LANES) for size in (p.m, p.n, p.k))
    return int(_vmem_bytes(p, 1, *smallest))


@lru_cache(maxsize=1 << 14)
def fastest_run(p: StreamedMatmul, vmem_limit: int) -> TiledRun:
    """The fastest tiles that fit, or the smallest if none do."""
    b, m, n, k = np.ix_(
        _batch_sizes(p.batch, max(p.m * p.n, p.m * p.k, p.k * p.n)),
        _tile_sizes(p.m, LANES),
        _tile_sizes(p.n, p.side),
        _tile_sizes(p.k, p.side),
    )
    vmem = _vmem_bytes(p, b, m, n, k)
    seconds = np.where(
        vmem <= max(vmem_limit - _RESERVED_BYTES, vmem.min()), _time_tiles(p, b, m, n, k)[0], np.inf
    )
    best = np.unravel_index(seconds.argmin(), seconds.shape)
    return run_with(p, *(int(sizes.ravel()[i]) for sizes, i in zip((b, m, n, k), best, strict=True)))


def run_with(
    p: StreamedMatmul, batch: int, m: int, n: int, k: int, *, from_compiler: bool = False
) -> TiledRun:
    seconds, lhs_reads, rhs_reads, memory, vector, steps = map(float, _time_tiles(p, batch, m, n, k))
    tiles = Tiles(m, n, k, int(steps), int(_vmem_bytes(p, batch, m, n, k)), from_compiler)
    return TiledRun(tiles, seconds, lhs_reads, rhs_reads, memory, vector)


@lru_cache(maxsize=4096)
def _tile_sizes(size: int, multiple: int) -> Any:
    count = int(math.log2(max(size / multiple, 1)) * _SPLITS_PER_DOUBLING) + 2
    splits = {round(2 ** (i / _SPLITS_PER_DOUBLING)) for i in range(count + 1)}
    sizes = {min(round_up(-(-size // parts), multiple), size, _LARGEST_TILE_SIDE) for parts in splits}
    return np.array(sorted(sizes), dtype=float)


def _batch_sizes(batch: int, matrix_elements: int) -> Any:
    """Small matrices go several to a tile."""
    most = min(batch, max((1 << 22) // max(matrix_elements, SUBLANES * LANES), 1))
    return np.array(sorted({1, max(most // 16, 1), max(most // 4, 1), most}), dtype=float)


def _vmem_bytes(p: StreamedMatmul, b: Any, m: Any, n: Any, k: Any) -> Any:
    b, m_part, n_part, k_part = b / p.batch, m / p.m, n / p.n, k / p.k
    parts = (p.lhs, b * m_part * k_part), (p.rhs, b * n_part * k_part), (p.out, b * m_part * n_part)
    # Two buffers each, but one is enough for what comes in a single tile.
    staged = sum(stream.staged_bytes * part * (1 + (part < 1)) for stream, part in parts)
    return staged + _ACCUMULATOR_BYTES * m * n


def _time_tiles(p: StreamedMatmul, b: Any, m: Any, n: Any, k: Any) -> tuple[Any, ...]:
    """Works on single tile sizes and on arrays of them alike."""
    along_b, along_m, along_n, along_k = (np.ceil(x) for x in (p.batch / b, p.m / m, p.n / n, p.k / k))
    # With all of k in one tile, the operand of the outer loop stays put while the other streams by.
    whole_k = along_k == 1
    lhs_again, rhs_again = (along_n - 1) * p.lhs.memory_seconds, (along_m - 1) * p.rhs.memory_seconds
    keeps_lhs = whole_k & ((lhs_again > rhs_again) | (along_m == 1))
    keeps_rhs = whole_k & (~keeps_lhs | (along_n == 1))
    lhs_reads, rhs_reads = np.where(keeps_lhs, 1, along_n), np.where(keeps_rhs, 1, along_m)
    memory = lhs_reads * p.lhs.memory_seconds + rhs_reads * p.rhs.memory_seconds + p.out.memory_seconds
    # What stays put is the fusion's input, so a prologue is computed again in every step.
    vector = along_n * p.lhs.vector_seconds + along_m * p.rhs.vector_seconds + p.out.vector_seconds
    vector = vector + (along_k - 1) * p.accumulate_seconds
    steps = along_b * along_m * along_n * along_k
    compute = overlapped(p.mxu_seconds, vector, p.vector_overlap_loss)
    fill = (p.lhs.memory_seconds / along_m + p.rhs.memory_seconds / along_n) / along_k
    drain = p.out.memory_seconds / (along_m * along_n)
    ends = np.minimum((fill + drain) * p.cores / along_b, memory)
    moving = held_up(memory - ends, vector, p.dma_overlap_loss)
    steady = overlapped(compute + steps * p.tile_seconds / p.cores, moving, p.overlap_loss)
    return ends + steady, lhs_reads, rhs_reads, memory, vector, steps
