"""What a profile recorded on each TPU core, whichever file format it came in."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A SparseCore's plane adds its own name after the number.
_CORE_PLANE = re.compile(r"/device:TPU:(\d{1,9})(?: \(pid \d+\))?$")
PROGRAMS_LINE, OPS_LINE, ASYNC_LINE = LINES = ("XLA Modules", "XLA Ops", "Async XLA Ops")


class Counts(NamedTuple):
    """What the compiler counted for one run of an op. Zero where it didn't."""

    category: str = ""
    flops: float = 0
    bytes_accessed: float = 0


class Event(NamedTuple):
    """`name` is an instruction's or a program's, and `text` the instruction's HLO where it was recorded."""

    start_ps: int
    duration_ps: int
    name: str
    text: str = ""
    counts: Counts = Counts()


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


def counts_of(stats: Mapping[str, Any]) -> Counts:
    def amount(name: str) -> float:
        text = str(stats.get(name))
        return float(text) if re.fullmatch(r"[0-9]{1,30}(\.[0-9]*)?", text) else 0

    one_core, raw = amount("bytes_accessed"), amount("raw_bytes_accessed")
    cores = 2 if one_core and round(raw / one_core) == 2 else 1  # a megacore op's counts are halved
    flops = cores * (amount("model_flops") or amount("flops"))
    return Counts(str(stats.get("hlo_category", "")), flops, raw or one_core)


def name_and_text(name: str, long_name: str) -> tuple[str, str]:
    """An instruction's name and text. Profiles put the text under either label, and may rename the op."""
    for text in (long_name, name):
        if match := re.match(r"\s*(?:ROOT )?%?([\w.\-]+) = ", text):
            return match[1], text
    return name, ""
