"""What may be dropped, merged or moved without anyone noticing."""

from __future__ import annotations

from hlotool.hlo import Computation, Instruction, Module, opcodes

HOST_MEMORY = 5

# An opcode that isn't listed here might do anything, so it counts as having an effect.
_PURE = (
    opcodes.NEVER_CALLS
    | opcodes.MATMUL
    | opcodes.COLLECTIVE
    | opcodes.CONTROL_FLOW
    | frozenset(
        """add-dependency async batch-norm-grad batch-norm-inference batch-norm-training cholesky
        custom-call domain dynamic-reshape fft fusion get-dimension-size map reduce reduce-window
        rng-bit-generator scatter select-and-scatter set-dimension-size sort topk triangular-solve""".split()  # noqa: SIM905
    )
)


class Effects:
    """`Instruction.has_side_effect` for a whole module, looking at each computation once."""

    def __init__(self) -> None:
        self._computations: dict[Computation, bool] = {}

    def of(self, instruction: Instruction) -> bool:
        if instruction.opcode in opcodes.NEVER_CALLS:
            return False
        if opcodes.synchronous(instruction.opcode) not in _PURE:
            return True
        if instruction.flag("custom_call_has_side_effect") or instruction.flag("constrain_layout"):
            return True
        return any(map(self._within, instruction.callees))

    def _within(self, computation: Computation) -> bool:
        if computation not in self._computations:
            self._computations[computation] = any(map(self.of, computation.instructions))
        return self._computations[computation]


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
