"""Hashes of what an instruction computes, which no name, id or order of instructions affects."""

from __future__ import annotations

from hlotool.hlo import Computation, Instruction, opcodes

# Names, ids and the compiler's own notes. Where these bear on time, the cost shows it.
_IGNORED = frozenset(
    (
        *opcodes.CALLEE_ATTRIBUTES,
        *("metadata", "backend_config", "frontend_attributes", "channel_id", "origin", "statistics"),
        *("sharding", "cross_program_prefetch_index"),
    )
)


class Fingerprints:
    """They compare only within one process."""

    def __init__(self) -> None:
        self._structures: dict[Instruction, int] = {}
        self._lineages: dict[Instruction, int] = {}
        self._positions: dict[Instruction, int] = {}

    def structure(self, instruction: Instruction) -> int:
        """Its opcode, shapes and attributes, and all that is fused into it."""
        if instruction not in self._structures:
            parts: list[object] = [instruction.opcode]
            # What a loop carries and does is the business of the ops inside it.
            if instruction.opcode not in opcodes.CONTROL_FLOW:
                parts += [instruction.shape, *(operand.shape for operand in instruction.operands)]
                parts += sorted(item for item in instruction.attrs.items() if item[0] not in _IGNORED)
                parts += [self.lineage(callee.root) for callee in instruction.callees]
                parts.append(instruction.payload if instruction.opcode == "constant" else "")
            self._structures[instruction] = hash(tuple(parts))
        return self._structures[instruction]

    def lineage(self, instruction: Instruction) -> int:
        """Its structure, and that of everything that it depends on in its computation."""
        if instruction not in self._lineages:
            self._trace(instruction.computation)
        return self._lineages[instruction]

    def position(self, instruction: Instruction) -> int:
        """Its lineage in opcodes alone, which survives a change of sizes or types."""
        self.lineage(instruction)
        return self._positions[instruction]

    def _trace(self, computation: Computation) -> None:
        is_entry = computation is computation.module.entry
        for each in computation.instructions:
            # A fusion's operands may come in any order, but the program's arguments are what they are.
            number = each.payload if is_entry and each.opcode == "parameter" else ""
            lineages = [self._lineages[operand] for operand in each.operands]
            positions = [self._positions[operand] for operand in each.operands]
            self._lineages[each] = hash((self.structure(each), number, *lineages))
            self._positions[each] = hash((each.opcode, number, *positions))
