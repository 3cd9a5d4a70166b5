"""The built-in passes by name, and the default pipeline."""

from __future__ import annotations

import importlib

from hlotool.rewrite.base import Pass

# Imported when chosen, so that `analyze` doesn't load the passes that it never runs.
PASSES = {
    "cleanup": "hlotool.passes.cleanup:CleanUp",
    "cse": "hlotool.passes.cleanup.subexpressions:CommonSubexpressions",
    "dce": "hlotool.passes.cleanup.dead_code:DeadCode",
    "inline": "hlotool.passes.cleanup.inlining:Inline",
    "reduce-scatter": "hlotool.passes.cleanup.reduce_scatters:ReduceScatters",
    "simplify": "hlotool.passes.cleanup.simplify:Simplify",
    "unfuse": "hlotool.passes.cleanup.unfuse:Unfuse",
    "over-decompose": "hlotool.passes.overdecompose:OverDecompose",
    "fusion": "hlotool.passes.fusion:Fusion",
    "decompose-collectives": "hlotool.passes.decompose:DecomposeCollectives",
    "schedule": "hlotool.passes.schedule:Schedule",
}

DEFAULT_PIPELINE = ("decompose-collectives", "over-decompose", "fusion", "schedule")


def built_in(name: str) -> type[Pass]:
    home, _, attribute = PASSES[name].partition(":")
    found: type[Pass] = getattr(importlib.import_module(home), attribute)
    return found
