"""What may be dropped, merged or moved without anyone noticing."""

from __future__ import annotations

from hlotool.hlo import Computation, Instruction, Module
from hlotool.hlo.instruction import Effects as Effects

HOST_MEMORY = 5


def ordered_by_hand(computation: Computation) -> set[Instruction]:
    """The instructions at either end of a control edge."""
    later = [instruction for instruction in computation.instructions if instruction.control_predecessors]
    return {*later, *(earlier for instruction in later for earlier in instruction.control_predecessors)}


def touches_host(instruction: Instruction) -> bool:
    shapes = [value.shape for value in (instruction, *instruction.operands)]
    shapes += [leaf for shape in shapes if shape.elements for leaf in shape.leaves()]
    return HOST_MEMORY in [shape.memory_space for shape in shapes]


def main_computations(module: Module) -> list[Computation]:
    """The entry and the control flow under it, callees first, without what runs on other cores."""
    control = set(module.control_computations())
    return [
        computation
        for computation in module.callees_first((module.entry,))
        if computation in control and computation.attrs.get("execution_thread", '"main"') == '"main"'
    ]
