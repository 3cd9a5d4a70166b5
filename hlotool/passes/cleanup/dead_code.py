"""Removes what nothing uses.

Kept: parameters, side effects, unknown opcodes, either end of a control edge, and the end of a
transfer that was started elsewhere.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hlotool.hlo import Module
from hlotool.rewrite import Effects
from hlotool.rewrite import remove_dead_instructions as remove_dead_instructions
from hlotool.rewrite.base import Pass, PassContext


@dataclass(frozen=True)
class DeadCode(Pass):
    """Remove instructions and computations that nothing uses."""

    name: ClassVar[str] = "dce"

    def run(self, module: Module, context: PassContext) -> None:
        remove_dead_code(module, context)


def remove_dead_code(module: Module, context: PassContext | None = None) -> None:
    effects = Effects()
    for computation in module.callees_first((module.entry,)):
        if (removed := remove_dead_instructions(computation, effects)) and context:
            context.changed(computation.name, f"removed {removed} unused instructions")
    if (removed := module.remove_unused_computations()) and context:
        context.changed(module.name, f"removed {removed} unused computations")
