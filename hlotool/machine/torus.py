"""The links between devices, and which of them a group or a permute uses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from hlotool.hlo.groups import Groups
from hlotool.machine.machine import Machine
from hlotool.machine.placement import Place, places

# Bits for the links that all devices use alike. Those of the torus follow.
TO_HOST, FROM_HOST, DCN, DIE_TO_DIE = 1, 2, 4, 8
_FIRST_TORUS_BIT = 4
_GROUPS_EXAMINED = 4


@dataclass(frozen=True)
class Span:
    """A group's reach along one axis."""

    chips: int
    stride: int
    wraps: bool

    @property
    def links(self) -> float:
        """The links by which the worst-placed chip receives. Interleaved groups share them."""
        return (2 if self.wraps else 1) / self.stride

    @property
    def hops(self) -> int:
        return (self.chips // 2 if self.wraps else self.chips - 1) * self.stride


@dataclass(frozen=True)
class Footprint:
    """How one replica group lies on the machine."""

    slices: int
    chips: int
    """In each slice."""
    cores: int
    """The group's devices on each chip."""
    spans: tuple[Span, ...]
    share: float
    """Its part of the links: less than 1 beside the chip's other device, or if it is scattered."""
    links: int

    @property
    def inward_links(self) -> float:
        return self.share * sum(span.links for span in self.spans)


@dataclass(frozen=True)
class Routes:
    """A permute's paths: how many transfers share the busiest link, and the longest path."""

    load: int
    hops: int
    crosses_dies: bool
    crosses_slices: bool
    links: int


class Torus:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._sides = machine.topology
        self._chips = math.prod(self._sides)

    @cached_property
    def wraps(self) -> tuple[bool, ...]:
        """Which axes close into a ring. In three dimensions only slices of whole cubes do."""
        length = self._machine.chip.wraparound_length
        whole = tuple(length > 0 and side % length == 0 for side in self._sides)
        return whole if len(self._sides) < 3 else (all(whole),) * len(whole)

    @property
    def bisection_bandwidth(self) -> float:
        """Nominal bytes a second, one way, across the narrowest cut of a slice."""
        axes = zip(self._sides, self.wraps, strict=True)
        cuts = [self._chips // side * (2 if wraps else 1) for side, wraps in axes if side > 1]
        return min(cuts, default=0) * self._machine.chip.link_bandwidth

    @cached_property
    def _places(self) -> Sequence[Place]:
        return places(self._machine)

    def locate(self, device: int) -> tuple[int, Place]:
        """A logical device's slice, and its place there."""
        in_slice, index = divmod(device, self._machine.slice_devices)
        return in_slice, self._places[index]

    def footprint(self, groups: Groups) -> Footprint:
        """That of the worst placed among a few groups. The groups of a mesh axis all lie alike."""
        step = max(len(groups) // _GROUPS_EXAMINED, 1)
        examined = [self._footprint(group) for group in (*groups[::step], groups[-1])]
        return max(examined, key=lambda f: (f.slices, f.chips / f.inward_links if f.spans else 0, f.cores))

    def _footprint(self, group: tuple[int, ...]) -> Footprint:
        located = [self.locate(device) for device in group]
        slices = len({in_slice for in_slice, _ in located})
        own = {place for in_slice, place in located if in_slice == located[0][0]}
        chips = {place[:-1] for place in own}
        spans, links = [], (DCN if slices > 1 else 0) | (DIE_TO_DIE if len(own) > len(chips) else 0)
        for axis, side in enumerate(self._sides):
            at = sorted({chip[axis] for chip in chips})
            if len(at) > 1:
                stride = max(after - before for before, after in pairwise(at))
                spans.append(Span(len(at), stride, self.wraps[axis] and len(at) * stride >= side))
                links |= (1 << 2 * self._chips) - 1 << self._bit(axis, 0, 0)
        cores = -(-len(own) // len(chips))
        density = len(chips) / math.prod(span.chips for span in spans)
        share = density * cores / self._machine.devices_per_chip
        return Footprint(slices, len(chips), cores, tuple(spans), share, links)

    def routes(self, pairs: Groups) -> Routes:
        loads: Counter[int] = Counter()
        hops, dies, slices = 0, False, False
        for source, target in pairs:
            (from_slice, start), (to_slice, end) = self.locate(source), self.locate(target)
            if from_slice != to_slice:
                slices = True
            elif start[:-1] == end[:-1]:
                dies |= start != end
            else:
                path = list(self._path(start, end))
                loads.update(path)
                hops = max(hops, len(path))
        links = sum(1 << bit for bit in loads) | (DCN if slices else 0)
        # Two devices on a chip can each send to the other, so that link never makes rings wait.
        return Routes(
            max(loads.values(), default=0), hops, dies, slices, links or (DIE_TO_DIE if dies else 0)
        )

    def _path(self, start: Place, end: Place) -> Iterator[int]:
        """The links of the shortest path, taking the axes in order."""
        strides = [math.prod(self._sides[axis + 1 :]) for axis in range(len(self._sides))]
        chip = sum(at * stride for at, stride in zip(start, strides, strict=False))
        for axis, (side, stride) in enumerate(zip(self._sides, strides, strict=True)):
            at, distance = start[axis], end[axis] - start[axis]
            if self.wraps[axis] and 2 * abs(distance) > side:
                distance -= side if distance > 0 else -side
            for _ in range(abs(distance)):
                yield self._bit(axis, int(distance < 0), chip)
                following = (at + (1 if distance > 0 else -1)) % side
                chip, at = chip + (following - at) * stride, following

    def _bit(self, axis: int, backwards: int, chip: int) -> int:
        return _FIRST_TORUS_BIT + (2 * axis + backwards) * self._chips + chip
