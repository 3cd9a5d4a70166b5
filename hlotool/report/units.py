"""Figures as people read them, and text from a dump made safe to show."""

from __future__ import annotations

import re

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def seconds_text(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if abs(seconds) >= size * 0.9995:
            return f"{_three_figures(seconds / size)} {unit}"
    return f"{_three_figures(seconds * 1e9)} ns" if seconds else "0 s"


def bytes_text(size: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(size) >= 1 << power:
            return f"{_three_figures(size / (1 << power))} {unit}"
    return f"{size:.0f} B"


def flops_text(flops: float) -> str:
    for power, unit in ((18, "E"), (15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if abs(flops) >= 10**power:
            return f"{_three_figures(flops / 10**power)} {unit}FLOP"
    return f"{flops:.0f} FLOP"


def printable(text: str) -> str:
    """One line with no terminal escapes in it."""
    return _UNPRINTABLE.sub("?", text)


def _three_figures(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
