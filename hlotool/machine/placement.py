"""Where each logical device sits on the torus: as the installed JAX's `create_device_mesh` puts it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib import metadata
from itertools import combinations, product

from hlotool.machine.chip import Chip
from hlotool.machine.machine import Machine
from hlotool.machine.slices import topology_text

Place = tuple[int, ...]
"""A chip's coordinates, then the core."""


def places(machine: Machine) -> Sequence[Place]:
    """The place of each logical device of one slice."""
    sides = (*machine.topology, machine.devices_per_chip)
    mesh = machine.mesh if machine.mesh and math.prod(machine.mesh) == math.prod(sides) else None
    count, chip = math.prod(sides), machine.chip
    mesh = mesh or (count,)
    rings = dict(chip.rings + chip.one_axis_rings if count in mesh else chip.rings)
    order = rings.get(topology_text(machine.topology), ())
    if len(order) != count:  # a ring is for the usual number of devices a chip
        order = _by_number(count, mesh[-1], chip) if chip.placed_by_number else ()
    return _places(sides, mesh, order, _takes_cores_first(chip.cores_first_from_jax))


def _by_number(count: int, last_axis: int, chip: Chip) -> tuple[int, ...]:
    """A last axis as long as a tray's ring goes round each tray."""
    ring = next((ring for _, ring in chip.rings if len(ring) == last_axis), (0,))
    return tuple(first + number for first in range(0, count, len(ring)) for number in ring)


@cache
def _takes_cores_first(from_jax: str) -> bool:
    def numbers(text: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", text)))

    return bool(from_jax) and numbers(metadata.version("jax")) >= numbers(from_jax)


@lru_cache(maxsize=16)
def _places(
    sides: tuple[int, ...], mesh: tuple[int, ...], order: tuple[int, ...], cores_first: bool
) -> Sequence[Place]:
    if order:
        *axes, cores = sides
        numbered = [(*reversed(at[:-1]), at[-1]) for at in product(*map(range, (*reversed(axes), cores)))]
        return [numbered[number] for number in order]
    factors = _whole_axes(sides, mesh, cores_first) or _split_axes(sides, mesh)
    found: list[Place] = [(0,) * len(sides)]
    for logical, taken in enumerate(factors):
        for axis, size in enumerate(taken):
            step = math.prod(later[axis] for later in factors[logical + 1 :])
            found = [(*at[:axis], at[axis] + i * step, *at[axis + 1 :]) for at in found for i in range(size)]
    return found


def _whole_axes(
    sides: tuple[int, ...], mesh: tuple[int, ...], cores_first: bool
) -> list[tuple[int, ...]] | None:
    """Each mesh axis, last first, takes as many whole physical axes as multiply to its size."""
    free, factors = list(range(len(sides))), []

    def rank(axes: tuple[int, ...]) -> tuple[int, ...]:
        ranks = [(axis + 1) % len(sides) for axis in axes]  # the cores' axis is the last
        return (min(ranks, default=0), sum(ranks)) if cores_first else ()

    for size in reversed(mesh):
        choices = (axes for n in range(len(free), -1, -1) for axes in sorted(combinations(free, n), key=rank))
        axes = next((axes for axes in choices if math.prod(sides[a] for a in axes) == size), None)
        if axes is None:
            return None
        free = [axis for axis in free if axis not in axes]
        factors.append(tuple(side if axis in axes else 1 for axis, side in enumerate(sides)))
    return factors[::-1]


def _split_axes(sides: tuple[int, ...], mesh: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Each mesh axis, last first, takes factors: of whole axes if it can, then of those already split."""
    left, factors = sides, []

    def merit(taken: tuple[int, ...]) -> tuple[object, ...]:
        whole = [n for n, side in zip(taken, sides, strict=True) if n == side > 1]
        begun = [n for n, side, rest in zip(taken, sides, left, strict=True) if rest < side]
        return math.prod(whole), len(whole), math.prod(begun), taken

    for size in reversed(mesh):
        taken = max(_factorings(size, left), key=merit)
        left = tuple(rest // n for rest, n in zip(left, taken, strict=True))
        factors.append(taken)
    return factors[::-1]


def _factorings(size: int, sides: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    divisors = ([n for n in range(1, side + 1) if side % n == 0 == size % n] for side in sides)
    return (taken for taken in product(*divisors) if math.prod(taken) == size)
