"""Reads the profiler's .xplane.pb: an XSpace of planes, one for each core and a few for the host."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.inputs import events
from hlotool.inputs.events import Core, Event, Profile
from hlotool.inputs.machine import chip_of_device_type
from hlotool.inputs.wire import Message, WireError

# Field numbers, from tsl/profiler/protobuf/xplane.proto.
_SPACE_PLANES = 1
_PLANE_NAME, _PLANE_LINES, _PLANE_EVENT_METADATA, _PLANE_STAT_METADATA, _PLANE_STATS = 2, 3, 4, 5, 6
_LINE_NAME, _LINE_TIMESTAMP_NS, _LINE_EVENTS = 2, 3, 4
_EVENT_METADATA_ID, _EVENT_OFFSET_PS, _EVENT_DURATION_PS = 1, 2, 3
_METADATA_NAME, _METADATA_DISPLAY_NAME, _METADATA_STATS = 2, 4, 5
_STAT_METADATA_ID, _STAT_UNSIGNED, _STAT_SIGNED, _STAT_TEXT, _STAT_BYTES, _STAT_REFERENCE = 1, 3, 4, 5, 6, 7
_MAP_KEY, _MAP_VALUE = 1, 2

# Far more than a profile has planes or a module has computations. It stops junk that happens to parse.
_MOST_TOP_FIELDS = 1_000_000


def is_profile(data: bytes) -> bool:
    planes = Message(data, _MOST_TOP_FIELDS).blobs(_SPACE_PLANES)
    try:
        return any(Message(plane).text(_PLANE_NAME).startswith(("/device:", "/host:")) for plane in planes)
    except WireError:
        return False


def read_xplane(data: bytes, source: str) -> Profile:
    cores = [_core(number, plane) for number, plane in _core_planes(data)]
    first = next((plane for _, plane in _core_planes(data)), None)
    stat = _stats(first).get("has_megacore") if first else None
    megacore = bool(stat.integer(_STAT_SIGNED) or stat.integer(_STAT_UNSIGNED)) if stat else None
    return Profile(source, cores, chip(data), megacore, hlo_protos(data))


def chip(data: bytes) -> str | None:
    for _, plane in _core_planes(data):
        if stat := _stats(plane).get("device_type_string"):
            text = stat.text(_STAT_TEXT) or _stat_names(plane).get(stat.integer(_STAT_REFERENCE), "")
            return chip_of_device_type(text)
    return None


def hlo_protos(data: bytes) -> dict[str, memoryview]:
    """Each program's HloProto, by a name such as `jit_step(123)`."""
    protos = {}
    for plane in Message(data).messages(_SPACE_PLANES):
        if plane.text(_PLANE_NAME) != "/host:metadata":
            continue
        names = _stat_names(plane)
        for _, program in _entries(plane, _PLANE_EVENT_METADATA):
            for stat in program.messages(_METADATA_STATS):
                if names.get(stat.integer(_STAT_METADATA_ID), "").lower() in ("hlo proto", "hlo_proto"):
                    protos[program.text(_METADATA_NAME)] = stat.blob(_STAT_BYTES)
    return protos


def _core_planes(data: bytes) -> Iterator[tuple[int, Message]]:
    for plane in Message(data).messages(_SPACE_PLANES):
        if (number := events.core_number(plane.text(_PLANE_NAME))) is not None:
            yield number, plane


def _core(number: int, plane: Message) -> Core:
    labels = {
        key: events.name_and_text(metadata.text(_METADATA_NAME), metadata.text(_METADATA_DISPLAY_NAME))
        for key, metadata in _entries(plane, _PLANE_EVENT_METADATA)
    }
    core = Core(number)
    for line in plane.messages(_PLANE_LINES):
        if (name := line.text(_LINE_NAME)) not in events.LINES:
            continue
        origin_ps = line.integer(_LINE_TIMESTAMP_NS) * 1000
        core.lines.setdefault(name, []).extend(
            Event(
                origin_ps + event.integer(_EVENT_OFFSET_PS),
                event.integer(_EVENT_DURATION_PS),
                *labels.get(event.integer(_EVENT_METADATA_ID), ("unnamed", "")),
            )
            for event in line.messages(_LINE_EVENTS)
        )
    return core


def _entries(plane: Message, field: int) -> Iterator[tuple[int, Message]]:
    return ((entry.integer(_MAP_KEY), Message(entry.blob(_MAP_VALUE))) for entry in plane.messages(field))


def _stat_names(plane: Message) -> dict[int, str]:
    return {key: metadata.text(_METADATA_NAME) for key, metadata in _entries(plane, _PLANE_STAT_METADATA)}


def _stats(plane: Message) -> dict[str, Message]:
    names = _stat_names(plane)
    return {names.get(stat.integer(_STAT_METADATA_ID), ""): stat for stat in plane.messages(_PLANE_STATS)}
