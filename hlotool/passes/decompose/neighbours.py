"""Orders a group's devices so that each sends to a physical neighbour."""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.hlo.groups import Groups
from hlotool.machine.torus import Torus
from hlotool.passes.decompose.rings import Ring

_Chip = tuple[int, ...]


def shortest_ring(groups: Groups, torus: Torus) -> Ring:
    """The groups' own order, unless a tour of their chips loads links less or takes shorter hops."""

    def burden(ring: Ring) -> tuple[int, int]:
        routes = torus.routes(ring.pairs((1,)))
        return routes.load, routes.hops

    return min(Ring(groups, groups), Ring(groups, tuple(_tour(group, torus) for group in groups)), key=burden)


def _tour(group: Sequence[int], torus: Torus) -> tuple[int, ...]:
    """A slice at a time, and the devices of one chip together."""
    slices: dict[int, dict[_Chip, list[int]]] = {}
    for device in sorted(group, key=torus.locate):
        in_slice, (*chip, _) = torus.locate(device)
        slices.setdefault(in_slice, {}).setdefault(tuple(chip), []).append(device)
    return tuple(
        device for chips in slices.values() for chip in _cycle(list(chips)) for device in chips[chip]
    )


def _cycle(chips: list[_Chip]) -> list[_Chip]:
    """Back and forth along rows that leave their first chips free, and home along those.

    On a box with an even side this uses neighbours only, and needs no wraparound link.
    """
    extents = [len({chip[axis] for chip in chips}) for axis in range(len(chips[0]))]
    across = max(range(len(extents)), key=lambda axis: (extents[axis] % 2 == 0, extents[axis]))
    others = [axis for axis in range(len(extents)) if axis != across]
    rows = [_snake(row, others) for row in _layers(chips, across)]
    outward = [chip for number, row in enumerate(rows) for chip in row[1:][:: -1 if number % 2 else 1]]
    return outward + [row[0] for row in reversed(rows)]


def _snake(chips: list[_Chip], axes: Sequence[int]) -> list[_Chip]:
    if not axes:
        return chips
    layers = [_snake(layer, axes[1:]) for layer in _layers(chips, axes[0])]
    return [chip for number, layer in enumerate(layers) for chip in layer[:: -1 if number % 2 else 1]]


def _layers(chips: list[_Chip], axis: int) -> list[list[_Chip]]:
    return [[chip for chip in chips if chip[axis] == at] for at in sorted({chip[axis] for chip in chips})]
