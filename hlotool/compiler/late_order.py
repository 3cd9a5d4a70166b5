"""The order that XLA's latency-hiding scheduler gives the work, which is not the one that needs least memory.

It works from the end, and ignores memory until its limit is near. So whatever nothing waits for, such as a
weight's gradient, runs last, and what that reads lives until then.

Evidence: `latency_hiding_scheduler.cc`, and the compiled steps. Their loops end with the weights' gradients,
and the logits outlive the backward loop wherever there is room.
"""

from __future__ import annotations

import heapq

from hlotool.compiler.ordering import post_order
from hlotool.passes.schedule.graph import Graph, Order


def late_order(graph: Graph, lean: Order, budget: float) -> Order:
    """Depth first from the result. A node keeps its place in `lean` if a later one takes over `budget`."""
    visited = {instruction: n for n, instruction in enumerate(post_order(graph.computation))}
    room = _Room(graph, lean, budget)

    def entry(node: int) -> tuple[bool, int, int]:
        """What only prepares an operand goes just before its reader."""
        waits = graph.is_free[node] or graph.is_input[node] or node in graph.starts
        return not (waits and graph.after[node]), -visited[graph.instructions[node]], node

    users_left = [len(users) for users in graph.after]
    ready = sorted(entry(node) for node, count in enumerate(users_left) if not count)
    order: Order = []
    while len(order) < graph.size:
        node = heapq.heappop(ready)[2] if ready else room.last()
        if room.has(node):
            continue
        if not room.allows(node):
            # It may fit once the order has come nearer to its place.
            heapq.heappush(ready, entry(node))
            node = room.last()
        room.add(node)
        order.append(node)
        for needed in graph.before[node]:
            users_left[needed] -= 1
            if not users_left[needed]:
                heapq.heappush(ready, entry(needed))
    return order[::-1]


class _Room:
    """The bytes alive at the front of an order that is built from its end."""

    def __init__(self, graph: Graph, lean: Order, budget: float) -> None:
        buffers = self._buffers = graph.buffers
        self._lean, self._budget = lean, budget
        self._place = dict(zip(lean, range(graph.size), strict=True))
        before, self._during = buffers.profile(lean)
        self._after = [*before[1:], 0]
        loops = [node for node, op in enumerate(graph.instructions) if op.opcode == "while"]
        for loop in loops:  # XLA counts a loop's state both outside it and inside
            self._during[self._place[loop]] += sum(buffers.sizes[buffer] for buffer in buffers.reads[loop])
        self._peak = max(self._during)
        self._placed = [False] * graph.size
        self._last = graph.size - 1
        self._is_alive = [False] * len(buffers.sizes)
        self._alive = 0

    def has(self, node: int) -> bool:
        return self._placed[node]

    def last(self) -> int:
        """The node that the lean order would take next."""
        while self._placed[self._lean[self._last]]:
            self._last -= 1
        return self._lean[self._last]

    def allows(self, node: int) -> bool:
        """What it reads stays alive from its place in the lean order until here."""
        if node == self.last():
            return True
        buffers = self._buffers
        read = sum(buffers.sizes[buffer] for buffer in buffers.reads[node] if not self._is_alive[buffer])
        if read + buffers.inner[node] == 0:
            return True
        if self._alive + read + buffers.inner[node] > self._budget:
            return False
        extra = self._alive + read - buffers.made_bytes[node] - self._after[self._last]
        if self._peak + extra <= self._budget:
            return True
        return max(self._during[self._place[node] : self._last + 1]) + extra <= self._budget

    def add(self, node: int) -> None:
        self._placed[node] = True
        for buffer in self._buffers.reads[node]:
            self._alive += 0 if self._is_alive[buffer] else self._buffers.sizes[buffer]
            self._is_alive[buffer] = True
        self._alive -= self._buffers.made_bytes[node]
