"""Applies a rule to each instruction of a computation, in one pass that keeps the order."""

from __future__ import annotations

from collections.abc import Callable

from hlotool.analysis.effects import ordered_by_hand
from hlotool.hlo import Computation, Instruction

Rule = Callable[[Instruction], Instruction | None]


def replace_each(computation: Computation, rule: Rule) -> int:
    """Replaces each instruction by what `rule` returns for it, if anything, and counts them.

    The rule sees operands that are already replaced. What it builds takes the old instruction's place
    in the order. Each user is rewired once, so a tuple of thousands costs no more than its length.
    Instructions with control edges are not offered.
    """
    pinned = ordered_by_hand(computation)
    replaced: dict[Instruction, Instruction] = {}
    order: dict[Instruction, None] = {}
    for instruction in computation.instructions:
        if replaced and not replaced.keys().isdisjoint(instruction.operands):
            instruction.set_operands([replaced.get(operand, operand) for operand in instruction.operands])
        replacement = None if instruction in pinned else rule(instruction)
        if replacement is None or replacement is instruction:
            order[instruction] = None
        else:
            replaced[instruction] = replacement
            _place(replacement, order)
    if replaced:
        computation.root = replaced.get(computation.root, computation.root)
        for old in replaced:
            if not old.users and old.opcode != "parameter":
                computation.remove(old)
        order.update(dict.fromkeys(computation.instructions))
        computation.reorder(order)
    return len(replaced)


def _place(instruction: Instruction, order: dict[Instruction, None]) -> None:
    pending = [instruction]
    while pending:
        missing = [operand for operand in pending[-1].operands if operand not in order]
        if missing:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
