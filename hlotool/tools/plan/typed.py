"""Reads the values of a choice as they are typed on a command line."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.xla.planning.source import is_plain

_RANGE = re.compile(r"(\d{1,15})\.\.(\d{1,15})(?::(\d{1,15}))?")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_MOST_VALUES = 20_000


class Typed(str):
    """A value that `build` gets as the Python literal that it spells, and a command letter for letter."""


def typed_values(text: str) -> Iterator[Any]:
    """Commas part them, except in brackets or quotes. 8..64 doubles, and 8..64:8 counts in eights."""
    for word in _words(text):
        if not (match := _RANGE.fullmatch(word)):
            yield Typed(word)
            continue
        first, last, step = (int(number or 0) for number in match.groups())
        if (
            first > last
            or not (step if match[3] else first)
            or (step and (last - first) / step > _MOST_VALUES)
        ):
            raise HloError(
                f"can't count through {word}", hint="8..512 doubles from 8, and 8..512:8 counts in eights."
            )
        doubled = (first << power for power in range((last // max(first, 1)).bit_length()))
        yield from range(first, last + 1, step) if step else doubled


def as_meant(lists: Any, *, for_command: bool = False) -> Any:
    """Replaces each `Typed` in the lists of a mapping, and leaves all else."""
    if not isinstance(lists, Mapping):
        return lists
    return {
        name: [_meant(v, for_command) if isinstance(v, Typed) else v for v in values]
        if isinstance(values, list)
        else values
        for name, values in lists.items()
    }


def _meant(text: str, for_command: bool) -> Any:
    if for_command and _QUOTED.fullmatch(text):
        return text[1:-1]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return str(text)
    return value if not for_command or (is_plain(value) and str(value) == text) else str(text)


def _words(text: str) -> Iterator[str]:
    start = depth = 0
    for match in re.finditer(rf"(?:^|(?<=[,(\[{{ ]))(?:{_QUOTED.pattern})|[][(){{}},]", text):
        depth += (match[0] in ("(", "[", "{")) - (match[0] in (")", "]", "}"))
        if match[0] == "," and depth <= 0:
            yield text[start : match.start()].strip()
            start, depth = match.end(), 0
    yield text[start:].strip()
