"""Integer arrays as text, for the command line and a dump's comment: `5,2048x64,0..7`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

MOST_INTEGERS = 1 << 20  # a kernel's scalar memory holds no more
_NUMBER = r"-?[0-9]{1,18}"
_PART = re.compile(rf"({_NUMBER})(?:[x*]([0-9]{{1,18}})|\.\.({_NUMBER}))?")


def read_integers(text: str) -> tuple[int, ...]:
    """`2048x64` is 2048 that many times, and `0..7` includes 7. Brackets and spaces only separate."""
    numbers: list[int] = []
    for word in re.findall(r"[^\s,\[\](){}]+", text):
        if not (part := _PART.fullmatch(word)):
            raise ValueError(word)
        first = int(part[1])
        count = int(part[3]) + 1 - first if part[3] else int(part[2] or 1)
        if not 0 < count <= MOST_INTEGERS - len(numbers):
            raise ValueError(word)
        numbers += range(first, first + count) if part[3] else [first] * count
    if not numbers:
        raise ValueError(text)
    return tuple(numbers)


def integers_text(numbers: Sequence[int]) -> str:
    parts, start = [], 0
    while start < len(numbers):
        first, stop = numbers[start], start + 1
        step = int(stop < len(numbers) and numbers[stop] == first + 1)
        while stop < len(numbers) and numbers[stop] == numbers[stop - 1] + step:
            stop += 1
        count = stop - start
        parts.append(
            f"{first}..{numbers[stop - 1]}" if step else f"{first}x{count}" if count > 1 else str(first)
        )
        start = stop
    return ",".join(parts)


def values_hint(values: Mapping[int, Sequence[int]]) -> str:
    """Each argument's number and contents, as one word."""
    return ";".join(f"{number}:{integers_text(numbers)}" for number, numbers in values.items())


def hinted_values(hint: str) -> dict[int, tuple[int, ...]]:
    pairs = (part.split(":") for part in hint.split(";") if part)
    return {int(number): read_integers(text) for number, text in pairs}
