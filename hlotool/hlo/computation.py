"""A computation: an ordered graph of instructions with one root."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from hlotool.hlo.ancestry import Ancestry
from hlotool.hlo.errors import HloError
from hlotool.hlo.instruction import Instruction

if TYPE_CHECKING:
    import networkx as nx

    from hlotool.hlo.module import Module


class Computation:
    """Its instructions always come after their operands; in a scheduled module that is the schedule.

    After an edit, an instruction that is now needed earlier moves to just before its first
    user, and all others keep their order.
    """

    __slots__ = (
        "_ancestry",
        "_controlled",
        "_graph",
        "_members",
        "_order",
        "_root",
        "attrs",
        "module",
        "name",
    )

    def __init__(self, module: Module, name: str) -> None:
        """Not for passes: they use `Module.add_computation`."""
        self.module = module
        self.name = name
        self.attrs: dict[str, str] = {}
        self._members: dict[Instruction, None] = {}
        self._order: tuple[Instruction, ...] | None = None
        self._root: Instruction | None = None
        self._graph: nx.DiGraph[Instruction] | None = None
        self._ancestry: Ancestry | None = None
        self._controlled: dict[Instruction, None] = {}  # those that have had control predecessors

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """A snapshot, so it is safe to edit the computation while going through it."""
        if self._order is None:
            self._order = tuple(_operands_first(self._members))
            self._members = dict.fromkeys(self._order)
        return self._order

    @property
    def parameters(self) -> tuple[Instruction, ...]:
        found = [instruction for instruction in self._members if instruction.opcode == "parameter"]
        return tuple(sorted(found, key=lambda parameter: int(parameter.payload)))

    @property
    def root(self) -> Instruction:
        if self._root is None:
            raise HloError(f"the computation {self.name} has no root", hint="Assign its `root`.")
        return self._root

    @root.setter
    def root(self, instruction: Instruction) -> None:
        (self._root,) = self._own([instruction])

    @property
    def graph(self) -> nx.DiGraph[Instruction]:
        """A frozen graph of the instructions, with an edge from each operand to its user.

        An edge's `positions` are the operand's indices in that user. A control edge has
        `control=True`. The graph is built on first use and dropped on an edit.
        """
        if self._graph is None:
            import networkx as nx  # takes longer to import than a small dump takes to analyze

            graph: nx.DiGraph[Instruction] = nx.DiGraph(name=self.name)
            graph.add_nodes_from(self.instructions)
            graph.add_edges_from(edge for user in self.instructions for edge in _edges_into(user))
            self._graph = nx.freeze(graph)
        return self._graph

    @property
    def ancestry(self) -> Ancestry:
        if self._ancestry is None:
            self._ancestry = Ancestry()
        return self._ancestry

    def find(self, *opcodes: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.opcode in opcodes]

    def __getitem__(self, name: str) -> Instruction:
        for instruction in self._members:
            if instruction.name == name:
                return instruction
        raise KeyError(name)

    def __contains__(self, instruction: Instruction) -> bool:
        return instruction in self._members

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions)

    def remove(self, instruction: Instruction) -> None:
        """Removes an unused instruction. What had to wait for it waits for its control predecessors."""
        self._own([instruction])
        if instruction._users or instruction is self._root:
            raise instruction.error(
                "it is still used, so it can't be removed", hint="Replace its uses first."
            )
        for successor in self.control_successors(instruction):
            others = [other for other in successor.control_predecessors if other is not instruction]
            successor.set_control_predecessors([*others, *instruction.control_predecessors])
        for operand in instruction._operands:
            operand._users.pop(instruction, None)
        del self._members[instruction]
        self._controlled.pop(instruction, None)
        self._edited()

    def replace(self, old: Instruction, new: Instruction) -> None:
        """Gives `new` the uses and control edges of `old`, and removes `old` unless `new` reads it."""
        if old is new:
            return
        old.replace_uses_with(new)
        if old._users or old.opcode == "parameter":
            return
        for successor in self.control_successors(old):
            edges = [new if other is old else other for other in successor.control_predecessors]
            successor.set_control_predecessors(other for other in edges if other is not successor)
        if old.control_predecessors:
            edges = [*new.control_predecessors, *old.control_predecessors]
            new.set_control_predecessors(other for other in edges if other is not new)
        self.remove(old)

    def replace_all(self, replacements: Mapping[Instruction, Instruction]) -> None:
        """`replace` for many, which rewires each user once: it may be a tuple of thousands."""
        for user in dict.fromkeys(user for old in replacements for user in old._users):
            news = [replacements.get(operand, operand) for operand in user._operands]
            user.set_operands(
                old if new is user else new for old, new in zip(user._operands, news, strict=True)
            )
        taken_by: dict[Instruction, Instruction] = {}
        for old, new in replacements.items():
            while new in taken_by:  # in a chain, it has been replaced itself
                new = taken_by[new]
            self.replace(old, new)
            if old not in self:
                taken_by[old] = new

    def control_successors(self, instruction: Instruction) -> list[Instruction]:
        return [other for other in self._controlled if instruction in other._control_predecessors]

    def reorder(self, order: Iterable[Instruction]) -> None:
        """Sets the schedule exactly as given. The verifier says whether it is a legal one."""
        order = tuple(order)
        members = dict.fromkeys(order)
        if len(order) != len(members) or members.keys() != self._members.keys():
            raise HloError(f"a new order for {self.name} must hold each of its instructions once")
        self._members, self._order, self._graph = members, order, None

    def _append(self, instruction: Instruction) -> Instruction:
        self._members[instruction] = None
        self._edited()
        return instruction

    def _copy_from(self, original: Computation, names: Mapping[Instruction, str] | None = None) -> None:
        """Fills an empty computation with copies of another's instructions."""
        copies: dict[Instruction, Instruction] = {}
        for old in _operands_first(original.instructions):
            attributes = old._attributes if isinstance(old._attributes, str) else dict(old._attributes)
            operands = tuple([copies[operand] for operand in old._operands])
            name = names[old] if names else old.name
            new = copies[old] = Instruction(
                self, name, old.opcode, old.shape, operands, attributes, old.payload, old.line, old.column
            )
            if old._control_predecessors:
                new._control_predecessors = tuple([copies[other] for other in old._control_predecessors])
        self._order = tuple([copies[old] for old in original.instructions])
        self._members = dict.fromkeys(self._order)
        self._root = copies[original.root]
        self._controlled = {copies[old]: None for old in original._controlled}
        self.attrs = dict(original.attrs)

    def _own(self, instructions: Iterable[Instruction]) -> tuple[Instruction, ...]:
        instructions = tuple(instructions)
        for instruction in instructions:
            if instruction not in self._members:
                raise instruction.error(
                    f"it is not in the computation {self.name}",
                    hint="It was removed, or belongs to another computation: pass it in as a parameter.",
                )
        return instructions

    def _edited(self, rewired: Instruction | None = None) -> None:
        self._order = self._graph = None
        if self._ancestry and rewired:
            self._ancestry.forget(rewired)

    def __repr__(self) -> str:
        return f"<Computation %{self.name}, {len(self._members)} instructions>"


