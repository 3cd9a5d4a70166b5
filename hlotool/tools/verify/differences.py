"""Measures of how far two arrays are apart."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def numbers(array: Any) -> Any:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64, copy=False)


def scale_of(want: Any) -> Any:
    """Each element's size plus the median: one mask value of -1e30 must not excuse all the others."""
    sizes = np.abs(want[np.isfinite(want) & (want != 0)])
    return np.abs(want) + (np.median(sizes) if sizes.size else 0)


def mismatches(want: Any, got: Any, tolerance: float, noise: float = 0) -> Any:
    if want.dtype.kind not in "fc":
        return want != got
    close = np.isfinite(want) & (np.abs(got - want) <= tolerance * scale_of(want) + noise)
    return ~(close | (got == want) | np.isnan(want))


def rounding_errors(exact: Any, rounded: Any, tolerance: float) -> Any:
    """Relative, of the whole array and of its average element. For integers, the share that is off."""
    if not exact.size:
        return np.zeros(2)
    if exact.dtype.kind not in "fc":
        gaps = np.abs(numbers(rounded) - numbers(exact))
        return np.full(2, np.mean((exact != rounded) & (gaps >= tolerance * np.abs(numbers(exact)))))
    finite = np.isfinite(exact)
    gaps = np.nan_to_num(np.abs(numbers(rounded)[finite] - exact[finite]), nan=math.inf, posinf=math.inf)
    sizes = np.abs(exact[finite])
    if not 0 < (whole := np.linalg.norm(sizes)) < math.inf:
        return np.zeros(2)
    return np.array([np.linalg.norm(gaps) / whole, np.minimum(gaps / scale_of(sizes), 1).mean()])


def describe_mismatch(want: Any, got: Any, wrong: Any) -> str:
    gaps = np.nan_to_num(np.abs(numbers(got) - numbers(want)), nan=math.inf)
    worst = np.unravel_index(np.argmax(np.where(wrong, gaps, -1)), want.shape)
    device, *index = map(int, worst)
    return (
        f"differs in {int(wrong.sum()):,} of {wrong.size:,} elements, most on device {device} at {index}: "
        f"{want[worst]!s} became {got[worst]!s}"
    )
