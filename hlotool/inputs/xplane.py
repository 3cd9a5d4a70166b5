"""Reads the profiler's .xplane.pb: an XSpace of planes, one for each core and a few for the host."""

from __future__ import annotations

from typing import Any

from hlotool.inputs import events
from hlotool.inputs.events import Core, Counts, Event, Profile
from hlotool.inputs.machine import chip_of_device_type
from hlotool.xla import schemas


def read_xplane(data: bytes, source: str, *, with_events: bool = True) -> Profile | None:
    """None if the bytes are no whole profile."""
    space = schemas.read_message("tensorflow.profiler.XSpace", data)
    if space is None or not any(plane.name.startswith(("/device:", "/host:")) for plane in space.planes):
        return None
    planes = [(n, plane) for plane in space.planes if (n := events.core_number(plane.name)) is not None]
    stats = {name: value for _, plane in reversed(planes) for name, value in _stats(plane, plane).items()}
    return Profile(
        source,
        cores=[_core(number, plane) for number, plane in planes if with_events],
        chip=chip_of_device_type(str(stats.get("device_type_string", ""))),
        megacore=bool(stats["has_megacore"]) if "has_megacore" in stats else None,
        hlo_protos={
            program.name: value
            for plane in space.planes
            if plane.name == "/host:metadata"
            for _, program in sorted(plane.event_metadata.items())
            for name, value in _stats(program, plane).items()
            if name.lower() in ("hlo proto", "hlo_proto") and isinstance(value, bytes)
        },
    )


def _core(number: int, plane: Any) -> Core:
    labels = {
        key: (
            *events.name_and_text(metadata.name, metadata.display_name),
            events.counts_of(_stats(metadata, plane)),
        )
        for key, metadata in plane.event_metadata.items()
    }
    core = Core(number)
    for line in plane.lines:
        if line.name in events.LINES:
            origin_ps = line.timestamp_ns * 1000
            core.lines.setdefault(line.name, []).extend(
                Event(
                    origin_ps + e.offset_ps,
                    e.duration_ps,
                    *labels.get(e.metadata_id, ("unnamed", "", Counts())),
                )
                for e in line.events
            )
    return core


def _stats(owner: Any, plane: Any) -> dict[str, Any]:
    """The plane holds the names of stats, and the strings that they refer to."""
    stats = {}
    for stat in owner.stats:
        kind = stat.WhichOneof("value") or "int64_value"
        value = plane.stat_metadata[stat.ref_value].name if kind == "ref_value" else getattr(stat, kind)
        stats[plane.stat_metadata[stat.metadata_id].name] = value
    return stats
