"""What a profile recorded on each TPU core, whichever file format it came in."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# A SparseCore's plane adds its own name after the number.
_CORE_PLANE = re.compile(r"/device:TPU:(\d{1,9})(?: \(pid \d+\))?$")
PROGRAMS_LINE, OPS_LINE, ASYNC_LINE = LINES = ("XLA Modules", "XLA Ops", "Async XLA Ops")


class Event(NamedTuple):
    """`name` is an instruction's or a program's, and `text` the instruction's HLO where it was recorded."""

    start_ps: int
    duration_ps: int
    name: str
    text: str = ""


@dataclass(slots=True)
class Core:
    number: int
    lines: dict[str, list[Event]] = field(default_factory=dict)


@dataclass(slots=True)
class Profile:
    source: str
    cores: list[Core]
    chip: str | None = None
    megacore: bool | None = None
    hlo_protos: dict[str, bytes] = field(default_factory=dict)  # by the name of the program's events
    notes: list[str] = field(default_factory=list)


def core_number(plane_name: str) -> int | None:
    match = _CORE_PLANE.search(plane_name)
    return int(match[1]) if match else None


def name_and_text(name: str, long_name: str) -> tuple[str, str]:
    """An instruction's name and text. Profiles put the text under either label, and may rename the op."""
    for text in (long_name, name):
        if match := re.match(r"\s*(?:ROOT )?%?([\w.\-]+) = ", text):
            return match[1], text
    return name, ""
