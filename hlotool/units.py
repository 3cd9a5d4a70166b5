"""Figures inside sentences."""

from __future__ import annotations


def rounded(size: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{round(size / (1 << power), 1):g} {unit}"
    return f"{round(size)} B"


def rounded_flops(flops: float) -> str:
    for power, unit in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if flops >= 10**power:
            return f"{round(flops / 10**power, 1):g} {unit}FLOP"
    return f"{round(flops)} FLOP"
