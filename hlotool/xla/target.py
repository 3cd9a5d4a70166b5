"""The TPU slice that a program is dumped for, in the terms that JAX and libtpu use. Imports no JAX."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from hlotool.hlo.errors import HloError
from hlotool.machine.chip import Chip, chip_names, chip_of_device_kind
from hlotool.units import counted


class Place(NamedTuple):
    """Where a device is. The fields are named as JAX names them on a TPU device."""

    slice_index: int
    coords: tuple[int, int, int]
    core_on_chip: int


@dataclass(frozen=True)
class Target:
    chip: Chip
    topology: tuple[int, ...]  # chips of one slice
    slices: int
    devices: int  # over all slices

    def __str__(self) -> str:
        slices = f"{self.slices} slices of " if self.slices > 1 else ""
        devices = counted(self.devices, "device")
        return f"{slices}{self.chip.name} {'x'.join(map(str, self.topology))} ({devices})"

    @property
    def device_kind(self) -> str:
        return self.chip.device_kinds[0]

    @property
    def devices_per_chip(self) -> int:
        if not self.chip.megacore:
            return self.chip.cores
        return math.ceil(self.devices / (self.slices * math.prod(self.topology)))

    @property
    def cores_per_device(self) -> int:
        """Pallas refuses a count that the kind can't have, whatever a chip file says."""
        real = chip_of_device_kind(self.device_kind) or self.chip
        return max(1, real.cores // self.devices_per_chip) if real.megacore else 1

    def places(self) -> list[Place]:
        """Each device's place, in the order of `jax.devices()`."""
        width, height, depth = (*self.topology, 1, 1)[:3]
        sizes = (self.slices, depth, height, width, self.devices_per_chip)
        places = [Place(s, (x, y, z), core) for s, z, y, x, core in itertools.product(*map(range, sizes))]
        return places[: self.devices]

    def libtpu_arguments(self) -> dict[str, Any]:
        """Keywords for `jax.experimental.topologies.get_topology_desc`."""
        if not self.chip.libtpu_name:
            known = chip_names(lambda chip: bool(chip.libtpu_name))
            raise HloError(
                f"the TPU compiler doesn't know the chip {self.chip.name!r}",
                hint=f"Compile for one of {known}, or dump the partitioned stage.",
            )
        width, height = (*self.topology, 1)[:2]
        return {
            "topology_name": f"{self.chip.libtpu_name}:{'x'.join(map(str, self.topology))}",
            "platform": "tpu",
            "chip_config_name": "megacore" if self.cores_per_device == 2 else "default",
            "chips_per_host_bounds": (min(width, 2), min(height, 2), 1),
            "num_slices": self.slices,
        }
