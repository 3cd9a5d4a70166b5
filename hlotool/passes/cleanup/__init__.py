"""Clean-ups that the passes need. Each is a function over a module, and a pass of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hlotool.hlo import Module
from hlotool.passes.cleanup.dead_code import remove_dead_code
from hlotool.passes.cleanup.inlining import inline_calls
from hlotool.passes.cleanup.padded_scatters import unpad_reduce_scatters
from hlotool.passes.cleanup.reduce_scatters import form_reduce_scatters
from hlotool.passes.cleanup.simplify import simplify
from hlotool.passes.cleanup.sinking import sink_broadcasts
from hlotool.passes.cleanup.subexpressions import merge_common_subexpressions
from hlotool.passes.cleanup.synchronous import make_synchronous
from hlotool.passes.cleanup.traffic import shrink_collectives
from hlotool.passes.cleanup.unfuse import unfuse
from hlotool.rewrite.base import Pass, PassContext


@dataclass(frozen=True)
class CleanUp(Pass):
    """All the clean-ups but `unfuse`, as XLA runs them before it fuses."""

    name: ClassVar[str] = "cleanup"

    def run(self, module: Module, context: PassContext) -> None:
        clean_up(module, context)


def clean_up(module: Module, context: PassContext | None = None, *, merge_collectives: bool = True) -> None:
    """What XLA does to any module before it fuses it."""
    remove_dead_code(module, context)
    inline_calls(module, context)
    simplify(module, context)
    sink_broadcasts(module, context)
    # Equal reductions are always merged: their matmuls are, and one with two readers can't be decomposed.
    merge_common_subexpressions(module, context, apart=() if merge_collectives else ("all-gather",))
    form_reduce_scatters(module, context)
    if merge_collectives:
        shrink_collectives(module, context)
    module.remove_unused_computations()


def to_dataflow(module: Module, context: PassContext | None = None) -> None:
    """Leaves any partitioned or compiled module unfused, unscheduled and synchronous, with dots."""
    make_synchronous(module)
    unfuse(module, context)
    # Two matmuls that each have a collective of their own can each be decomposed.
    clean_up(module, context, merge_collectives=False)
    unpad_reduce_scatters(module, context)
