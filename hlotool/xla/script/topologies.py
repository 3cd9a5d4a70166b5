"""Answers a script that asks libtpu to describe a slice, as those that compile ahead of time do."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from hlotool.hlo.errors import HloError
from hlotool.machine.chip import chip_of_device_kind
from hlotool.xla.script.recorder import StopScript
from hlotool.xla.target import Target

_NAME = re.compile(r"([\w ]+)[:=]([1-9]\d{0,3}(?:x[1-9]\d{0,3}){1,2})")


class OtherSlice(StopScript):
    """The script must start again, with the devices of the `Target` that is the argument."""


class Topologies:
    def __init__(self, note: Callable[[str], None]) -> None:
        self.target: Target
        self.may_restart = False
        self._note, self._original = note, topologies.get_topology_desc
        topologies.get_topology_desc = self._describe

    def _describe(self, topology_name: str = "", platform: str | None = None, **options: Any) -> Any:
        if platform not in (None, "tpu"):
            return self._original(topology_name, platform, **options)
        asked, target = _asked(topology_name, options) if topology_name else self.target, self.target
        is_of_kind = asked.device_kind == target.device_kind
        if is_of_kind and asked.slices * math.prod(asked.topology) == 1:  # any slice has one chip to show
            return topologies.TopologyDescription(
                jax.devices()[: min(asked.devices, target.devices_per_chip)]
            )
        if not is_of_kind or _shape(asked) != _shape(target):
            if self.may_restart:
                raise OtherSlice(asked)
            if asked.devices != target.devices:
                raise HloError(
                    f"the script asks for {asked}, but was given {target}",
                    hint="Make them agree, or leave out --chip, --topology and --slices.",
                )
            self._note(f"The script asked for {asked}, and got {target}.")
        return topologies.TopologyDescription(jax.devices())


def _asked(name: str, options: dict[str, Any]) -> Target:
    match = _NAME.fullmatch(name)
    if not (match and (chip := chip_of_device_kind(match[1]))):
        raise HloError(
            f"the script asks for the topology {name!r}, which names no known slice",
            hint="It takes a chip and a shape, as in v6e:16x16 or v5p:4x4x4.",
        )
    topology, slices = tuple(map(int, match[2].split("x"))), options.get("num_slices") or 1
    is_megacore = chip.megacore and "mega" in (options.get("chip_config_name") or "")
    return Target(chip, topology, slices, slices * math.prod(topology) * (1 if is_megacore else chip.cores))


def _shape(target: Target) -> tuple[object, ...]:
    return sorted(side for side in target.topology if side > 1), target.slices, target.devices
