"""Which arguments of a module a value is made from, through tuples, calls and loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from hlotool.hlo import Computation, Instruction, Module

Through = Callable[[Instruction], Iterable[Instruction]]
_Value = tuple[Instruction, tuple[int, ...]]  # an instruction, and a path into its tuples


class Origins:
    def __init__(self, module: Module) -> None:
        self._entry = module.entry
        self._callers: dict[Computation, list[Instruction]] = defaultdict(list)
        for caller in module.find("call", "conditional", "fusion", "while"):
            for callee in caller.callees:
                self._callers[callee].append(caller)

    def of(self, values: Iterable[Instruction], through: Through) -> set[int]:
        """The numbers of the arguments that reach `values` by the operands that `through` names."""
        pending: list[_Value] = [(value, ()) for value in values]
        seen = set(pending)
        while pending:
            fresh = {source for source in self._sources(*pending.pop(), through) if source not in seen}
            seen |= fresh
            pending += fresh
        return {i.parameter_number for i, _ in seen if i.opcode == "parameter" and i in self._entry}

    def _sources(self, value: Instruction, path: tuple[int, ...], through: Through) -> Iterator[_Value]:
        if value.opcode == "get-tuple-element":
            yield value.operands[0], (value.integer("index"), *path)
        elif value.opcode == "tuple" and path:
            yield value.operands[path[0]], path[1:]
        elif value.opcode in ("opt-barrier", "copy"):
            yield value.operands[0], path
        elif value.opcode == "while":
            yield from ((value.operands[0], path), (value.callee("body").root, path))
        elif value.opcode in ("call", "conditional", "fusion"):
            yield from ((callee.root, path) for callee in value.callees)
        elif value.opcode == "parameter":
            yield from ((_argument(caller, value), path) for caller in self._callers[value.computation])
        else:
            yield from ((operand, ()) for operand in through(value))


def _argument(caller: Instruction, parameter: Instruction) -> Instruction:
    if caller.opcode == "while":
        return caller  # its first value, or the body's last
    if caller.opcode == "conditional":
        return caller.operands[1 + caller.callees.index(parameter.computation)]
    return caller.operands[parameter.parameter_number]
