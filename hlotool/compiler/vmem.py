"""Keeps results in spare VMEM between ops, and fetches operands into it ahead of their use.

A loop's carries get the room first, then the results that are soonest done with. An operand is prefetched
if the HBM bandwidth that earlier ops leave idle hides enough of the copy. A chip with CMEM uses that instead.

Evidence: the `S(1)` and `S(3)` arrays of the compiled samples and steps. They are whole arrays, never the
part of a stack that a loop slices out, and their copies start in the loop that uses them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hlotool.analysis.aliasing import written_operands
from hlotool.analysis.asynchronous import done_of
from hlotool.costmodel.cost import FREE, OpCost
from hlotool.costmodel.layouts import CMEM, HBM, VMEM
from hlotool.costmodel.timeline import Timeline
from hlotool.hlo import Builder, Computation, Instruction, Layout, Module, Shape, opcodes
from hlotool.machine.machine import Machine
from hlotool.rewrite.base import PassContext

_LEAST_FETCHED_BYTES = 1 << 15  # a DMA of less costs as much as the op's own would
_FURTHEST_AHEAD = 400  # instructions
_NEGLIGIBLE_SECONDS = 1e-12


def run(module: Module, context: PassContext) -> list[str]:
    machine = context.machine
    if machine.chip.cmem_bytes or machine.spare_vmem_bytes > 0:
        for timeline, repeats in _each(context.cost.timeline(module.entry), 1, set()):
            placement = _Placement(timeline, machine)
            if repeats > 1:
                placement.keep_carries()
            placement.keep_results()
            placement.prefetch_operands()
    return []


def _each(timeline: Timeline, repeats: int, seen: set[Computation]) -> Iterator[tuple[Timeline, int]]:
    seen.add(timeline.computation)
    yield timeline, repeats
    for span in timeline.spans:
        if span.body and span.body.computation not in seen:
            yield from _each(span.body, span.repeats, seen)


class _Placement:
    """For one computation. Its lists have an entry for each instruction, in the order of the schedule."""

    def __init__(self, timeline: Timeline, machine: Machine) -> None:
        self._computation, self._rate = timeline.computation, machine.hbm_rate
        self._order = self._computation.instructions
        self._place = {instruction: n for n, instruction in enumerate(self._order)}
        cmem = machine.chip.cmem_bytes // machine.devices_per_chip
        self._space, room = (CMEM, cmem) if cmem else (VMEM, machine.spare_vmem_bytes)
        self._room = np.full(len(self._order), room)
        self._hbm = [0.0] * len(self._order)
        self._floor = [0.0] * len(self._order)
        """How long each would take if HBM were no limit."""
        self._queued = [False] * len(self._order)
        """Whether a prefetch is under way, behind which another would have to wait."""
        self._ops: dict[Instruction, OpCost] = {}
        """Those that can work in VMEM. A kernel moves its own blocks."""
        for span in timeline.spans:
            op, cost = span.instruction, span.cost
            if span.body:
                self._room[self._place[op]] = 0  # a loop has it all to itself
            elif span.lane == "wait":
                waiter = done_of(op) if cost.phase else op
                self._floor[self._place[waiter or op]] += span.seconds
            elif span.lane == "tensorcore":
                self._hbm[self._place[op]] = cost.hbm_seconds
                self._floor[self._place[op]] = (
                    max(cost.mxu_seconds, cost.vpu_seconds) + machine.chip.op_seconds
                )
            if span.lane in ("tensorcore", "wait") and not cost.is_kernel and not cost.phase:
                self._ops[op] = cost

    def keep_carries(self) -> None:
        """What a loop reads whole in every trip. Its copies before and after the loop count as hidden."""
        root, state = self._computation.root, self._computation.parameters[0]
        if root.opcode != "tuple" or any(user.opcode != "get-tuple-element" for user in state.users):
            return
        for old in sorted(filter(_is_movable, state.users), key=lambda old: old.shape.size_bytes):
            new, size = root.operands[old.integer("index")], old.shape.size_bytes
            while new.opcode == "bitcast":
                new = new.operands[0]
            readers = [reader for reader in _readers(old) if reader is not root]
            needed = size if new is old else 2 * size
            if not readers or self._room.min() < needed or not all(map(self._can_use, readers)):
                continue
            if any(0 < self._ops.get(r, FREE).hbm_seconds * self._rate < size for r in readers):
                continue
            self._room -= needed
            for array in filter(_is_movable, dict.fromkeys([old, new])):
                self._move(array)
            for op in (*readers, new):
                self._relieve(self._place[op], size)

    def _can_use(self, op: Instruction) -> bool:
        return op in self._ops or opcodes.synchronous(op.opcode) in opcodes.COLLECTIVE

    def keep_results(self) -> None:
        elapsed = np.cumsum(np.maximum(self._hbm, self._floor))
        candidates = []
        for array, maker in self._results():
            readers = list(_readers(array))
            if readers and all(
                self._can_use(reader) and not _overwrites(reader, array) for reader in readers
            ):
                places = [self._place[op] for op in (maker, *readers)]
                candidates.append(((elapsed[max(places)] - elapsed[places[0]]) / len(places), array, places))
        for _, array, places in sorted(candidates, key=lambda candidate: candidate[0]):
            size, room = array.shape.size_bytes, self._room[places[0] : max(places) + 1]
            if room.min() >= size:
                room -= size
                self._move(array)
                for place in places:
                    self._relieve(place, size)

    def _results(self) -> Iterator[tuple[Instruction, Instruction]]:
        for op in filter(self._can_use, self._order):
            if not op.shape.is_tuple:
                arrays = [op]
            else:
                arrays = list(op.users) if all(u.opcode == "get-tuple-element" for u in op.users) else []
            arrays = list(filter(_is_movable, arrays))
            if arrays and not op.is_root and not written_operands(op):
                yield from ((array, op) for array in arrays)

    def _move(self, array: Instruction) -> None:
        array.shape = _placed(array.shape, self._space)
        if array.opcode == "get-tuple-element":
            whole, index = array.operands[0], array.integer("index")
            parts = (array.shape if n == index else part for n, part in enumerate(whole.shape.elements))
            whole.shape = Shape.tuple_of(parts)
        for user in array.users:
            if _is_movable(user) and (user.opcode == "bitcast" or _overwrites(user, array)):
                self._move(user)

    def _relieve(self, place: int, size: int) -> None:
        self._hbm[place] = max(self._hbm[place] - size / self._rate, 0)

    def prefetch_operands(self) -> None:
        starts: dict[Instruction, list[Instruction]] = {}
        held: dict[Instruction, tuple[Instruction, int]] = {}
        uses: list[tuple[Instruction, Instruction, Instruction]] = []
        wanted = [(self._made(x), x, op) for op, cost in self._ops.items() for x in _read_whole(op, cost)]
        earliest = 0
        # Prefetches run one after another. Weights go first, since they can start at any time.
        for made, array, op in sorted(wanted, key=lambda each: each[0] >= 0):
            size, use = array.shape.size_bytes, self._place[op]
            done, start = held.get(array, (None, 0))
            if not done or self._room[start : use + 1].min() < size:
                first = earliest if made < 0 else made + 1
                start = self._hidden_start(size, op, first, may_queue=made < 0)
                if start == use:
                    continue
                earliest, done = start, self._fetch(array, op)
                starts.setdefault(self._order[start], []).append(done.operands[0])
                starts.setdefault(op, []).append(done)
            self._room[start : use + 1] -= size
            self._relieve(use, size)
            held[array] = done, use + 1
            uses.append((op, array, done))
        self._computation.reorder(i for old in self._order for i in (*starts.get(old, ()), old))
        # After an edit the computation moves each view to before its first user.
        for op, array, done in uses:
            op.set_operands(done if operand is array else operand for operand in op.operands)

    def _made(self, array: Instruction) -> int:
        while array.opcode in ("bitcast", "get-tuple-element"):
            array = array.operands[0]
        return -1 if array.opcode in ("constant", "parameter") else self._place[array]

    def _hidden_start(self, size: int, op: Instruction, first: int, *, may_queue: bool) -> int:
        """Takes idle HBM time for a copy and says where it starts, which is at `op` if it doesn't pay."""
        use = self._place[op]
        first = max(first, use - _FURTHEST_AHEAD)
        if (full := np.flatnonzero(self._room[first : use + 1] < size)).size:
            first += int(full[-1]) + 1
        left, taken = size / self._rate, dict[int, float]()
        for place in range(first, use):
            idle = self._floor[place] - self._hbm[place]
            if idle > _NEGLIGIBLE_SECONDS and (may_queue or taken or not self._queued[place]):
                taken[place] = min(idle, left)
                left -= taken[place]
                if left <= 0:
                    break
        passes = self._ops[op].hbm_bytes / sum(x.shape.size_bytes for x in (op, *op.operands))
        saved = min(max(passes, 1) * size / self._rate, max(self._hbm[use] - self._floor[use], 0))
        if not taken or left > saved:
            return use
        for place, seconds in taken.items():
            self._hbm[place] += seconds
        for place in range(min(taken), use if left else max(taken)):
            self._queued[place] = True
        return min(taken)

    def _fetch(self, array: Instruction, op: Instruction) -> Instruction:
        builder, near = Builder(self._computation, like=op), _placed(array.shape, self._space)
        start = builder.op("copy-start", array, shape=Shape.tuple_of([near, array.shape, Shape("u32")]))
        return builder.op("copy-done", start, shape=near)


