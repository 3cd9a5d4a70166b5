"""Where a value comes from and goes, through tuples, fusions, calls, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from hlotool.analysis.callers import Callers, callers_among
from hlotool.hlo import Computation, Instruction, Module, opcodes

COPIES = frozenset({"copy", "copy-start", "copy-done", "opt-barrier"})


class Value(NamedTuple):
    instruction: Instruction
    path: tuple[int, ...] = ()
    """The element, where the instruction gives a tuple."""


def copied(instruction: Instruction) -> tuple[Instruction, ...]:
    return instruction.operands if instruction.opcode in COPIES else ()


def local_origin(value: Value, through: Container[str] = COPIES) -> Value:
    """Within its computation: back through tuples, and the first operands of the opcodes `through`."""
    instruction, path = value
    while True:
        if instruction.opcode == "get-tuple-element":
            instruction, path = instruction.operands[0], (instruction.integer("index"), *path)
        elif instruction.opcode == "tuple" and path:
            instruction, path = instruction.operands[path[0]], path[1:]
        elif instruction.opcode in through:
            instruction = instruction.operands[0]
        else:
            return Value(instruction, path)


class ValueFlow:
    """Across a module. It remembers who calls what, so make a new one after changing that."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def origins(
        self, values: Iterable[Value], through: Callable[[Instruction], Iterable[Instruction]] = copied
    ) -> list[Value]:
        """All that they may be, on any trip or branch. `through` names more operands to go back by.

        So a value that loops only carry along has one origin. What chooses a branch isn't followed.
        """
        reached, found = list(values), []
        seen = set(reached)
        for value in reached:  # which grows
            path = value.path if value.instruction.opcode in COPIES else ()
            sources = self.sources(value) or [Value(operand, path) for operand in through(value.instruction)]
            if not sources:
                found.append(value)
            reached += [source for source in dict.fromkeys(sources) if source not in seen]
            seen.update(sources)
        return found

    def sources(self, value: Value) -> list[Value]:
        """One step back: what it is another name for. Empty where it is made, or enters the module."""
        instruction, path = value
        opcode = instruction.opcode
        if opcode == "get-tuple-element":
            return [Value(instruction.operands[0], (instruction.integer("index"), *path))]
        if opcode == "tuple" and path:
            return [Value(instruction.operands[path[0]], path[1:])]
        if opcode == "while":
            return [Value(instruction.operands[0], path), Value(instruction.callee("body").root, path)]
        if opcode in _RUNS_CALLEES:
            return [Value(callee.root, path) for callee in instruction.callees]
        if opcode != "parameter":
            return []
        callers = self.callers(instruction.computation)
        return [Value(given, path) for c in callers for taken, given in _bindings(c) if taken is instruction]

    def destinations(self, value: Value) -> Iterator[Value]:
        """One step on: the other names that it gets. The reverse of `sources`."""
        instruction, path = value
        if instruction.is_root:
            for caller in self.callers(instruction.computation):
                if caller.opcode != "while" or caller.callee("body") is instruction.computation:
                    yield Value(caller, path)
        if instruction.opcode == "while":
            yield from (Value(parameter, path) for parameter, _ in _bindings(instruction))
        for user in instruction.users:
            if user.opcode == "get-tuple-element" and path[:1] in ((), (user.integer("index"),)):
                yield Value(user, path[1:])
            elif user.opcode == "tuple":
                yield from (Value(user, (n, *path)) for n, x in enumerate(user.operands) if x is instruction)
            elif user.opcode == "while":
                yield Value(user, path)
            elif user.opcode in _RUNS_CALLEES:
                yield from (Value(taken, path) for taken, given in _bindings(user) if given is instruction)

    def callers(self, computation: Computation) -> list[Instruction]:
        """The control flow or the fusions that run it."""
        if computation is self._module.entry:
            return []
        return self._control_callers.get(computation) or self._fusions.get(computation, [])

    @cached_property
    def _control_callers(self) -> Callers:
        return callers_among(self._module.find(*opcodes.CONTROL_FLOW))

    @cached_property
    def _fusions(self) -> Callers:
        return callers_among(self._module.find("fusion"))


_RUNS_CALLEES = opcodes.CONTROL_FLOW | opcodes.WRAPS


def _bindings(caller: Instruction) -> Iterable[tuple[Instruction, Instruction]]:
    """Each parameter of its callees, with what it is given. A loop stands for its own state."""
    parameters = [parameter for callee in caller.callees for parameter in callee.parameters]
    if caller.opcode == "while":
        return [(parameter, caller) for parameter in parameters]
    return zip(
        parameters, caller.operands[1:] if caller.opcode == "conditional" else caller.operands, strict=True
    )
