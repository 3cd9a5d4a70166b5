"""One spelling for all modules that differ only in names, ids, metadata and an order that doesn't matter."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from hlotool.hlo import Computation, Instruction, Module, Shape
from hlotool.hlo.groups import groups_text, replica_groups

_IGNORED = ("metadata", "origin", "statistics")
# The entry's layouts are on its instructions too.
_IGNORED_IN_HEADER = (
    "allow_spmd_sharding_propagation_to_output",
    "allow_spmd_sharding_propagation_to_parameters",
    "entry_computation_layout",
)


def canonical_text(module: Module) -> str:
    """Valid HLO. Instructions are named after their opcodes, and computations after their callers."""
    return _Printer(module).text()


class _Printer:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._names: dict[Instruction | Computation, str] = {module.entry: "main"}
        self._counts: Counter[str] = Counter()
        self._channels: dict[str, int] = {}
        self._printed: list[str] = []

    def text(self) -> str:
        header = {k: v for k, v in sorted(self._module.attrs.items()) if k not in _IGNORED_IN_HEADER}
        self._print(self._module.entry, "ENTRY ", self._module.is_scheduled)
        return "\n\n".join([f"HloModule module{_joined(header)}", *self._printed]) + "\n"

    def _print(self, computation: Computation, prefix: str, in_order: bool) -> None:
        order = computation.instructions if in_order else _from_the_root(computation)
        lines = [f"  {'ROOT ' * i.is_root}{self._line(i)}" for i in order]
        opening = f"{prefix}%{self._names[computation]} {{"
        self._printed.append("\n".join([opening, *lines, f"}}{_joined(computation.attrs)}"]))

    def _name(self, item: Instruction | Computation, stem: str) -> str:
        if item not in self._names:
            self._counts[stem] += 1
            self._names[item] = f"{stem}.{self._counts[stem]}"
        return f"%{self._names[item]}"

    def _reference(self, instruction: Instruction) -> str:
        return self._name(instruction, instruction.opcode)

    def _line(self, instruction: Instruction) -> str:
        attributes = {k: v for k, v in instruction.attrs.items() if k not in _IGNORED}
        for key in instruction.callee_attributes:
            names = ", ".join(self._callee(instruction, key, c) for c in instruction.callees_of(key))
            attributes[key] = f"{{{names}}}" if attributes[key].startswith("{") else names
        if channel := attributes.get("channel_id"):
            attributes["channel_id"] = str(self._channels.setdefault(channel, len(self._channels) + 1))
        if "replica_groups" in attributes:
            attributes["replica_groups"] = groups_text(replica_groups(instruction))
        if earlier := instruction.control_predecessors:
            attributes["control-predecessors"] = f"{{{', '.join(sorted(map(self._reference, earlier)))}}}"
        arguments = instruction.payload or ", ".join(map(self._reference, instruction.operands))
        call = f"{_plain(instruction.shape)} {instruction.opcode}({arguments})"
        return f"{self._reference(instruction)} = {call}{_joined(dict(sorted(attributes.items())))}"

    def _callee(self, caller: Instruction, key: str, callee: Computation) -> str:
        is_new = callee not in self._names
        name = self._name(callee, f"{caller.opcode}_{key}")
        if is_new:
            self._print(callee, "", self._module.is_scheduled and caller.opcode != "fusion")
        return name


def _from_the_root(computation: Computation) -> Iterator[Instruction]:
    """Parameters, then each operand just before its first user, then what the root doesn't need."""
    done: set[Instruction] = set()
    unused = [i for i in computation.instructions if not i.users]
    stack = [*computation.parameters, computation.root, *unused][::-1]
    while stack:
        waiting = [i for i in stack[-1].operands + stack[-1].control_predecessors if i not in done]
        if waiting:
            stack += reversed(waiting)
        elif (instruction := stack.pop()) not in done:
            done.add(instruction)
            yield instruction


def _plain(shape: Shape) -> str:
    """Without the layout where that is the default."""
    if shape.is_tuple:
        return f"({', '.join(map(_plain, shape.elements))})"
    is_default = shape.layout and not shape.layout.details
    is_default = is_default and shape.minor_to_major == tuple(reversed(range(shape.rank)))
    return str(replace(shape, layout=None) if is_default else shape)


def _joined(attributes: dict[str, str]) -> str:
    return "".join(f", {name}={_tidy(value)}" for name, value in attributes.items())


def _tidy(value: str) -> str:
    """`{0, 1}` and `{0,1}` are one list."""
    return value.replace(" ", "") if re.fullmatch(r"[-\d{}\[\]:, ]+", value) else value
