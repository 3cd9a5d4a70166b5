"""Hides transfers: plays an order forward in time, and runs later work wherever it would wait."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Sequence

from hlotool.passes.schedule.deadlines import priorities, relayed_seconds
from hlotool.passes.schedule.graph import Graph, Order, Transfer
from hlotool.passes.schedule.settling import settled

_Heap = list[tuple[int, int]]  # of priority and node


def with_transfers_hidden(graph: Graph, base: Sequence[int], budget: float) -> Order:
    """Nothing runs ahead of its place in `base` if that would take more than `budget` bytes."""
    priority = priorities(graph, base)
    patient = _Simulation(graph, base, priority, budget, relayed_seconds(graph))
    order = patient.run()
    if patient.chose_to_wait:
        eager = _Simulation(graph, base, priority, budget, [0.0] * graph.size).run()
        order = min(eager, order, key=lambda candidate: graph.replay(candidate)[0])
    return settled(graph, order, base)


class _Room:
    """Says whether a node may run early. What it makes stays alive at least until its old place."""

    def __init__(self, graph: Graph, base: Sequence[int], budget: float) -> None:
        self._buffers = graph.buffers
        self._budget = budget
        self._unread = graph.buffers.reader_counts.copy()
        self._alive = 0
        self._planned, during = graph.buffers.profile(base)
        self._peak = max(during)
        self._maxima = [during]  # row k holds the maxima of 2**k places

    def allows(self, node: int, first: int, place: int) -> bool:
        buffers = self._buffers
        grown = self._alive + buffers.made_bytes[node]
        if grown + buffers.inner[node] > self._budget and (buffers.makes[node] or buffers.inner[node]):
            return False
        grown -= sum(buffers.sizes[buffer] for buffer in buffers.reads[node] if self._unread[buffer] == 1)
        spare = self._budget - (grown - self._planned[first])
        return grown <= self._alive or self._peak <= spare or self._highest(first, place) <= spare

    def ran(self, node: int) -> None:
        self._alive += self._buffers.made_bytes[node]
        for buffer in self._buffers.reads[node]:
            self._unread[buffer] -= 1
            if not self._unread[buffer]:
                self._alive -= self._buffers.sizes[buffer]

    def _highest(self, first: int, limit: int) -> int:
        row, rows = (limit - first).bit_length() - 1, self._maxima
        while len(rows) <= row:
            rows.append(list(map(max, rows[-1], rows[-1][1 << len(rows) - 1 :])))
        return max(rows[row][first], rows[row][limit - (1 << row)])


class _Simulation:
    def __init__(
        self,
        graph: Graph,
        base: Sequence[int],
        priority: Sequence[int],
        budget: float,
        relayed: Sequence[float],
    ) -> None:
        self.chose_to_wait = False
        self._graph = graph
        self._base = base
        self._priority = priority
        self._relayed = relayed
        self._room = _Room(graph, base, budget)
        self._place = dict(zip(base, range(graph.size), strict=True))
        self._needs_left = [len(needs) for needs in graph.before]
        self._order: Order = []
        self._has_run = [False] * graph.size
        self._first = 0  # the first place in `base` whose node hasn't run: that one may always run
        self._now = 0.0
        self._ready: _Heap = []
        self._too_large: _Heap = []
        self._queues: dict[tuple[Hashable, ...], _Heap] = {}  # starts that are ready, by their links
        self._idle_at: dict[Hashable, float] = {}
        self._finish: dict[int, float] = {}  # by done
        self._awaited: _Heap = []  # dones whose transfers are under way
        self._arrivals: list[tuple[float, int]] = []

    def run(self) -> Order:
        free = [node for node in self._base if not self._graph.before[node] and self._admit(node)]
        for node in free:
            self._emit(node)
        while len(self._order) < self._graph.size:
            self._step()
        return self._order

    def _step(self) -> None:
        while self._has_run[self._base[self._first]]:
            self._first += 1
        while self._arrivals and self._arrivals[0][0] <= self._now:
            done = heapq.heappop(self._arrivals)[1]
            heapq.heappush(self._ready, (self._priority[done], done))
        awaited = self._awaited
        while awaited and self._finish[awaited[0][1]] <= self._now:
            heapq.heappop(awaited)
        node = self._best()
        if node is not None and awaited and self._is_better_to_wait(awaited[0][1], node):
            node = None
        start = self._start_before(node)
        if start is not None:
            self._emit(start)
        elif node is not None:
            self._emit(node)
        elif self._arrivals:
            self._now = self._arrivals[0][0]
        else:
            self._emit(self._base[self._first])

    def _best(self) -> int | None:
        """The most urgent node that is ready and for which there is room."""
        ready, too_large, has_run = self._ready, self._too_large, self._has_run
        while too_large and has_run[too_large[0][1]]:
            heapq.heappop(too_large)
        if too_large and self._fits(too_large[0][1]):
            heapq.heappush(ready, heapq.heappop(too_large))
        while ready and (has_run[ready[0][1]] or not self._fits(ready[0][1])):
            heapq.heappush(too_large, heapq.heappop(ready))
        first = self._base[self._first]
        is_work = first not in self._graph.starts and self._finish.get(first, 0.0) <= self._now
        if is_work and (not ready or self._priority[first] < ready[0][0]):
            return first
        return ready[0][1] if ready else None

    def _fits(self, node: int) -> bool:
        place = self._place[node]
        return place == self._first or self._room.allows(node, self._first, place)

    def _is_better_to_wait(self, done: int, node: int) -> bool:
        """In a ring, a long matmul that covers a transfer's last moments would hold up the next one."""
        graph = self._graph
        if node in graph.fences:
            return True
        wait = self._finish[done] - self._now
        if self._priority[node] < self._priority[done] or wait > graph.dones[done].seconds / 2:
            return False
        is_better = min(graph.seconds[node] - wait, self._relayed[done]) > wait
        self.chose_to_wait |= is_better
        return is_better

    def _start_before(self, node: int | None) -> int | None:
        """A start is held back while its links are busy anyway, which saves memory and lets others pass."""
        if node is None:
            horizon = self._finish[self._awaited[0][1]] if self._awaited else self._now
            urgency = self._awaited[0][0] if self._awaited else self._graph.size
        elif node in self._graph.fences:
            return None
        else:
            horizon, urgency = self._now + self._graph.seconds[node], self._priority[node]
        chosen = None
        first = self._base[self._first]
        for links, queue in list(self._queues.items()):
            while queue and self._has_run[queue[0][1]]:
                heapq.heappop(queue)
            if not queue:
                del self._queues[links]
            elif all(self._idle_at.get(link, 0.0) <= horizon for link in links):
                start = queue[0][1]
                if not self._fits(start):
                    if first not in self._graph.starts or self._graph.starts[first].links != links:
                        continue
                    start = first
                is_due = self._priority[start] < urgency or self._only_shrinks(self._graph.starts[start])
                if is_due and (chosen is None or self._priority[start] < self._priority[chosen]):
                    chosen = start
        return chosen

    def _only_shrinks(self, transfer: Transfer) -> bool:
        """A reduction of something just computed gains nothing by waiting."""
        buffers, start = self._graph.buffers, transfer.start
        read = sum(buffers.sizes[buffer] for buffer in buffers.reads[start])
        return bool(transfer.links) and not self._graph.is_input[start] and buffers.made_bytes[start] <= read

    def _admit(self, node: int) -> bool:
        """Queues a node that has become ready. Says instead that it can run at once, if it is free."""
        entry = self._priority[node], node
        if transfer := self._graph.starts.get(node):
            if transfer.links:
                heapq.heappush(self._queues.setdefault(transfer.links, []), entry)
                return False
        elif self._finish.get(node, 0.0) > self._now:
            heapq.heappush(self._awaited, entry)
            heapq.heappush(self._arrivals, (self._finish[node], node))
            return False
        if not self._graph.is_free[node]:
            heapq.heappush(self._ready, entry)
        return self._graph.is_free[node]

    def _emit(self, node: int) -> None:
        graph = self._graph
        transfer = graph.starts.get(node)
        if transfer or node in graph.blocking:
            links = transfer.links if transfer else graph.blocking[node]
            begins = max([self._now, *(self._idle_at.get(link, 0.0) for link in links)])
            if transfer:
                self._finish[transfer.done] = begins + transfer.seconds
                self._idle_at.update(dict.fromkeys(links, begins + transfer.seconds))
            else:
                self._now = begins
        self._now += graph.seconds[node]
        self._room.ran(node)
        pending = [node]
        while pending:
            node = pending.pop()
            self._order.append(node)
            self._has_run[node] = True
            for user in graph.after[node]:
                self._needs_left[user] -= 1
                if not self._needs_left[user] and self._admit(user):
                    pending.append(user)
