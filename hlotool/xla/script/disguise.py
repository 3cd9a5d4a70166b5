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
    backend = xla_bridge.get_backend("cpu")
    places = dict(zip(backend.devices(), target.places(), strict=True))
    _describe("platform", places, lambda device: "tpu")
    _describe("device_kind", places, lambda device: target.device_kind)
    _describe("num_cores", places, lambda device: target.cores_per_device)
    _describe("coords", places, lambda device: list(places[device].coords))
    _describe("core_on_chip", places, lambda device: places[device].core_on_chip)
    _describe("slice_index", places, lambda device: places[device].slice_index)
    xla_bridge._backends["tpu"] = backend
    jax.default_backend = lambda: "tpu"
    # One process holds all the devices. The real function would look for a cluster over the network.
    jax.distributed.initialize = lambda *args, **kwargs: None
    update = jax.config.update
    jax.config.update = lambda name, value: None if name in _FIXED_SETTINGS else update(name, value)


def _describe(name: str, ours: Any, value: Callable[[Any], Any]) -> None:
    """Devices that the script gets from libtpu itself keep their own description."""
    original = vars(jax.Device).get(name)

    def get(device: Any) -> Any:
        if device in ours:
            return value(device)
        return original.__get__(device) if original else device.__getattr__(name)

    setattr(jax.Device, name, property(get))
