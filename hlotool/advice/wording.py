"""Figures inside sentences."""

from __future__ import annotations


def exact(size: float) -> str:
    """To the byte, so that it can be matched with a shape or with the compiler's error."""
    return f"{round(size):,} B"


def rounded(size: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{round(size / (1 << power), 1):g} {unit}"
    return exact(size)
