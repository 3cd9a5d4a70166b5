"""Inlines calls, drops what is dead or repeated, and forms reduce-scatters.

Evidence: XLA's open passes do the same on every backend. In the compiled twins of dumps that leave out
their tables of offsets, each such all-reduce and its slice are a reduce-scatter.
"""

from __future__ import annotations

from hlotool.hlo import Module
from hlotool.passes.cleanup import clean_up, form_reduce_scatters
from hlotool.rewrite.base import PassContext


def run(module: Module, context: PassContext) -> list[str]:
    clean_up(module)
    assumed = form_reduce_scatters(module, assume_tables=True)
    if not assumed:
        return []
    return [
        f"The dump leaves out the offsets of the slices after {len(assumed)} all-reduces, such as "
        f"{assumed[0]}. They are assumed to be in device order, which makes each a reduce-scatter."
    ]
