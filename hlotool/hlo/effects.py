"""Whether an instruction does more than compute its value."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hlotool.hlo import opcodes

if TYPE_CHECKING:
    from hlotool.hlo.computation import Computation
    from hlotool.hlo.instruction import Instruction

_ALWAYS_PURE = opcodes.NEVER_CALLS - opcodes.SIDE_EFFECTING - opcodes.COLLECTIVE


class Effects:
    """Looks at each computation once, so keep one to ask about many instructions."""

    def __init__(self) -> None:
        self._computations: dict[Computation, bool] = {}

    def of(self, instruction: Instruction) -> bool:
        if instruction.opcode in _ALWAYS_PURE:
            return False
        opcode = opcodes.synchronous(instruction.opcode)
        if opcode in opcodes.SIDE_EFFECTING or opcode not in opcodes.ROWS:  # which might do anything
            return True
        if instruction.flag("custom_call_has_side_effect") or instruction.flag("constrain_layout"):
            return True
        return any(map(self._within, instruction.callees))

    def _within(self, computation: Computation) -> bool:
        if computation not in self._computations:
            self._computations[computation] = any(map(self.of, computation.instructions))
        return self._computations[computation]
