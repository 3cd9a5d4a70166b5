"""Orders that need little memory and overlap nothing: where the hiding of transfers starts from."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from hlotool.passes.schedule.graph import Graph, Order


def low_memory_orders(graph: Graph) -> list[Order]:
    """No one rule suits every program, so there are several to choose from."""
    depth = _depths(graph)
    rankings = [list(range(graph.size)), sorted(range(graph.size), key=depth.__getitem__)]
    if graph.movable:
        rankings += [_by_stage(graph, depth), _by_critical_path(graph)]
    held = _held_bytes(graph)
    orders: list[Order] = []
    for ranking in rankings:
        order = _sunk(graph, ranking, held)
        if order not in orders:
            orders.append(order)
    return orders


def _depths(graph: Graph) -> list[int]:
    """As early as can be. A layer's weight gradient then comes with that layer's backward step."""
    depth: list[int] = []
    for node, needs in enumerate(graph.before):
        counts = not graph.is_free[node] and not graph.is_input[node]
        depth.append(max((depth[needed] for needed in needs), default=0) + counts)
    return depth


def _by_stage(graph: Graph, depth: Sequence[int]) -> Order:
    """In each round of collectives, all the work for one before any for the next: this staggers chunks."""
    starts = {transfer.start for transfer in graph.movable if not graph.is_input[transfer.start]}
    stage: list[int] = []
    for needs in graph.before:
        stage.append(max((stage[needed] + (needed in starts) for needed in needs), default=0))
    never = (graph.size, 0, 0)
    feeds = [never] * graph.size
    for node in reversed(range(graph.size)):
        later = (feeds[user] for user in graph.after[node])
        feeds[node] = (stage[node], depth[node], node) if node in starts else min(later, default=never)
    return sorted(range(graph.size), key=lambda node: (stage[node], feeds[node], depth[node]))


def _by_critical_path(graph: Graph) -> Order:
    """What has the longest way still to go comes first, which saves side work for filling waits."""
    ahead = [0.0] * graph.size
    for node in reversed(range(graph.size)):
        own = graph.starts[node].seconds if node in graph.starts else graph.seconds[node]
        ahead[node] = own + max((ahead[user] for user in graph.after[node]), default=0.0)
    return sorted(range(graph.size), key=lambda node: -ahead[node])


def _held_bytes(graph: Graph) -> list[int]:
    """What it costs to keep each buffer for later: its size, or less if its making can be put off too."""
    buffers = graph.buffers
    held = buffers.sizes.copy()
    for node, made in enumerate(buffers.makes):
        sources = sum(held[buffer] for buffer in buffers.reads[node])
        for buffer in made:
            if graph.is_input[node]:
                held[buffer] = 0
            elif len(made) == 1 and buffers.reader_counts[buffer] == 1:
                held[buffer] = min(held[buffer], sources)
    return held


def _sunk(graph: Graph, ranking: Sequence[int], held: Sequence[int]) -> Order:
    """The ranking, but a node that makes more than it frees waits until it is needed. Built from the end."""
    buffers = graph.buffers
    rank = [0] * graph.size
    for place, node in enumerate(ranking):
        rank[node] = place
    for transfer in graph.movable:
        rank[transfer.done] = rank[transfer.start]
    alive = [False] * len(held)

    def sinks(node: int) -> bool:
        if graph.is_free[node] or graph.is_input[node] or node in graph.starts:
            return True
        maker = graph.dones[node].start if node in graph.dones else node
        prolonged = sum(held[buffer] for buffer in buffers.reads[maker] if not alive[buffer])
        return buffers.made_bytes[maker] > prolonged

    users_left = [len(users) for users in graph.after]
    waiting = [(-rank[node], node) for node, count in enumerate(users_left) if not count]
    heapq.heapify(waiting)
    order: Order = []
    needed: list[int] = []
    while needed or waiting:
        node = needed.pop() if needed else heapq.heappop(waiting)[1]
        order.append(node)
        for buffer in buffers.reads[node]:
            alive[buffer] = True
        # An input that is one of the results has no reader to wait for, and keeps its rank.
        pulls = not graph.is_free[node] or buffers.makes[node] or graph.after[node]
        ready = []
        for operand in graph.before[node]:
            users_left[operand] -= 1
            if users_left[operand]:
                continue
            if sinks(operand) and (pulls or graph.is_free[operand]):
                ready.append(operand)
            else:
                heapq.heappush(waiting, (-rank[operand], operand))
        needed += sorted(ready, key=lambda operand: (graph.is_input[operand], rank[operand]))
    return order[::-1]
