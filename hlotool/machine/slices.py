"""The shapes of slices: the usual one for a count of chips, and which can be had."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlotool.machine.chip import Chip

_CUBE_SIDE = 4  # large slices of three dimensions are put together from cubes
_CUBE_CHIPS = _CUBE_SIDE**3


def topology_text(topology: Sequence[int]) -> str:
    return "x".join(map(str, topology))


def default_topology(chips: int, dimensions: int) -> tuple[int, ...]:
    """The most compact shape, in the order that Google Cloud writes it: 2x2x1, 2x4, 4x4x8."""
    if dimensions == 3 and chips >= _CUBE_CHIPS and chips % _CUBE_CHIPS == 0:
        return tuple(sorted(_CUBE_SIDE * side for side in default_topology(chips // _CUBE_CHIPS, 3)))
    sides, factor = [1] * dimensions, 2
    factors = []
    while chips > 1:
        if factor * factor > chips:
            factor = chips
        if chips % factor:
            factor += 1
        else:
            factors.append(factor)
            chips //= factor
    for factor in reversed(factors):
        sides[sides.index(min(sides))] *= factor
    return tuple(sorted(sides, key=lambda side: (side == 1, side)))


def slice_remarks(topology: Sequence[int], chip: Chip) -> list[str]:
    """Sentences for the report. A program on one chip can run in any slice."""
    chips = math.prod(topology)
    if chips == 1:
        return []
    said = [chip.assumed_network] if chip.assumed_network else []
    if chip.slice_shapes and not _is_offered(topology, chip):
        offered = {math.prod(sides): sides for sides in _usual_shapes(chip)}
        below, above = [n for n in offered if n <= chips], [n for n in offered if n >= chips]
        nearest = dict.fromkeys(offered[n] for n in (*sorted(below)[-1:], *sorted(above)[:1]))
        said.append(
            f"Google Cloud offers no {chip.name} slice of {topology_text(topology)}. "
            f"Nearest: {' and '.join(map(topology_text, nearest))}."
        )
    return said


def _is_offered(topology: Sequence[int], chip: Chip) -> bool:
    is_cubes = len(topology) == 3 and all(side % _CUBE_SIDE == 0 for side in topology)
    if is_cubes and math.prod(topology) <= chip.largest_cube_slice_chips:
        return True
    return sorted(topology) in map(sorted, _listed_shapes(chip))


def _listed_shapes(chip: Chip) -> list[tuple[int, ...]]:
    return [tuple(map(int, shape.split("x"))) for shape in chip.slice_shapes]


def _usual_shapes(chip: Chip) -> list[tuple[int, ...]]:
    counts = range(_CUBE_CHIPS, min(chip.largest_cube_slice_chips, chip.pod_chips) + 1, _CUBE_CHIPS)
    return _listed_shapes(chip) + [default_topology(count, 3) for count in counts]
