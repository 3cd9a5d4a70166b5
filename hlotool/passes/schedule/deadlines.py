"""When each node must have run, for every transfer to arrive before an order needs it."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Sequence

from hlotool.passes.schedule.graph import Graph

# Transfers are started this much earlier than an idle network would need, as compute shares HBM with them.
_MARGIN = 1.1


def priorities(graph: Graph, base: Sequence[int]) -> list[int]:
    """Each node's rank by its deadline, on a clock that counts only the compute of `base`."""
    due, place = [0.0] * graph.size, [0] * graph.size
    clock = 0.0
    for place_in_base, node in enumerate(base):
        clock += graph.seconds[node]
        due[node], place[node] = clock, place_in_base
    users_left = [len(users) for users in graph.after]

    def entry(node: int) -> tuple[float, bool, int, int]:
        """Of two transfers that are due together, the one that waits for work goes last."""
        return -due[node], node not in graph.dones or graph.is_input[node], -place[node], node

    latest = [entry(node) for node in base if not users_left[node]]
    heapq.heapify(latest)
    taken_from: dict[Hashable, float] = {}
    rank, next_rank = [0] * graph.size, graph.size
    while latest:
        node = heapq.heappop(latest)[-1]
        rank[node] = next_rank = next_rank - 1
        if transfer := graph.dones.get(node):
            ends = min([due[node], *(taken_from.get(link, clock) for link in transfer.links)])
            begins = ends - (transfer.seconds * _MARGIN if transfer.links else transfer.distance)
            taken_from.update(dict.fromkeys(transfer.links, begins))
            due[transfer.start] = min(due[transfer.start], begins)
        elif node in graph.blocking:
            taken_from.update(dict.fromkeys(graph.blocking[node], due[node] - graph.seconds[node]))
        for needed in graph.before[node]:
            due[needed] = min(due[needed], due[node] - graph.seconds[node])
            users_left[needed] -= 1
            if not users_left[needed]:
                heapq.heappush(latest, entry(needed))
    return rank


def relayed_seconds(graph: Graph) -> list[float]:
    """For each node, how much of a following transfer the compute on the way there leaves uncovered."""
    relayed = [0.0] * graph.size
    for node in reversed(range(graph.size)):
        transfer = graph.starts.get(node)
        if transfer and transfer.links:
            relayed[node] = transfer.seconds
        else:
            relayed[node] = (
                max((relayed[user] for user in graph.after[node]), default=0.0) - graph.seconds[node]
            )
    return relayed
