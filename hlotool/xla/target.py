"""The TPU slice that a program is dumped for, in the terms that JAX and libtpu use. Imports no JAX."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from hlotool.hlo.errors import HloError


class _Generation(NamedTuple):
    libtpu_name: str
    device_kind: str
    cores: int  # TensorCores on a chip
    megacore: bool = False  # whether they can act as one device


_GENERATIONS = {
    "v2": _Generation("v2", "TPU v2", 2),
    "v3": _Generation("v3", "TPU v3", 2),
    "v4": _Generation("v4", "TPU v4", 2, megacore=True),
    "v5e": _Generation("v5e", "TPU v5 lite", 1),
    "v5p": _Generation("v5p", "TPU v5", 2, megacore=True),
    "v6e": _Generation("v6e", "TPU v6 lite", 1),
    "7x": _Generation("tpu7x", "TPU7x", 2),
}
# Pallas must be told of some chip that it knows, even for one that the user made up.
_STAND_IN = _GENERATIONS["v6e"]

_FUSION = "xla_tpu_enable_async_collective_fusion"
_OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload"
_KINDS = ("all_gather", "reduce_scatter", "all_reduce")
_FUSED = {_FUSION: True} | {f"{_FUSION}_fuse_{kind}": True for kind in _KINDS}
# Only what has been made asynchronous can be fused.
_ASYNCHRONOUS = {"xla_enable_async_all_gather": True, "xla_enable_async_all_reduce": True}
_OFFLOADED = {f"{_OFFLOAD}_{kind}": True for kind in _KINDS}
# Without these, only what goes along one axis of the torus is offloaded.
_OVER_SEVERAL_AXES = {
    f"{_OFFLOAD}_{kind}": True for kind in ("2d_all_gather", "3d_all_gather", "nd_reduce_scatter")
}

# A collective is fused or offloaded, never both. `coprocessor` is only modelled: no flag asks for it.
COLLECTIVE_FLAGS: dict[str, dict[str, Any]] = {
    "blocking": dict.fromkeys([*_FUSED, *_OFFLOADED, "xla_enable_async_collective_permute"], False),
    "fused": _FUSED | _ASYNCHRONOUS | dict.fromkeys(_OFFLOADED, False) | {f"{_FUSION}_multiple_steps": True},
    "sparsecore": dict.fromkeys(_FUSED, False) | _OFFLOADED | _OVER_SEVERAL_AXES,
}
VMEM_LIMIT_FLAG = "xla_tpu_scoped_vmem_limit_kib"
FUSES_SAFELY = "v5e"
"""On other chips libtpu 0.0.53 refuses to fuse collectives with compute, warning of wrong results and hangs.

Google's recipes for earlier versions fuse all-gathers on v5p and v6e, but never reductions.
"""


def flags_for_collectives(mode: str, chip: str) -> dict[str, Any]:
    flags = dict(COLLECTIVE_FLAGS.get(mode, {}))
    if mode == "fused" and chip != FUSES_SAFELY:
        flags |= {name: False for name in _FUSED | _ASYNCHRONOUS if "reduce" in name}
    return flags


class Place(NamedTuple):
    """Where a device is. The fields are named as JAX names them on a TPU device."""

    slice_index: int
    coords: tuple[int, int, int]
    core_on_chip: int


@dataclass(frozen=True)
class Target:
    chip: str
    topology: tuple[int, ...]  # chips of one slice
    slices: int
    devices: int  # over all slices

    @property
    def device_kind(self) -> str:
        return _GENERATIONS.get(self.chip, _STAND_IN).device_kind

    @property
    def devices_per_chip(self) -> int:
        generation = _GENERATIONS.get(self.chip)
        if generation and not generation.megacore:
            return generation.cores
        return math.ceil(self.devices / (self.slices * math.prod(self.topology)))

    @property
    def cores_per_device(self) -> int:
        return max(1, _GENERATIONS.get(self.chip, _STAND_IN).cores // self.devices_per_chip)

    def places(self) -> list[Place]:
        """Each device's place, in the order of `jax.devices()`."""
        width, height, depth = (*self.topology, 1, 1)[:3]
        sizes = (self.slices, depth, height, width, self.devices_per_chip)
        places = [Place(s, (x, y, z), core) for s, z, y, x, core in itertools.product(*map(range, sizes))]
        return places[: self.devices]

    def libtpu_arguments(self) -> dict[str, Any]:
        """Keywords for `jax.experimental.topologies.get_topology_desc`."""
        if self.chip not in _GENERATIONS:
            raise HloError(
                f"the TPU compiler doesn't know the chip {self.chip!r}",
                hint=f"Compile for one of {', '.join(_GENERATIONS)}, or dump the partitioned stage.",
            )
        width, height = (*self.topology, 1)[:2]
        return {
            "topology_name": f"{_GENERATIONS[self.chip].libtpu_name}:{'x'.join(map(str, self.topology))}",
            "platform": "tpu",
            "chip_config_name": "megacore" if self.cores_per_device == 2 else "default",
            "chips_per_host_bounds": (min(width, 2), min(height, 2), 1),
            "num_slices": self.slices,
        }


def chip_of_device_kind(device_kind: str) -> str | None:
    """Our name for the chip of a JAX device, if it is a TPU."""
    return next((name for name, known in _GENERATIONS.items() if known.device_kind == device_kind), None)
