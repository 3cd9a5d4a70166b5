"""Makes this process's CPU devices pass for a TPU slice's, so that a script takes its TPU paths.

With their kind and coordinates, `jax.make_mesh` orders them as on the real slice and Pallas sizes kernels
for the real chip. Neither needs libtpu.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge

from hlotool.xla.target import Target

# Settled before the script starts. JAX would refuse to change some, and others would wake libtpu.
_FIXED_SETTINGS = {"jax_num_cpu_devices", "jax_platforms", "jax_platform_name"}


def disguise_devices(target: Target) -> None:
    type(jax.config).update(jax.config, "jax_num_cpu_devices", target.devices)  # a fork has its parent's
    backend = xla_bridge.get_backend("cpu")
    places = dict(zip(backend.devices(), target.places(), strict=True))
    _describe("platform", places, lambda device: "tpu")
    _describe("device_kind", places, lambda device: target.device_kind)
    _describe("num_cores", places, lambda device: target.cores_per_device)
    _describe("coords", places, lambda device: list(places[device].coords))
    _describe("core_on_chip", places, lambda device: places[device].core_on_chip)
    _describe("slice_index", places, lambda device: places[device].slice_index)
    _describe("memory_stats", places, lambda device: _memory_stats)
    xla_bridge._backends["tpu"] = backend


def disguise_settings() -> None:
    """The part that starts no backend, and so may come before a fork."""
    jax.default_backend = lambda: "tpu"
    # One process holds all the devices. The real function would look for a cluster over the network.
    jax.distributed.initialize = lambda *args, **kwargs: None
    update = jax.config.update
    jax.config.update = lambda name, value: None if name in _FIXED_SETTINGS else update(name, value)


def _memory_stats() -> dict[str, int]:
    """Training loops log these, and a CPU has none. Nothing is in use."""
    from jax._src.pallas.mosaic import tpu_info

    limit = tpu_info.get_tpu_info().hbm_capacity_bytes
    used = ("num_allocs", "bytes_in_use", "peak_bytes_in_use", "largest_alloc_size", "bytes_reserved")
    free = ("bytes_limit", "bytes_reservable_limit", "largest_free_block_bytes")
    return dict.fromkeys((*used, "peak_bytes_reserved"), 0) | dict.fromkeys(free, limit)


def _describe(name: str, ours: Any, value: Callable[[Any], Any]) -> None:
    """Devices that the script gets from libtpu itself keep their own description."""
    original = vars(jax.Device).get(name)

    def get(device: Any) -> Any:
        if device in ours:
            return value(device)
        return original.__get__(device) if original else device.__getattr__(name)

    setattr(jax.Device, name, property(get))
