"""Reads a profile: an .xplane.pb, a .trace.json.gz, or the folder that the profiler wrote."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.inputs import events, folder, raw, xplane
from hlotool.inputs.events import Core, Event, Profile

_HINT = "Record one on a TPU with jax.profiler.trace(FOLDER), and give that folder or its .xplane.pb."
# The first is preferred: it has the chip and the modules, and the profiler never drops events from it.
_PROFILE_NAMES = (".xplane.pb", ".trace.json")
_PS_PER_US = 1_000_000


def read_profile(path: str | os.PathLike[str]) -> Profile:
    if path != "-" and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a path that is too long)
        return _read_folder(Path(path))
    source = raw.source_name(path)
    data = raw.read_bytes(path)
    profile = (
        xplane.read_xplane(data, source)
        if raw.is_binary(data)
        else _read_trace(raw.decode(data, source), source)
    )
    if profile is None:
        raise HloError("this is not a profile, or it is cut short or damaged", source=source, hint=_HINT)
    if not any(core.lines.get(events.OPS_LINE) for core in profile.cores):
        raise HloError("this profile has no ops that ran on a TPU", source=source, hint=_HINT)
    return profile


def _read_folder(path: Path) -> Profile:
    """The profiler names each run's folder by its time, so the last in order is the newest."""
    files = [file for level in folder.files_under(path) for file in level]
    found = [file for file in files if any(name in file.name for name in _PROFILE_NAMES)]
    if not found:
        raise HloError("this folder holds no profile", source=str(path), hint=_HINT)
    chosen = max(found, key=lambda file: (file.parent, _PROFILE_NAMES[0] in file.name, file.stat().st_size))
    profile = read_profile(chosen)
    profile.notes.append(f"Took {chosen.relative_to(path)} from the folder.")
    return profile


def _read_trace(text: str, source: str) -> Profile:
    if not text.lstrip().startswith(("{", "[")):
        raise HloError("this is not a profile" if text.strip() else "it is empty", source=source, hint=_HINT)
    try:
        trace = json.loads(text)
        return Profile(source, _trace_cores(trace if isinstance(trace, list) else trace["traceEvents"]))
    except json.JSONDecodeError as error:
        message = f"the trace is cut short or damaged: {error.msg}"
        raise HloError(message, source=source, line=error.lineno, column=error.colno, hint=_HINT) from error
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise HloError("this JSON is not a profiler's trace", source=source, hint=_HINT) from error


def _trace_cores(records: list[dict[str, Any]]) -> list[Core]:
    cores: dict[Any, Core] = {}
    line_names = {}
    for record in records:
        if record.get("ph") != "M":
            continue
        if record.get("name") == "thread_name":
            line_names[record["pid"], record["tid"]] = record["args"]["name"]
        elif record.get("name") == "process_name":
            number = events.core_number(record["args"]["name"])
            if number is not None:
                cores[record["pid"]] = Core(number)
    for record in records:
        line = line_names.get((record.get("pid"), record.get("tid")))
        if record.get("ph") == "X" and line in events.LINES and record["pid"] in cores:
            stats = record.get("args", {})
            label = *events.name_and_text(record["name"], stats.get("long_name", "")), events.counts_of(stats)
            start, duration = (round(float(record.get(key, 0)) * _PS_PER_US) for key in ("ts", "dur"))
            cores[record["pid"]].lines.setdefault(line, []).append(Event(start, duration, *label))
    return list(cores.values())
