"""Time and memory by line of the user's program, and the files themselves where the user offers them."""

from __future__ import annotations

import contextlib
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hlotool.hlo.sources import SourceLocation, call_stack
from hlotool.tools.analyze.breakdowns.buffers import PlacedBuffer
from hlotool.tools.analyze.breakdowns.totals import PlacedOp, Total

MOST_SOURCE_BYTES = 1 << 20


@dataclass(eq=False)
class Line:
    function: str = ""
    own: Total = field(default_factory=lambda: Total("", []))
    with_calls: Total = field(default_factory=lambda: Total("", []))
    peak_bytes: int = 0
    """Of the buffers at the peak that it, or a call from it, computed."""


Lines = dict[tuple[str, int], Line]


def by_line(ops: Iterable[PlacedOp], buffers: Iterable[PlacedBuffer] = ()) -> Lines:
    """By the file's whole path, since two files can share a name."""
    lines: Lines = defaultdict(Line)

    def of(calls: list[SourceLocation]) -> list[Line]:
        for call in calls:
            lines[call.file, call.line].function = call.function
        return list(dict.fromkeys(lines[call.file, call.line] for call in calls))

    for placed in ops:
        for depth, line in enumerate(of(call_stack(placed.described))):
            line.with_calls.ops.append(placed)
            if not depth:
                line.own.ops.append(placed)
    for held in buffers:
        for line in of(call_stack(held.maker)):
            line.peak_bytes += held.buffer.bytes
    return dict(lines)


def read_sources(lines: Lines, folders: Sequence[Path]) -> dict[str, list[str]]:
    """The costliest files, up to a limit. A dump's paths are untrusted: it reads only folders' .py files."""
    files: dict[str, dict[int, Line]] = defaultdict(dict)
    for (file, number), line in sorted(lines.items(), key=lambda item: -item[1].with_calls.seconds):
        files[file][number] = line
    matches = {file: match for file in files if (match := _find(file, folders))}
    texts, room = {}, MOST_SOURCE_BYTES
    for file, (depth, path) in matches.items():
        is_closest = depth == max(other for other, same in matches.values() if same == path)
        with contextlib.suppress(OSError, SyntaxError, UnicodeError):
            if is_closest and (size := path.stat().st_size) <= room:
                with tokenize.open(path) as opened:
                    text = [row.rstrip("\n") for row in opened]
                if _agrees(text, files[file]):
                    texts[file], room = text, room - size
    return texts


def _find(file: str, folders: Sequence[Path]) -> tuple[int, Path] | None:
    """By the longest end of its path, since the dump may come from another computer."""
    parts = [part for part in re.split(r"[/\\]", file) if part]
    # An installed package's utils.py is not the user's.
    shortest = min(
        (len(parts) - n - 1 for n, part in enumerate(parts) if part.endswith("-packages")), default=1
    )
    for depth in range(len(parts), shortest - 1, -1):
        for folder in folders:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                path = folder.joinpath(*parts[-depth:]).resolve()
                if path.suffix == ".py" and path.is_relative_to(folder.resolve()) and path.is_file():
                    return depth, path
    return None


def _agrees(text: list[str], lines: dict[int, Line]) -> bool:
    """Figures beside another version of a file would mislead: each line must follow its function's def."""
    for number, line in lines.items():
        name = line.function.rpartition(".")[2]
        if number > len(text) or (name.isidentifier() and f"def {name}" not in "\n".join(text[:number])):
            return False
    return True