def _is_movable(array: Instruction) -> bool:
    shape = array.shape
    return bool(shape.dims) and shape.memory_space == HBM


def _readers(array: Instruction) -> Iterator[Instruction]:
    """Through bitcasts, but for one that is the computation's result."""
    for user in array.users:
        yield from _readers(user) if user.opcode == "bitcast" and not user.is_root else [user]


def _overwrites(op: Instruction, array: Instruction) -> bool:
    for _, path in written_operands(op):
        target = op.operands[path[0] if path else 0]
        if target is array or (target.opcode == "bitcast" and target.operands[0] is array):
            return True
    return False


def _read_whole(op: Instruction, cost: OpCost) -> list[Instruction]:
    """The operands that are worth fetching, the smallest first."""
    arrays = filter(_is_movable, dict.fromkeys(op.operands) if cost.core_seconds else ())
    whole = [x for x in arrays if x.shape.size_bytes <= cost.hbm_bytes and not _overwrites(op, x)]
    whole = [x for x in whole if x.shape.size_bytes >= _LEAST_FETCHED_BYTES]
    return sorted(whole, key=lambda x: x.shape.size_bytes)


def _placed(shape: Shape, space: int) -> Shape:
    details = shape.layout.details if shape.layout else ""
    return replace(shape, layout=Layout(shape.minor_to_major, f"{details}S({space})"))
