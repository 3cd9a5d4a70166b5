"""HLO's element types as NumPy's."""

from __future__ import annotations

import re
from typing import Any

import ml_dtypes
import numpy as np

from hlotool.hlo.errors import HloError

_FAMILIES = {"s": "int", "u": "uint", "f": "float", "bf": "bfloat", "c": "complex"}


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype == "pred":
        return np.dtype(bool)
    if parts := re.fullmatch(r"(s|u|f|bf|c)(\d+)(\w*)", dtype):
        family, bits, form = parts.groups()
        name = f"{_FAMILIES[family]}{bits}_{form}".rstrip("_")
        if scalar := getattr(np, name, None) or getattr(ml_dtypes, name, None):
            found: np.dtype[Any] = np.dtype(scalar)
            return found
    raise HloError(f"JAX has no arrays of type {dtype}")


def epsilon(dtype: str) -> float:
    """The gap between 1 and the next number of a floating-point or complex type."""
    limits: Any = ml_dtypes.finfo
    return float(limits(numpy_dtype(dtype)).eps)


def integer_limits(dtype: str) -> Any:
    """With `min`, `max` and `bits`."""
    limits: Any = ml_dtypes.iinfo
    return limits(numpy_dtype(dtype))


def largest(dtype: str) -> float:
    """The largest finite number of a floating-point or complex type."""
    limits: Any = ml_dtypes.finfo
    return float(limits(numpy_dtype(dtype)).max)
