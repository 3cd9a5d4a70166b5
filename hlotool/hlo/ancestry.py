"""What each instruction of a computation waits for, kept up to date while the graph is edited."""

from __future__ import annotations

from hlotool.hlo.instruction import Instruction


class Ancestry:
    """Sets of instructions are bits of an integer. Only the opcodes that were asked about get bits.

    A set is worked out when it is first needed, and an edit forgets only those downstream of it. So a pass
    that works its way through a computation, in either direction, pays for each instruction about once.
    """

    def __init__(self) -> None:
        self._opcodes: set[str] = set()
        self._places: dict[Instruction, int] = {}
        self._sets: dict[Instruction, int] = {}
        self._control_successors: dict[Instruction, list[Instruction]] = {}

    def bit(self, instruction: Instruction) -> int:
        """Ask for all the bits of a question before its sets."""
        if instruction.opcode not in self._opcodes:
            self._opcodes.add(instruction.opcode)
            self._sets.clear()
        if instruction not in self._places:
            self.forget(instruction)
        return 1 << self._places.setdefault(instruction, len(self._places))

    def of(self, instruction: Instruction) -> int:
        """Itself, and all that it waits for."""
        sets, pending, entered = self._sets, [instruction], set()
        while pending:
            last = pending[-1]
            needed = last.operands + last.control_predecessors
            if last in sets:
                pending.pop()
            elif missing := [other for other in needed if other not in sets]:
                if last in entered:
                    raise last.error("it depends on itself", hint="Break the cycle.")
                entered.add(last)
                pending += missing
            else:
                found = 0
                if last.opcode in self._opcodes:
                    found = 1 << self._places.setdefault(last, len(self._places))
                for other in needed:
                    found = found | sets[other] if found else sets[other]  # a chain shares one integer
                for other in last.control_predecessors:
                    self._control_successors.setdefault(other, []).append(last)
                sets[last] = found
        return sets[instruction]

    def forget(self, edited: Instruction) -> None:
        pending = [edited]
        while pending:
            if self._sets.pop(stale := pending.pop(), None) is not None:
                pending += [*stale.users, *self._control_successors.pop(stale, ())]
