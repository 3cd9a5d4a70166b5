"""The ways in which a site could be decomposed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hlotool.hlo.shape import dtype_bits
from hlotool.passes.decompose.axes import are_apart, follow_down, follow_up
from hlotool.passes.decompose.sites import BlockSplit, RingPlan, Site
from hlotool.passes.sums import sum_dtype

Direction = Literal["auto", "one", "both"]
Form = Literal["auto", "unrolled", "rolled"]
Sums = Literal["auto", "narrow", "wide"]


_BOTH_WAYS = (1, -1)
_MOST_UNROLLED_STEPS = 16
_MOST_NARROW_STEPS = 8
"""Rounding at each of n hops errs sqrt((n + 3) / 4) times as much as summing rounded terms exactly."""


@dataclass(frozen=True)
class Choices:
    direction: Direction
    form: Form
    sums: Sums

    def plans(self, site: Site) -> list[RingPlan]:
        """Simplest first. A block that can't be halved goes one way, whatever was asked."""
        halves = [] if self.direction == "one" else list(_halves(site))
        splits = halves if halves and self.direction == "both" else [BlockSplit(), *halves]
        # A loop runs the same ops and overlaps fewer of them, so it only serves to keep a long ring small.
        rolled = self.form == "rolled" or (self.form == "auto" and site.blocks > _MOST_UNROLLED_STEPS)
        return [RingPlan(site, split, rolled, self._wire_dtype(site)) for split in splits]

    def _wire_dtype(self, site: Site) -> str:
        dtype = site.collectives[0].shape.dtype
        is_accurate = site.blocks <= _MOST_NARROW_STEPS and dtype_bits(dtype) >= 16
        narrow = site.gathers or self.sums == "narrow" or (self.sums == "auto" and is_accurate)
        return dtype if narrow else sum_dtype(dtype)


def _halves(site: Site) -> Iterator[BlockSplit]:
    """Each dimension along which a block can be cut in half."""
    if _halves_along_the_ring(site):
        yield BlockSplit(_BOTH_WAYS)
    if len(site.collectives) > 1:
        return
    (collective,), nodes = site.collectives, list(site.axis)
    along = site.dimension(collective if site.gathers else nodes[-1])
    for dimension, size in enumerate(collective.shape.dims):
        if dimension == along or size % 2:
            continue
        axis = (
            follow_down(nodes, {collective: dimension}, 2) if site.gathers else follow_up(nodes, dimension, 2)
        )
        if axis is None or not are_apart(site.axis, axis):
            continue
        # Halves that were terms of one block of the result would reach it at different steps.
        if all(axis[dot].result is not None or site.dimension(dot) is None for dot in site.dots):
            yield BlockSplit(_BOTH_WAYS, axis, dimension)


def _halves_along_the_ring(site: Site) -> bool:
    nodes, parts = list(site.axis), 2 * site.blocks
    if site.gathers:
        start = {gather: gather.ints("dimensions")[0] for gather in site.collectives}
        is_even = all(gather.shape.dims[along] % parts == 0 for gather, along in start.items())
        return is_even and follow_down(nodes, start, parts) == site.axis
    along = site.dimension(nodes[-1]) or 0
    size, may_overlap = nodes[-1].shape.dims[along], site.collectives[0].opcode == "all-reduce"
    return (size % parts == 0 or (may_overlap and size > parts)) and follow_up(
        nodes, along, parts
    ) == site.axis
