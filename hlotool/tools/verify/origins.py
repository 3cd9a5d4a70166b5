"""The arguments and constants of a module that a value is made from."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hlotool.analysis.values import Value, ValueFlow, copied
from hlotool.hlo import Instruction, Module

Through = Callable[[Instruction], Iterable[Instruction]]


class Origins:
    """`through` names the operands to go back by. Without it, all."""

    def __init__(self, module: Module) -> None:
        self._entry, self._flow = module.entry, ValueFlow(module)

    def of(self, values: Iterable[Instruction], through: Through | None = None) -> set[Instruction]:
        found = self._flow.origins(
            map(Value, values), lambda i: copied(i) or (through(i) if through else i.operands)
        )
        return {value.instruction for value in found}

    def arguments(self, values: Iterable[Instruction], through: Through | None = None) -> set[int]:
        return {
            i.parameter_number
            for i in self.of(values, through)
            if i.opcode == "parameter" and i in self._entry
        }
