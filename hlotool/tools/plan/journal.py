"""A saved search: a header, then a line of JSON for each finished trial.

Lines are only appended, each flushed to disk, so a kill can tear the last at most. Nothing in it is trusted
to be current: a line says what it was computed from, and is used only while that holds.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.tools.plan.results import Figures, Trial
from hlotool.xla.planning.reads import Reads

FORMAT = "hlotool-plan"
VERSION = 1


@dataclass(frozen=True)
class Record:
    key: str
    """Of the candidate, the stage, the machine and the toolchain."""
    trial: Trial
    code: str
    reads: Reads
    digest: str
    """Of the lowered program."""


class Journal:
    """With no path, nothing is kept. `fresh` disregards what the file holds."""

    def __init__(self, path: Path | None, *, fresh: bool = False) -> None:
        self._path = path
        self._records: dict[str, list[Record]] = {}
        if path is not None:
            for record in self._open(path):
                if record and not fresh:
                    self._records.setdefault(record.key, []).append(record)

    def find(self, key: str) -> list[Record]:
        """The newest first."""
        return self._records.get(key, [])[::-1]

    def add(self, record: Record) -> None:
        self._append(asdict(record))

    def _open(self, path: Path) -> list[Record | None]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lines = path.read_bytes().splitlines() if path.exists() else []
        except OSError as error:
            raise self._unusable(error) from error
        lines = [line for line in lines if line]
        if not lines:
            self._append({"format": FORMAT, "version": VERSION})
        elif (header := _decoded(lines[0])).get("format") != FORMAT:
            raise HloError("this is not a saved search", source=str(path), hint="Give --save another file.")
        elif header.get("version") != VERSION:
            raise HloError(
                f"this search was saved in format {header.get('version')}, and this hlotool reads {VERSION}",
                source=str(path),
                hint="Give --save another file, or use the hlotool that wrote it.",
            )
        return [_record(_decoded(line)) for line in lines[1:]]

    def _append(self, value: dict[str, Any]) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("ab", buffering=0) as file:
                # The newline comes first, so that a torn line can't spoil the next.
                file.write((b"\n" if file.tell() else b"") + json.dumps(value).encode())
                os.fsync(file.fileno())
        except OSError as error:
            raise self._unusable(error) from error

    def _unusable(self, error: OSError) -> HloError:
        return HloError(
            f"can't save the search: {error.strerror}",
            source=str(self._path),
            hint="Give --save a file that you can write to.",
        )


def _decoded(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _record(fields: dict[str, Any]) -> Record | None:
    """None for a line that is damaged: its trial is run again."""
    try:
        trial = fields["trial"]
        if figures := trial["figures"]:
            figures.update({name: tuple(value) for name, value in figures.items() if isinstance(value, list)})
            trial["figures"] = Figures(**figures)
        fields["trial"] = Trial(**trial)
        return Record(**fields)
    except (KeyError, TypeError, AttributeError):
        return None
