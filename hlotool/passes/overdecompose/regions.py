"""Finds the batch: the dimension along which the most work can run as independent chunks.

HLO doesn't name its dimensions. Each dimension of each matmul and collective is followed through
the rules, forwards and backwards, as far as it goes, and the regions that result are ranked.
"""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from hlotool.hlo import Instruction, opcodes
from hlotool.passes.overdecompose.flow import Dataflow, is_remade
from hlotool.passes.overdecompose.split import RESULT, Chunking, Split, dims_of
from hlotool.rewrite import device_groups

Seed = tuple[Instruction, int, Split]

# Splitting these pays only if their first operand is in chunks already. Otherwise it would cut up,
# for instance, the whole stack of activations of which a scanned layer reads or writes one slot.
_ONLY_MOVE_DATA = frozenset(
    {"copy", "dynamic-slice", "dynamic-update-slice", "get-tuple-element", "opt-barrier", "reshape", "slice"}
)
# A model's width runs through all its layers, and each matmul starts a region that differs only there.
_MOST_VARIANTS = 4


@dataclass
class Region:
    """Instructions that run chunk by chunk along one dimension."""

    seed: Seed
    chunkings: dict[Instruction, Chunking] = field(default_factory=dict)
    refusals: dict[Instruction, str] = field(default_factory=dict)
    """The instructions at its edge that need a whole value or give one, and why."""

    @property
    def collectives(self) -> list[Instruction]:
        return [op for op in self.chunkings if op.opcode in opcodes.COLLECTIVE]


def find_regions(flow: Dataflow, chunks: int) -> list[Region]:
    """Regions that share no instruction, the best first."""
    candidates: list[tuple[list[int], int, Region]] = []
    arrivals = count()

    def offer(region: Region) -> None:
        heapq.heappush(candidates, ([-merit for merit in _rank(flow, region)], next(arrivals), region))

    for region in _candidates(flow, chunks):
        offer(region)
    chosen: list[Region] = []
    taken: set[Instruction] = set()
    while candidates:
        best = heapq.heappop(candidates)[2]
        if not taken.isdisjoint(best.chunkings):
            if best.seed[0] not in taken:
                offer(_grow(flow, best.seed, taken))
        elif _is_batch_work(flow, best, taken):
            chosen.append(best)
            taken.update(best.chunkings)
    return chosen


def _candidates(flow: Dataflow, chunks: int) -> Iterator[Region]:
    seen: set[tuple[Instruction, Chunking]] = set()
    crossings: Counter[tuple[Instruction, Split]] = Counter()
    for op, position, split in _seeds(flow, chunks):
        chunking = flow.chunking(op, position, split)
        if not isinstance(chunking, Chunking) or (op, chunking) in seen:
            continue
        if all(crossings[edge] < _MOST_VARIANTS for edge in _edges(flow, op, chunking)):
            region = _grow(flow, (op, position, split), set())
            seen.update(region.chunkings.items())
            crossings.update({edge for member in region.chunkings.items() for edge in _edges(flow, *member)})
            yield region


def _edges(flow: Dataflow, op: Instruction, chunking: Chunking) -> list[tuple[Instruction, Split]]:
    """The values by which a region spreads from it, each with its split."""
    values = (op, chunking.result), *zip(flow.sources(op), chunking.operands, strict=True)
    # One broadcast constant may serve unrelated work, so it says nothing about its other users.
    return [(value, part) for value, part in values if part is not None and not is_remade(value, part)]


def _seeds(flow: Dataflow, chunks: int) -> Iterator[Seed]:
    for op in (*flow.collectives, *flow.flops):
        for position in (0, RESULT) if op.opcode == "reduce-scatter" or op in flow.flops else (0,):
            dims = dims_of(op.shape if position == RESULT else op.operands[0].shape)
            for d, size in enumerate(dims if all(dims) else ()):
                is_exchanged = op.opcode == "all-to-all" and op.ints("dimensions") == (d,)
                blocks = len(device_groups(op)[0]) if is_exchanged else 1
                rows = size // blocks
                if rows >= chunks:  # the fewer the units, the more reshapes they pass through
                    yield op, position, Split(d, blocks, rows if rows % chunks else chunks)


