"""Rewrites of a module, one pass a file, and the manager that runs them.

The classes named here take their options as keywords: `passes=[Fusion(multi_output=False)]`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hlotool.passes.decompose import DecomposeCollectives as DecomposeCollectives
    from hlotool.passes.fusion import Fusion as Fusion
    from hlotool.passes.overdecompose import OverDecompose as OverDecompose
    from hlotool.passes.schedule import Schedule as Schedule

_NAMES = {
    "DecomposeCollectives": "decompose-collectives",
    "Fusion": "fusion",
    "OverDecompose": "over-decompose",
    "Schedule": "schedule",
}

__all__ = sorted(_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module 'hlotool.passes' has no attribute {name!r}")
    from hlotool.passes.registry import built_in

    return built_in(_NAMES[name])