def _edges_into(user: Instruction) -> Iterator[tuple[Instruction, Instruction, dict[str, object]]]:
    positions: dict[Instruction, list[int]] = {other: [] for other in user.control_predecessors}
    for index, operand in enumerate(user.operands):
        positions.setdefault(operand, []).append(index)
    for source, indices in positions.items():
        yield source, user, {"positions": tuple(indices), "control": source in user.control_predecessors}


def _operands_first(instructions: Iterable[Instruction]) -> dict[Instruction, None]:
    """The given order, with each instruction preceded by whatever it still waits for.

    This runs after every edit and must keep a schedule, which is why it isn't networkx's sort.
    """
    placed: dict[Instruction, None] = {}
    for first in instructions:
        if first in placed:
            continue
        path = {first: iter(first._operands + first._control_predecessors)}
        stack = [first]
        while stack:
            for needed in path[stack[-1]]:
                if needed in placed:
                    continue
                if needed in path:
                    raise _cycle_error(stack[stack.index(needed) :])
                path[needed] = iter(needed._operands + needed._control_predecessors)
                stack.append(needed)
                break
            else:
                placed[stack.pop()] = None
    return placed


def _cycle_error(cycle: list[Instruction]) -> HloError:
    names = [instruction.name for instruction in cycle[:8]] + ["..."] * (len(cycle) > 8)
    return cycle[0].error(
        f"it depends on itself, in the cycle {' -> '.join([*names, cycle[0].name])}",
        hint="Break the cycle: an instruction can only read values that are computed before it.",
    )
