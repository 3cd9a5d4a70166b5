"""The time of a collective on the torus, the die-to-die link and the network between slices."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from hlotool.costmodel.cost import Transfer
from hlotool.hlo.groups import Groups
from hlotool.machine.machine import Machine
from hlotool.machine.torus import DCN, Footprint, Routes, Torus


class Algorithm(NamedTuple):
    """How a kind of collective uses the network."""

    route: str = "ring"
    """One of "ring", "exchange" (from each device to each other) or "pairs"."""
    passes: int = 1
    """How often the whole array takes that route."""
    hbm_touches: int = 2
    gathers: bool = False
    """Whether the whole array is all of a group's operands together, rather than one."""
    unmeasured: str | None = None
    """What to call it in the report, if no measurement checks it."""


ALGORITHMS = {
    "all-gather": Algorithm(gathers=True),
    "all-reduce": Algorithm(passes=2, hbm_touches=4),
    "all-to-all": Algorithm("exchange", unmeasured="all-to-alls"),
    "collective-broadcast": Algorithm(unmeasured="broadcasts"),
    "collective-permute": Algorithm("pairs"),
    "collective-reduce": Algorithm(unmeasured="reductions onto one device"),
    "ragged-all-to-all": Algorithm("exchange", unmeasured="all-to-alls"),
    "reduce-scatter": Algorithm(),
}
# Each contiguous piece of a strided transfer costs as much as this many more bytes: one DMA granule.
_PIECE_OVERHEAD_BYTES = 512


