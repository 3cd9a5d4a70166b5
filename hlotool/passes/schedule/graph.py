"""A computation as the scheduler sees it: numbered nodes with their edges, durations and buffers."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from hlotool.analysis.asynchronous import done_of
from hlotool.hlo import Computation, Instruction, opcodes
from hlotool.passes.schedule.buffers import Buffers
from hlotool.passes.schedule.queries import FREE, ModuleQueries, is_heavy

Order = list[int]

_INSTANT = 1e-4  # of a node's time, so that it still has a place on the clock
_LONGEST_PREPARATION = 12  # instructions between a parameter and something still thought of as an input


@dataclass(frozen=True, slots=True)
class Transfer:
    start: int
    done: int
    seconds: float
    links: tuple[Hashable, ...]
    """Empty for one that a compiler placed: a prefetch, a host transfer, work on a SparseCore."""
    distance: float
    """The compute between its two ends, as they stood."""


class Graph:
    """Nodes are numbered in the order in which the instructions stood."""

    def __init__(self, computation: Computation, queries: ModuleQueries) -> None:
        self.computation = computation
        self.instructions = computation.instructions
        self.size = len(self.instructions)
        number = {instruction: n for n, instruction in enumerate(self.instructions)}
        self.is_free = [instruction.opcode in FREE for instruction in self.instructions]
        self.buffers = Buffers(computation, number, queries)
        self.before = [
            list({number[other]: None for other in instruction.operands + instruction.control_predecessors})
            for instruction in self.instructions
        ]
        self.is_input = self._inputs()
        effects = [n for n, instruction in enumerate(self.instructions) if queries.has_effect(instruction)]
        for first, second in (*itertools.pairwise(effects), *self.buffers.hazards):
            self.before[second].append(first)
        self.after: list[list[int]] = [[] for _ in range(self.size)]
        for node, needs in enumerate(self.before):
            for needed in needs:
                self.after[needed].append(node)
        self.seconds = [queries.busy_seconds(instruction) for instruction in self.instructions]
        """Each node's time, as far as a collective can use it."""
        self._unusable = dict.fromkeys(self._pausing(queries), 0.0)
        for node in self._unusable:
            self._set_seconds(node, self.seconds[node])
        self.starts = {transfer.start: transfer for transfer in self._transfers(number, queries)}
        self.dones = {transfer.done: transfer for transfer in self.starts.values()}
        self.movable = [transfer for transfer in self.starts.values() if transfer.links]
        self.blocking = {
            n: links
            for n, instruction in enumerate(self.instructions if self.movable else ())
            if self.seconds[n] and n not in self.starts and (links := queries.links(instruction))
        }
        self.fences = {
            n for n, instruction in enumerate(self.instructions) if queries.policy.is_fence(instruction)
        }

    def read_callees(self, queries: ModuleQueries) -> None:
        """Takes up the time and memory of its loops, calls and branches as they are now ordered."""
        for node, instruction in enumerate(self.instructions):
            if instruction.opcode in opcodes.CONTROL_FLOW:
                self._set_seconds(node, queries.busy_seconds(instruction))
                self.buffers.inner[node] = queries.inner_bytes(instruction)

    def _pausing(self, queries: ModuleQueries) -> list[int]:
        """Where the TensorCore drives most transfers, they stand still during kernels and control flow."""
        costs = [queries.cost(instruction) for instruction in self.instructions]
        started = [
            cost.transfer
            for instruction, cost in zip(self.instructions, costs, strict=True)
            if cost.phase and cost.transfer and queries.links(instruction)
        ]
        if sum(transfer.seconds * (1 if transfer.driver == "fused" else -1) for transfer in started) <= 0:
            return []
        return [
            node
            for node, instruction in enumerate(self.instructions)
            if costs[node].is_kernel or instruction.opcode in opcodes.CONTROL_FLOW
        ]

    def _set_seconds(self, node: int, seconds: float) -> None:
        self.seconds[node] = seconds * _INSTANT if node in self._unusable else seconds
        if node in self._unusable:
            self._unusable[node] = seconds - self.seconds[node]

    def _transfers(self, number: dict[Instruction, int], queries: ModuleQueries) -> list[Transfer]:
        clock = list(itertools.accumulate(self.seconds))
        transfers = []
        for start, instruction in enumerate(self.instructions):
            if opcodes.is_async_start(instruction.opcode) and (end := done_of(instruction)):
                done = number[end]
                seconds, distance = queries.cost(instruction).seconds, clock[done] - clock[start]
                links = queries.links(instruction)
                seconds = seconds if links else min(seconds, distance)
                transfers.append(Transfer(start, done, seconds, links, distance))
        return transfers

    def _inputs(self) -> list[bool]:
        """Which nodes are a few light steps from parameters and constants: casts, masks, weight gathers."""
        steps: list[int] = []
        for node, instruction in enumerate(self.instructions):
            taken = max((steps[needed] for needed in self.before[node]), default=0) + (not self.is_free[node])
            steps.append(
                taken if taken > _LONGEST_PREPARATION or not is_heavy(instruction) else self.size + 99
            )
        return [taken <= _LONGEST_PREPARATION for taken in steps]

    def replay(self, order: Sequence[int]) -> tuple[float, dict[int, float]]:
        """The seconds that an order takes, and for how long it waits at each done."""
        now, waits = 0.0, {}
        finish: dict[int, float] = {}
        idle_at: dict[Hashable, float] = {}
        for node in order:
            if transfer := self.starts.get(node):
                begins = max([now, *(idle_at.get(link, 0.0) for link in transfer.links)])
                finish[transfer.done] = begins + transfer.seconds
                idle_at.update(dict.fromkeys(transfer.links, finish[transfer.done]))
            elif node in finish:
                if finish[node] > now:
                    waits[node], now = finish[node] - now, finish[node]
            elif node in self.blocking:
                now = max([now, *(idle_at.get(link, 0.0) for link in self.blocking[node])])
            now += self.seconds[node]
        return now + sum(self._unusable.values()), waits

    def apply(self, order: Sequence[int]) -> None:
        self.computation.reorder(self.instructions[node] for node in order)
