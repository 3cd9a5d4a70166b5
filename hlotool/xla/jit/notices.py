"""Tells the user when a function from `hlotool.jit` runs as it would under `jax.jit`. Imports no JAX."""

from __future__ import annotations

import sys
import traceback
import warnings

_NOT_THE_USERS = ("contextlib", "hlotool.", "jax.")


class Notices:
    """One function's. A reason is said once, whatever details follow its colon."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._said: set[str] = set()

    def not_rewritten(self, reason: str) -> None:
        kind = reason.partition(":")[0]
        if kind not in self._said:
            self._said.add(kind)
            homes = (
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
            )
            level = next((n for n, home in enumerate(homes, 1) if not home.startswith(_NOT_THE_USERS)), 1)
            warnings.warn(f"hlotool.jit leaves {self._name} as it is: {reason}.", stacklevel=level)
