"""What each figure of a chip file may be."""

from __future__ import annotations

import math
import re
from typing import Any

_MAY_BE_ZERO = (
    "_seconds",
    "cmem_bandwidth",
    "cmem_bytes",
    "die_to_die_bandwidth",
    "dma_issue_cycles",
    "dollars_per_hour",
    "largest_cube_slice_chips",
    "mxu_f32_cycles",
    "mxu_latency_cycles",
    "overlap_loss",
    "reserved_hbm_bytes",
    "sparsecores",
    "step_error",
    "wraparound_length",
)
_FRACTIONS = ("_efficiency", "_share", "overlap_loss")
# By a name's ending: its unit, an example, and the bounds outside which another unit must have been meant.
_UNITS = {
    "_bandwidth": ("bytes a second", "2400e9 for 2,400 GB/s", 1e5, math.inf),
    "_flops": ("FLOP a second", "918e12 for 918 TFLOP/s", 1e7, math.inf),
    "_bytes": ("bytes", "34_359_738_368 for 32 GiB", 1 << 12, math.inf),
    "_hz": ("hertz", "1.75e9 for 1.75 GHz", 1e5, math.inf),
    "_seconds": ("seconds", "1e-6 for a microsecond", 0, 0.3),
}
_PATTERNS = {
    "default_driver": ("fused|sparsecore", '"fused" or "sparsecore"'),
    "cores_first_from_jax": (r"(\d+(\.\d+)*)?", 'a version such as "0.11.1"'),
}


def problem_with(name: str, kind: str, value: Any) -> str | None:
    """What the figure must be, if it isn't. `kind` is its field's type."""
    if name in _PATTERNS:
        pattern, wanted = _PATTERNS[name]
        return None if isinstance(value, str) and re.fullmatch(pattern, value) else wanted
    if name == "device_kinds" and not value:
        return "a list of one name or more"
    if kind == "Rings":
        is_table = isinstance(value, dict) and all(map(_is_ring, value.values()))
        return None if is_table else "a table with each device once, such as { 2x2 = [0, 1, 3, 2] }"
    if kind == "str":
        return None if isinstance(value, str) else "a string"
    if kind == "bool":
        return None if isinstance(value, bool) else "true or false"
    if kind.startswith("tuple"):
        is_names = isinstance(value, list) and all(isinstance(entry, str) for entry in value)
        if name == "slice_shapes" and not (is_names and all(re.fullmatch(r"\d+(x\d+)*", v) for v in value)):
            return 'a list such as ["2x2", "2x4"]'
        return None if is_names else "a list of names"
    return _problem_with_number(name, kind, value)


def _problem_with_number(name: str, kind: str, value: Any) -> str | None:
    unit, example, least, most = _UNITS.get(name[name.rfind("_") :], ("", "", 0, math.inf))
    wanted = f"a number of {unit} ({example})" if unit else "a number"
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return wanted
    if value < 0 or (value == 0 and not name.endswith(_MAY_BE_ZERO)):
        return "above zero"
    if value and not least <= value <= most:
        return f"in the unit of chip files, {unit} ({example})"
    if kind == "int" and value != int(value):
        return "a whole number"
    return "at most 1" if name.endswith(_FRACTIONS) and value > 1 else None


def _is_ring(order: Any) -> bool:
    is_numbers = isinstance(order, list) and all(isinstance(number, int) for number in order)
    return is_numbers and sorted(order) == list(range(len(order)))
