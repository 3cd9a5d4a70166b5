"""Applies a rule to each instruction of a computation, in one pass that keeps the order, and sweeps up."""

from __future__ import annotations

from collections.abc import Callable

from hlotool.analysis.asynchronous import done_of
from hlotool.analysis.effects import Effects, ordered_by_hand
from hlotool.hlo import Computation, Instruction, opcodes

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
        if instruction not in computation:  # the rule may remove what it has made needless
            continue
        if replaced and not replaced.keys().isdisjoint(instruction.operands):
            instruction.set_operands([replaced.get(operand, operand) for operand in instruction.operands])
        replacement = None if instruction in pinned else rule(instruction)
        if replacement is None or replacement is instruction:
            order[instruction] = None
        else:
            replaced[instruction] = replacement
            place(replacement, order)
    if replaced:
        computation.root = replaced.get(computation.root, computation.root)
        for old in replaced:
            if old in computation and not old.users and not old.is_root and old.opcode != "parameter":
                computation.remove(old)
        order.update(dict.fromkeys(computation.instructions))
        computation.reorder(each for each in order if each in computation)
    return len(replaced)


def place(instruction: Instruction, order: dict[Instruction, None]) -> None:
    """Adds it to `order`, after whatever it reads that isn't there yet."""
    pending = [instruction]
    while pending:
        missing = [operand for operand in pending[-1].operands if operand not in order]
        if missing:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None


def remove_dead_instructions(computation: Computation, effects: Effects | None = None) -> int:
    """Keeps parameters, side effects, either end of a control edge, and the end of another's transfer."""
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