def _grow(flow: Dataflow, seed: Seed, taken: set[Instruction]) -> Region:
    region = Region(seed)
    pending = deque([seed])
    offered: set[tuple[Instruction, Split]] = set()
    while pending:
        op, position, split = pending.popleft()
        if op in region.chunkings or op in taken:
            continue
        chunking = flow.chunking(op, position, split)
        if isinstance(chunking, str):
            if position != RESULT or op.opcode in opcodes.COLLECTIVE:
                region.refusals.setdefault(op, chunking)
            continue
        region.chunkings[op] = chunking
        for value, part in _edges(flow, op, chunking):
            if (value, part) not in offered:
                offered.add((value, part))
                pending.append((value, RESULT, part))
                pending.extend((reader, index, part) for reader, index in flow.readers[value])
    region.refusals = {op: why for op, why in region.refusals.items() if op not in region.chunkings}
    _drop_needless_moves(flow, region)
    return region


def _drop_needless_moves(flow: Dataflow, region: Region) -> None:
    chunkings = region.chunkings
    pending = [op for op in chunkings if op.opcode in _ONLY_MOVE_DATA]
    while pending:
        op = pending.pop()
        if op in chunkings and op.opcode in _ONLY_MOVE_DATA:
            source, wanted = flow.sources(op)[0], chunkings[op].operands[0]
            if wanted and not _arrives_split(region, source, wanted):
                del chunkings[op]
                pending.extend(reader for reader, _ in flow.readers[op])


def _arrives_split(region: Region, value: Instruction, wanted: Split) -> bool:
    return region.chunkings[value].result == wanted if value in region.chunkings else is_remade(value, wanted)


def _rank(flow: Dataflow, region: Region) -> tuple[int, ...]:
    """The batch carries the most matmul work without the chunks having to wait for one another.

    A model's width reaches as many matmuls as its batch, but half of them sum over it, and all
    that follows waits for the sum. A weight gradient sums over the batch, and nothing waits.
    """
    chunkings, members = region.chunkings, flow.mask(region.chunkings)
    flops = on_rows = stalled = elements = 0
    for op, chunking in chunkings.items():
        elements += op.shape.element_count
        if chunking.result is None and flow.reaches(op, members):
            stalled += op.shape.element_count
        elif op in flow.flops:
            flops += flow.flops[op]
            if chunking.operands[0] and chunking.result and op.opcode != "ragged-dot":  # its rows stay whole
                on_rows += flow.flops[op]
    collectives = sum(op.shape.element_count for op in region.collectives)
    # Without a matmul to go by, the batch is taken to come first, as it does by convention.
    position = 0 if flops else region.seed[2].dimension
    # A feed-forward layer's hidden dimension spans both matmuls, but neither their rows nor a collective.
    is_plausible = bool(on_rows or collectives)
    return is_plausible, flops, on_rows, collectives, -stalled, -position, elements


def _is_batch_work(flow: Dataflow, region: Region, taken: set[Instruction]) -> bool:
    """Whether it computes something, and does so before or after a collective."""
    if any(op in flow.flops for op in region.chunkings):
        members, collectives = flow.mask(region.chunkings), flow.mask(flow.collectives)
        follows = any(flow.reaches(collective, members) for collective in flow.collectives)
        return follows or any(flow.reaches(op, collectives) for op in region.chunkings)
    # A weight's gather or a gradient's reduction borders on the batch's region, and stays whole.
    neighbours = (other for op in region.chunkings for other in (*op.operands, *op.users))
    computes = any(op.opcode not in _ONLY_MOVE_DATA | opcodes.COLLECTIVE for op in region.chunkings)
    return computes and taken.isdisjoint(neighbours)
