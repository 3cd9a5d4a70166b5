"""Writes into a predicted module what it was predicted for, so that its text can be analyzed alone."""

from __future__ import annotations

import json

from hlotool.costmodel.model import CostModel
from hlotool.hlo import Module
from hlotool.machine.flag_text import to_hint
from hlotool.machine.flags import VMEM_LIMIT_FLAG
from hlotool.machine.machine import Machine, topology_text


def record_machine(predicted: Module, machine: Machine) -> None:
    """What was assumed is left out, to be assumed and reported again."""
    is_named = not machine.chip_is_assumed
    facts = {
        "chip": is_named and machine.chip.name,
        "topology": is_named and topology_text(machine.topology),
        "slices": str(machine.slices),
        "mesh": ",".join(map(str, machine.mesh or ())),
        "vmem_limit": not machine.vmem_limit_is_assumed and f"{machine.vmem_limit >> 10}KiB",
        "collectives": machine.collectives != "as-compiled" and machine.collectives,
        "flags": to_hint({name: value for name, value in machine.flags if name != VMEM_LIMIT_FLAG}),
    }
    kept = {key: value for key, value in predicted.hints.items() if key not in facts}
    predicted.hints = {key: value for key, value in facts.items() if value and " " not in value} | kept


def record_trip_counts(predicted: Module, cost: CostModel) -> None:
    trips_of = cost.trip_counts(predicted)
    for loop in predicted.find("while"):
        if (trips := trips_of(loop)) is not None:
            config = {**loop.backend_config, "known_trip_count": {"n": str(trips)}}
            loop.attrs["backend_config"] = json.dumps(config, separators=(",", ":"))
