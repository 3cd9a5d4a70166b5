"""The built-in passes by name, and the default pipeline."""

from __future__ import annotations

import importlib

from hlotool.passes.base import Pass

# Imported when chosen, so that `analyze` doesn't load the passes that it never runs.
PASSES = {
    "fusion": "hlotool.passes.fusion:Fusion",
}

DEFAULT_PIPELINE = ("decompose-collectives", "over-decompose", "fusion", "schedule")


def built_in(name: str) -> type[Pass]:
    home, _, attribute = PASSES[name].partition(":")
    found: type[Pass] = getattr(importlib.import_module(home), attribute)
    return found
