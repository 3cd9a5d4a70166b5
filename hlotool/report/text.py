"""Words that the reports share, and text from a dump made safe to show."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from hlotool.machine.throughput import Throughput
from hlotool.units import brief_count, count_text

RESOURCE_TITLES = {
    "mxu": "matmul-bound ops",
    "vpu": "vector-bound ops",
    "hbm": "HBM-bound ops",
    "ici": "waiting for collectives",
    "dcn": "waiting for other slices",
    "sparsecore": "waiting for SparseCores",
    "dma": "waiting for prefetches",
    "pcie": "waiting for the host",
}
PHASE_TITLES = {
    "forward": "forward",
    "backward": "backward",
    "recomputation": "recomputation",
    "other": "optimizer",
}
LANE_TITLES = {
    "control": "Loops and calls",
    "tensorcore": "TensorCore",
    "wait": "Exposed waits",
    "ici": "ICI",
    "dcn": "DCN",
    "sparsecore": "SparseCore",
    "dma": "Prefetches",
    "pcie": "Host (PCIe)",
}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line with no terminal escapes in it."""
    return _UNPRINTABLE.sub("?", text)


def first_few(names: Sequence[str], most: int | None = 1) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if most and len(names) > most else shown


def run_text(figures: Throughput) -> str:
    if not (figures.run_days and figures.run_tokens):
        return ""
    cost = f" and ${count_text(figures.run_dollars)}" if figures.run_dollars else ""
    return f"{count_text(figures.run_days)} days{cost} for {brief_count(figures.run_tokens)} tokens"


def json_text(report: object, indent: int = 1) -> str:
    return json.dumps(report, indent=indent) + "\n"
