"""The modules that an input holds, and the choice of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hlotool.hlo.errors import HloError


@dataclass(slots=True)
class Dump:
    """One module's HLO text, and what its surroundings said about it."""

    text: str
    source: str | None
    hints: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_excerpt: bool = False
    """Whether its file holds more than this module."""


@dataclass(frozen=True, slots=True)
class Option:
    """Something that `--module` can name."""

    name: str
    size: int
    number: int = field(default=0, kw_only=True)

    @property
    def label(self) -> str:
        return f"{self.number} ({self.name})"


@dataclass(frozen=True, slots=True)
class Candidate(Option):
    """A module that could be taken. Only the chosen one is read or converted."""

    read: Callable[[], Dump]
    stage: str = ""


_Option = TypeVar("_Option", bound=Option)


def choose(candidates: Sequence[_Option], choice: str | None, source: str | None) -> _Option:
    """The largest of the modules that `choice` names: by number, by name, or by part of a name."""
    return max(matching(candidates, choice, source), key=lambda candidate: candidate.size)


def matching(candidates: Sequence[_Option], choice: str | None, source: str | None) -> list[_Option]:
    if not choice:
        return list(candidates)
    number = choice.removeprefix("module_")
    if number.isdecimal():
        found = [each for each in candidates if str(each.number) == (number.lstrip("0") or "0")]
    else:
        found = [each for each in candidates if each.name == choice]
        found = found or [each for each in candidates if choice in each.name]
    if not found:
        hint = f"Give --module a number or a name from: {listing(candidates)}."
        raise HloError(f"there is no module {choice!r} here", source=source, hint=hint)
    return found


def listing(candidates: Sequence[Option], most: int = 12) -> str:
    """The modules' numbers and names, largest first."""
    labels = list(dict.fromkeys(each.label for each in sorted(candidates, key=lambda each: -each.size)))
    rest = len(labels) - most
    return ", ".join(labels[:most]) + (f" and {rest} more" if rest > 0 else "")
