"""Puts each computation in the order in which XLA visits it, so that the order of the text means nothing.

Evidence: `HloComputation::MakeInstructionPostOrder`. Only a scheduled module's text says what runs when.
"""

from __future__ import annotations

from hlotool.hlo import Computation, Instruction, Module
from hlotool.rewrite.base import PassContext


def run(module: Module, context: PassContext) -> list[str]:
    for computation in module.computations:
        order = post_order(computation)
        for instruction in order:
            instruction.set_operands(instruction.operands)  # which puts each one's users in this order too
        computation.reorder(order)
    return []


def post_order(computation: Computation) -> list[Instruction]:
    unused = sorted((i for i in computation.instructions if not i.users), key=lambda i: i.name)
    placed: dict[Instruction, None] = {}
    for last in (*computation.parameters, computation.root, *unused):
        stack = [(last, iter(last.operands + last.control_predecessors))]
        while stack:
            needed = next((other for other in stack[-1][1] if other not in placed), None)
            if needed is None:
                placed[stack.pop()[0]] = None
            else:
                stack.append((needed, iter(needed.operands + needed.control_predecessors)))
    return list(placed)