class Network:
    def __init__(self, machine: Machine) -> None:
        self.torus = Torus(machine)
        self.machine = machine
        self._chip = machine.chip
        # By identity first, since hashing a table of groups takes a step for each device.
        self._footprints: dict[int, tuple[Groups, Footprint]] = {}
        self._routes: dict[int, tuple[Groups, Routes]] = {}

    @cached_property
    def everyone(self) -> Groups:
        return (tuple(range(self.machine.slice_devices)),)

    def transfer(
        self, kind: str, operand_bytes: float, groups: Groups, driver: str, piece_bytes: float = math.inf
    ) -> Transfer:
        """`piece_bytes` is the contiguous run of a shard that is gathered along an inner dimension."""
        algorithm = ALGORITHMS.get(kind, Algorithm())
        if algorithm.route == "pairs":
            return self._permute(operand_bytes, groups, driver)
        if id(groups) not in self._footprints:
            self._footprints[id(groups)] = groups, self.torus.footprint(groups)
        footprint, size = self._footprints[id(groups)][1], len(groups[0])
        whole = operand_bytes * size if algorithm.gathers else operand_bytes
        if footprint.slices * footprint.chips * footprint.cores == 1:
            return Transfer(kind, "ici", 0.0)
        chip, passes = self._chip, algorithm.passes
        if footprint.links == DCN and driver != "blocking":
            driver = "dma"  # the hosts carry it
        on_sparsecore = driver == "sparsecore"
        efficiency = chip.link_efficiency if on_sparsecore else self._tensorcore_efficiency(footprint)
        link_rate = chip.link_bandwidth * efficiency / (1 + _PIECE_OVERHEAD_BYTES / piece_bytes)
        within = self._exchange_seconds if algorithm.route == "exchange" else self._ring_seconds
        wire = passes * within(whole, footprint, link_rate)
        between = passes * self._between_slices(algorithm, whole, footprint)
        hbm_bytes = whole * algorithm.hbm_touches
        moving = max(wire + between, hbm_bytes / self.machine.hbm_rate)
        launch = chip.sparsecore_launch_seconds if on_sparsecore else chip.collective_launch_seconds
        hops = sum(span.hops for span in footprint.spans)
        latency = passes * hops * chip.hop_seconds
        if on_sparsecore and kind in ("all-reduce", "reduce-scatter"):
            latency += (hops + footprint.cores - 1) * launch  # each step that adds is launched anew
        return Transfer(
            kind,
            "dcn" if between > wire else "ici",
            launch + latency + moving,
            whole,
            hbm_bytes,
            footprint.links,
            driver,
            sparsecores=int(on_sparsecore),
            group_size=size,
            # In the v5p profile, the start of a fused collective holds the core for the ring's first step.
            lead_seconds=launch + wire / (passes * max(size - 1, 2)) if driver == "fused" else 0,
        )

    def _tensorcore_efficiency(self, footprint: Footprint) -> float:
        """It keeps one ring busier than several. A square of four chips is one ring."""
        efficiency, chip = self._chip.tensorcore_link_efficiency, self._chip
        if len(footprint.spans) > 1 and footprint.chips > 4:
            return efficiency
        return max(min(efficiency * chip.one_ring_speedup, chip.link_efficiency), efficiency)

    def send(self, size: float, pairs: Groups) -> Transfer:
        """A point-to-point transfer. Where the dump doesn't say to whom, it is to the next device."""
        return self._permute(size, pairs or ((0, min(1, self.machine.devices - 1)),), "dma")

    def between_slices(self, kind: str, sent_bytes: float) -> Transfer:
        """A transfer that the compiler has already reduced to one among a device's peers in other slices."""
        algorithm, slices = ALGORITHMS[kind], max(self.machine.slices, 2)
        whole = sent_bytes * slices if algorithm.gathers else sent_bytes
        crossing = whole if algorithm.route == "pairs" else whole * (slices - 1) / slices
        seconds = self._chip.dcn_seconds + algorithm.passes * crossing / self._dcn_rate
        return Transfer(kind, "dcn", seconds, sent_bytes, 2 * sent_bytes, DCN, group_size=slices)

    @property
    def _dcn_rate(self) -> float:
        return self._chip.dcn_bandwidth / self.machine.devices_per_chip

    @property
    def _die_rate(self) -> float:
        return self._chip.die_to_die_bandwidth * self._chip.link_efficiency or self.machine.hbm_rate / 2

    def _ring_seconds(self, whole: float, footprint: Footprint, link_rate: float) -> float:
        """Each chip takes in all that it doesn't hold, over every axis at once, and shares it inside."""
        across = whole * (1 - 1 / footprint.chips) / (footprint.inward_links * link_rate or 1)
        return max(across, whole * (1 - 1 / footprint.cores) / self._die_rate)

    def _exchange_seconds(self, whole: float, footprint: Footprint, link_rate: float) -> float:
        """The middle link of the worst axis carries all that one half of its line sends to the other."""
        sent = whole / footprint.slices * footprint.cores / footprint.share
        crossing = (n // 2 * (n - n // 2) / n / s.links for s in footprint.spans for n in [s.chips])
        inside = whole / footprint.slices * (1 - 1 / footprint.cores) / footprint.chips / self._die_rate
        return max(sent * max(crossing, default=0) / link_rate, inside)

    def _between_slices(self, algorithm: Algorithm, whole: float, footprint: Footprint) -> float:
        if footprint.slices == 1:
            return 0.0
        # A reduction or a gather crosses with each device carrying only its own shard.
        own = whole if algorithm.route == "exchange" else whole / (footprint.chips * footprint.cores)
        return self._chip.dcn_seconds + own * (1 - 1 / footprint.slices) / self._dcn_rate

    def _permute(self, size: float, pairs: Groups, driver: str) -> Transfer:
        if id(pairs) not in self._routes:
            self._routes[id(pairs)] = pairs, self.torus.routes(pairs)
        routes, chip = self._routes[id(pairs)][1], self._chip
        wire = routes.load * size / (chip.link_bandwidth * chip.link_efficiency)
        between = chip.dcn_seconds + size / self._dcn_rate if routes.crosses_slices else 0
        inside = size / self._die_rate if routes.crosses_dies else 0
        moving = max(wire, between, inside, 2 * size / self.machine.hbm_rate)
        seconds = chip.permute_slowdown * (
            chip.permute_launch_seconds + routes.hops * chip.hop_seconds + moving
        )
        # A permute is one remote DMA: once it is issued, nothing has to drive it.
        driver = "blocking" if driver == "blocking" else "dma"
        resource = "dcn" if between > wire else "ici"
        return Transfer(
            "collective-permute", resource, seconds, size, 2 * size, routes.links, driver, group_size=2
        )
