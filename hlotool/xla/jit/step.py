"""What passes between JAX's side of `hlotool.jit` and the side that rewrites. Imports no JAX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hlotool.hlo import Module


@dataclass(frozen=True)
class Step:
    module: Callable[[], Module]
    """Partitions the program, which takes a while. Raises an HloError if it can't be rewritten."""
    devices: int
    chip: str | None = None
    """Known only on TPU devices."""
    flags: dict[str, Any] = field(default_factory=dict)
    """Those that the user gives the compiler."""


Rewrite = Callable[[Step], tuple[Module | None, dict[str, Any]]]
"""Gives the new module, or None to keep JAX's own program, and flags to add for the TPU compiler."""
