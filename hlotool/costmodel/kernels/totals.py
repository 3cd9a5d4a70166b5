"""Turns the counts of a run into work, traffic and memory."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from hlotool.costmodel.kernels.call import Call, Inputs
from hlotool.costmodel.kernels.counting import Counts
from hlotool.costmodel.kernels.work import KernelWork, Steps
from hlotool.costmodel.layouts import LANES, SUBLANES
from hlotool.hlo.kernel import Buffer, Copy, Matmul
from hlotool.hlo.shape import round_up

_UNKNOWN_LOOP = (
    "a loop in the kernel runs as often as its data says, and is counted once (see --value, --custom-call)"
)
_ON_CHIP = ("vmem", "smem")
_GUESSES = {
    "guessed branch": "A branch of kernel {} depends on data: its costlier side is counted.",
    "unsized copy": "The size of a DMA in kernel {} depends on data: it is taken to fill its buffer.",
}


def total(call: Call, inputs: Inputs, counts: Counts) -> KernelWork:
    kernel, works = call.kernel, list(counts.of("work"))
    products: defaultdict[Matmul, float] = defaultdict(float)
    for work, runs in works:
        for matmul in work.matmuls:
            products[replace(matmul, count=1)] += matmul.count * runs
    matmuls = tuple(replace(matmul, count=count) for matmul, count in products.items())
    flops = sum(matmul.flops for matmul in matmuls)
    step = max("grid", "pipeline", key=lambda kind: sum(each.count for each in _steps(counts, kind)))
    steps = _steps(counts, step)
    reads, writes = _traffic(call, counts)
    notes = [note.format(kernel.name) for kind, note in _GUESSES.items() if counts[kind]]
    if counts.sampled:
        notes.append(f"The grid of kernel {kernel.name} is too large to walk: it is sampled.")
    remote = sum(_copied(call, counts, copy) for copy, _ in counts.of("copy") if copy.remote)
    if remote:
        notes.append(
            f"What kernel {kernel.name} sends to other devices is taken to use one link. No measurement "
            "checks that, and its waits count as the kernel's time, not as exposed collectives."
        )
    return KernelWork(
        matmuls=matmuls,
        matmul_flops=min(flops, inputs.useful_flops),
        vector_ops=sum(work.vector_ops * runs for work, runs in works),
        transcendentals=sum(work.transcendentals * runs for work, runs in works),
        cross_lane_elements=sum(work.cross_lane_elements * runs for work, runs in works),
        hbm_bytes=sum(size for size, _ in reads + writes),
        remote_bytes=remote,
        first_block_bytes=sum(size / moves for size, moves in reads),
        last_block_bytes=sum(size / moves for size, moves in writes),
        steps=sum(each.count for each in steps),
        active_steps=counts[f"active {step}"] or sum(each.count for each in steps),
        regions=tuple(works),
        step_kinds=steps,
        dmas=sum(moves for _, moves in counts.of("copy")),
        stalls=counts["stall"],
        stalled_bytes=counts["stalled bytes"],
        parallel=any(
            kind in ("parallel", "core_parallel") and size > 1
            for kind, size in zip(kernel.semantics, inputs.grid, strict=True)
        ),
        vmem_bytes=vmem_bytes(call),
        core=kernel.core,
        assumptions=(*call.assumptions, *inputs.assumptions, *notes),
        unmodelled=_UNKNOWN_LOOP if counts["unknown loop"] else None,
    )


def _steps(counts: Counts, wanted: str) -> tuple[Steps, ...]:
    return tuple(
        Steps(count, bool(multiplies), moved)
        for (kind, multiplies, moved), count in counts.steps.items()
        if kind == wanted and count
    )


_Moves = list[tuple[float, float]]  # for each array, the bytes moved and the number of moves


def _traffic(call: Call, counts: Counts) -> tuple[_Moves, _Moves]:
    """Reads and writes of HBM."""
    moved: defaultdict[tuple[bool, int], list[float]] = defaultdict(lambda: [0, 0])

    def add(number: int, size: float, moves: float, *, write: bool) -> None:
        if moves and (number >= len(call.arrays) or call.arrays[number].in_hbm):
            moved[write, number][0] += size
            moved[write, number][1] += moves

    buffers, fetches = call.kernel.buffers, dict(counts.of("block"))
    for number, buffer in enumerate(buffers[: len(call.arrays)]):
        if buffer.space in _ON_CHIP:
            moves = fetches.get(number, 0) if buffer.index_map else 1
            add(number, moves * _block_bytes(call, number), moves, write=number >= call.inputs)
    for copy, moves in counts.of("copy"):
        for number, write in ((copy.source, False), (copy.target, True)):
            if buffers[number].space == "hbm":
                padding = call.arrays[number].padding if number < len(call.arrays) else 1
                add(number, _copied(call, counts, copy) * padding, moves, write=write)
    reads, writes = ([(size, moves) for (w, _), (size, moves) in moved.items() if w == way] for way in (0, 1))
    return reads, writes


def _block_bytes(call: Call, number: int) -> float:
    """The mean, as stored: blocks at the edges are cut short, and narrow ones carry their padding."""
    array, buffer = call.arrays[number], call.kernel.buffers[number]
    if buffer.overlapping or len(array.dims) != len(buffer.dims):
        return math.prod(buffer.dims) * buffer.bits / 8 * array.padding
    blocks = math.prod(-(-size // max(block, 1)) for size, block in zip(array.dims, buffer.dims, strict=True))
    return array.stored_bytes / max(blocks, 1)


def _copied(call: Call, counts: Counts, copy: Copy) -> float:
    elements = dict(counts.of("copied elements")).get(copy, 0)
    if unsized := dict(counts.of("unsized copy")).get(copy):
        ends = (call.kernel.buffers[number].dims[-len(copy.dims) :] for number in (copy.source, copy.target))
        limits = min(ends, key=math.prod)
        elements += unsized * math.prod(
            size if isinstance(size, int) else limit
            for size, limit in zip(copy.dims[::-1], limits[::-1], strict=False)
        )
    return float(elements * copy.bits / 8)


def vmem_bytes(call: Call) -> int:
    """Blocks, scratch, and the most that is allocated at once. Not the registers that the compiler spills."""
    kernel = call.kernel
    sizes = [
        _tiled_bytes(buffer) * buffer.copies if buffer.space == "vmem" else 0 for buffer in kernel.buffers
    ]
    for number, array in enumerate(call.arrays):
        if array.in_vmem and array.dims == kernel.buffers[number].dims:
            sizes[number] = 0  # used where it lies
    allocated = max((sum(sizes[number] for number in scope) for scope in kernel.scopes), default=0)
    return sum(sizes[: kernel.arguments]) + allocated


def _tiled_bytes(buffer: Buffer) -> int:
    *outer, rows, columns = (1, 1, *buffer.dims)
    packed = max(32 // buffer.bits, 1)
    tile = min(max(SUBLANES, packed), max(1 << max(rows - 1, 0).bit_length(), packed))
    if len(buffer.dims) < 2:
        tile = 1
    return math.prod(outer) * round_up(rows, tile) * round_up(columns, LANES) * buffer.bits // 8
