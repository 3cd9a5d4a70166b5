"""Golden files of HLO: compares a module with one, and shows only the lines that really changed."""

from __future__ import annotations

import difflib
import re
from pathlib import Path

from hlotool.hlo import HloError, Module, parse
from hlotool.testing.canonical import canonical_text

FORMAT = 1

_HEADER = re.compile(r"// hlotool golden file, format (\d{1,9})")
_NAME = re.compile(r"%[\w.-]+")
_DEFINED = re.compile(r"(?:  (?:ROOT )?|ENTRY )?(%[\w.-]+)")
_NUMBERING = re.compile(r"(?<=[\w-])\.\d+\b")
_CHANNEL = re.compile(r"channel_id=\d+")
_MOST_LINES = 200
_LONGEST_LINE = 400


def golden_difference(module: Module, path: Path) -> str | None:
    """None if the file holds the same program. The file may be any HLO text."""
    text = path.read_text(encoding="utf-8-sig")
    if (header := _HEADER.match(text)) and int(header[1]) > FORMAT:
        raise HloError(f"this golden file has format {header[1]}", hint="Upgrade hlotool.", source=str(path))
    expected = canonical_text(parse(text, str(path)))
    actual = canonical_text(module)
    return None if actual == expected else _diff(expected.splitlines(), actual.splitlines(), str(path))


def write_golden(module: Module, path: Path) -> None:
    text = f"// hlotool golden file, format {FORMAT}\n{canonical_text(module)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _diff(expected: list[str], actual: list[str], label: str) -> str:
    # One more instruction renumbers all that follow. Undo that, unless the numbers are the difference.
    calm = _without_channels(expected), _without_channels(_with_names_from(expected, actual))
    old, new = calm if calm[0] != calm[1] else (expected, actual)
    lines = list(difflib.unified_diff(old, new, label, "actual", lineterm="", n=2))
    shown = [line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} ..." for line in lines]
    if len(shown) > _MOST_LINES:
        shown[_MOST_LINES:] = [f"... and {len(shown) - _MOST_LINES:,} more lines"]
    return "\n".join(shown)


def _without_channels(lines: list[str]) -> list[str]:
    return [_CHANNEL.sub("channel_id=_", line) for line in lines]


def _with_names_from(expected: list[str], actual: list[str]) -> list[str]:
    """`actual`, with each instruction named as its counterpart in `expected`, and new ones marked."""
    names = {}
    matcher = difflib.SequenceMatcher(None, _outlines(expected), _outlines(actual), autojunk=False)
    for _, start, end, new_start, new_end in matcher.get_opcodes():
        unclaimed = _defined(expected[start:end])
        for new in _defined(actual[new_start:new_end]):
            if old := next((n for n in unclaimed if _NUMBERING.sub("", n) == _NUMBERING.sub("", new)), None):
                names[new] = old
                unclaimed.remove(old)
    return [_NAME.sub(lambda name: names.get(name[0], f"%new.{name[0][1:]}"), line) for line in actual]


def _outlines(lines: list[str]) -> list[str]:
    return [_NAME.sub(lambda name: _NUMBERING.sub("", name[0]), line) for line in _without_channels(lines)]


def _defined(lines: list[str]) -> list[str]:
    return [match[1] for line in lines if (match := _DEFINED.match(line))]
