"""The ways in which a site could be decomposed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hlotool.hlo import Instruction
from hlotool.hlo.shape import dtype_bits
from hlotool.passes.decompose.axes import are_apart, follow_down, follow_up
from hlotool.passes.decompose.sites import Lanes, Plan, Site, sum_dtype

Direction = Literal["auto", "one", "both"]
Form = Literal["auto", "unrolled", "rolled"]
Sums = Literal["auto", "narrow", "wide"]

# The direction of each lane. A reduction has twice as many, to be busy with some while others travel.
_GATHER_LANES = {"one": [(1,)], "both": [(1, -1)]}
_REDUCTION_LANES = {"one": [(1,), (1, 1)], "both": [(1, -1), (1, -1, 1, -1)]}

_MOST_UNROLLED_STEPS = 16
_MOST_NARROW_STEPS = 8
"""Rounding at each of n hops errs sqrt((n + 3) / 4) times as much as summing rounded terms exactly."""


@dataclass(frozen=True)
class Choices:
    direction: Direction
    form: Form
    sums: Sums

    def plans(self, site: Site) -> list[Plan]:
        """Simplest first. A block that can't be halved goes one way, whatever was asked."""
        table = _GATHER_LANES if site.gathers else _REDUCTION_LANES
        wanted = table["one"] + table["both"] if self.direction == "auto" else table[self.direction]
        all_lanes = [lanes for directions in wanted for lanes in _cuts(site, directions)] or [Lanes()]
        return [
            Plan(site, lanes, rolled, self._wire_dtype(site))
            for rolled in self._rolled(site)
            for lanes in all_lanes
        ]

    def _rolled(self, site: Site) -> list[bool]:
        if self.form != "auto":
            return [self.form == "rolled"]
        return [False, True] if site.blocks <= _MOST_UNROLLED_STEPS else [True]

    def _wire_dtype(self, site: Site) -> str:
        dtype = site.collectives[0].shape.dtype
        is_accurate = site.blocks <= _MOST_NARROW_STEPS and dtype_bits(dtype) >= 16
        narrow = site.gathers or self.sums == "narrow" or (self.sums == "auto" and is_accurate)
        return dtype if narrow else sum_dtype(dtype)


def _cuts(site: Site, directions: tuple[int, ...]) -> Iterator[Lanes]:
    """The dimensions along which blocks can be cut into this many lanes."""
    count, first = len(directions), site.collectives[0]
    nodes, parts = list(site.axis), site.blocks * len(directions)
    if site.gathers:
        start = {gather: gather.ints("dimensions")[0] for gather in site.collectives}
        is_even = all(gather.shape.dims[along] % parts == 0 for gather, along in start.items())
        along, fits = start[first], is_even and follow_down(nodes, start, parts) == site.axis
    else:
        along = site.dimension(nodes[-1]) or 0
        size = nodes[-1].shape.dims[along]
        is_even = size % parts == 0 or (first.opcode == "all-reduce" and size > parts)
        fits = is_even and follow_up(nodes, along, parts) == site.axis
    if count == 1 or fits:
        yield Lanes(directions)
    if count == 1 or len(site.collectives) > 1:
        return
    for dimension, size in enumerate(first.shape.dims):
        if dimension != along and size % count == 0:
            axis = (
                follow_down(nodes, {first: dimension}, count)
                if site.gathers
                else follow_up(nodes, dimension, count)
            )
            # Lanes that were terms of one block of the result would reach it at different steps.
            if (
                axis
                and are_apart(site.axis, axis)
                and all(_may_cut(site, axis[dot].result, dot) for dot in site.dots)
            ):
                yield Lanes(directions, axis, dimension)


def _may_cut(site: Site, lane_along: int | None, dot: Instruction) -> bool:
    return lane_along is not None or site.axis[dot].result is None
