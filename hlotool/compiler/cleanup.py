"""Inlines calls, drops what is dead or repeated, and forms reduce-scatters.

Evidence: XLA's open passes do the same on every backend. In the compiled twins of dumps that leave out
their tables of offsets, each such all-reduce and its slice are a reduce-scatter.
"""

from __future__ import annotations

from hlotool.analysis.per_device import reads_elided_table
from hlotool.hlo import Instruction, Module
from hlotool.hlo.groups import Groups, device_groups
from hlotool.passes.cleanup import clean_up
from hlotool.passes.cleanup.reduce_scatters import Refusal, form_reduce_scatters
from hlotool.rewrite.base import PassContext


def run(module: Module, context: PassContext) -> list[str]:
    assumed = []

    def in_device_order(total: Instruction, part: Instruction) -> tuple[int, Groups]:
        whole, groups = part.operands[0].shape.dims, device_groups(total)
        cut = [d for d, kept in enumerate(part.shape.dims) if kept != whole[d]]
        is_even = len(cut) == 1 and part.shape.dims[cut[0]] * len(groups[0]) == whole[cut[0]]
        if not is_even or not reads_elided_table(part.operands[1 + cut[0]]):
            raise Refusal
        assumed.append(total.name)
        return cut[0], groups

    clean_up(module)
    form_reduce_scatters(module, find_parts=in_device_order)
    if not assumed:
        return []
    return [
        f"The dump leaves out the offsets of the slices after {len(assumed)} all-reduces, such as "
        f"{assumed[0]}. They are assumed to be in device order, which makes each a reduce-scatter."
    ]
