"""Which instructions call each computation."""

from __future__ import annotations

from collections.abc import Iterable

from hlotool.hlo import Computation, Instruction, Module, opcodes

Callers = dict[Computation, list[Instruction]]


def callers_among(instructions: Iterable[Instruction]) -> Callers:
    callers: Callers = {}
    for caller in instructions:
        for callee in caller.callees:
            callers.setdefault(callee, []).append(caller)
    return callers


def control_callers(module: Module) -> Callers:
    """Only the loops, calls and conditionals that the entry reaches."""
    computations = module.control_computations()
    return callers_among(op for each in computations for op in each.find(*opcodes.CONTROL_FLOW))
