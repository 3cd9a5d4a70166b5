"""Puts back the nodes that take no time, which a simulation runs as soon as it has a moment to spare."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence

from hlotool.passes.schedule.graph import Graph, Order


def settled(graph: Graph, order: Sequence[int], base: Sequence[int]) -> Order:
    """Free nodes go just before their readers. Prefetches and their like keep their distance."""
    kept = [transfer for transfer in graph.starts.values() if not transfer.links]
    place = dict(zip(order, range(graph.size), strict=True))
    loose = {node for node in order if graph.is_free[node]}
    if not kept:
        return _placed(graph, order, loose, {})
    # A kept done stays with the work that followed it, unless that work has overtaken it.
    anchors: dict[int, int] = {}
    kept_dones = {transfer.done for transfer in kept}
    following = None
    for node in reversed(base):
        if graph.seconds[node]:
            following = node
        elif node in kept_dones and following is not None and place[following] > place[node]:
            anchors[node] = following
    loose.update(anchors, (transfer.start for transfer in kept))
    draft = _placed(graph, order, loose, anchors)
    clock = dict(zip(draft, itertools.accumulate(graph.seconds[node] for node in draft), strict=True))
    work = [node for node in order if node not in loose and graph.seconds[node]]
    ends, places = [clock[node] for node in work], [place[node] for node in work]
    for transfer in kept:
        begins = clock[transfer.done] - transfer.distance * (1 - 1e-9)
        at = max(bisect.bisect_right(ends, begins), bisect.bisect_left(places, place[transfer.start]))
        if at < len(work):
            anchors[transfer.start] = work[at]
    return _placed(graph, order, loose, dict(sorted(anchors.items())))


def _placed(graph: Graph, order: Sequence[int], loose: set[int], anchors: Mapping[int, int]) -> Order:
    """Each `loose` node comes before its anchor, or before its first user if that is sooner."""
    attached: dict[int, list[int]] = {}
    for node, anchor in anchors.items():
        attached.setdefault(anchor, []).append(node)
    wanted = [
        node for node, instruction in enumerate(graph.instructions) if instruction.opcode == "parameter"
    ]
    for node in order:
        if node not in loose:
            wanted += attached.get(node, ())
            wanted.append(node)
    placed: dict[int, None] = {}
    for first in (*wanted, *order):
        if first in placed:
            continue
        stack = [(first, iter(graph.before[first]))]
        while stack:
            for needed in stack[-1][1]:
                if needed not in placed:
                    stack.append((needed, iter(graph.before[needed])))
                    break
            else:
                placed[stack.pop()[0]] = None
    return list(placed)
