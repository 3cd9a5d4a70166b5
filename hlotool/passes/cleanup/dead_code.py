"""Removes what nothing uses.

Kept: parameters, side effects, unknown opcodes, either end of a control edge, and the end of a
transfer that was started elsewhere.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hlotool.analysis.asynchronous import done_of
from hlotool.analysis.effects import Effects, ordered_by_hand
from hlotool.hlo import Computation, Instruction, Module, opcodes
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


def remove_dead_instructions(computation: Computation, effects: Effects | None = None) -> int:
    effects = effects or Effects()
    pinned = ordered_by_hand(computation)
    removed = 0
    for instruction in reversed(computation.instructions):
        if instruction.users or instruction.is_root or instruction.opcode == "parameter":
            continue
        if (
            instruction not in pinned
            and not effects.of(instruction)
            and _can_go(instruction, effects, pinned)
        ):
            computation.remove(instruction)
            removed += 1
    return removed


def _can_go(instruction: Instruction, effects: Effects, pinned: set[Instruction]) -> bool:
    """A done goes only if its start will go too."""
    if not opcodes.is_async_done(instruction.opcode):
        return True
    start = instruction.operands[0]
    return done_of(start) is instruction and start not in pinned and not effects.of(start)
