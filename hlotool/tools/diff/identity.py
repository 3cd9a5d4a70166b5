"""What identifies an op in another dump, where its name is different."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hlotool.analysis.scopes import Scope, scope_path
from hlotool.costmodel.estimate import Estimate, OpEstimate
from hlotool.hlo import Instruction, Shape, opcodes
from hlotool.hlo.sources import SourceLocation, op_name, source_location
from hlotool.tools.analyze.breakdowns.totals import PlacedOp, placed_ops
from hlotool.tools.diff.fingerprints import Fingerprints

_PLUMBING = opcodes.FREE | {"broadcast"}


@dataclass(frozen=True, slots=True)
class Origin:
    """One operation of the user's program, whichever fusion it ends up in."""

    what: tuple[str, ...]
    elements: int
    line: tuple[str, int] | None


@dataclass(eq=False)
class Identity:
    op: OpEstimate
    scope: Scope
    fingerprints: Fingerprints

    @property
    def structure(self) -> int:
        return self.fingerprints.structure(self.op.instruction)

    @property
    def lineage(self) -> int:
        return self.fingerprints.lineage(self.op.instruction)

    @property
    def position(self) -> int:
        return self.fingerprints.position(self.op.instruction)

    @cached_property
    def line(self) -> tuple[str, int] | None:
        return _line(self.op.source)

    @cached_property
    def parts(self) -> list[Instruction]:
        """The instructions that do its work, out of any fusions."""
        return list(_parts(self.op.instruction)) or [self.op.instruction]

    @cached_property
    def main_part(self) -> Instruction:
        """The part that it is known by."""
        for wanted in (opcodes.MATMUL, opcodes.COLLECTIVE, ("custom-call", "reduce", "gather", "scatter")):
            for part in reversed(self.parts):
                if opcodes.synchronous(part.opcode) in wanted:
                    return part
        return self.parts[-1]

    @cached_property
    def family(self) -> str:
        """What it does, however it is fused, laid out or driven."""
        cost, opcode = self.op.cost, opcodes.synchronous(self.main_part.opcode)
        if cost.is_kernel:
            return "kernel"
        if opcode in opcodes.MATMUL:
            return "matmul"
        if cost.transfer:
            kind = cost.transfer.kind
            return kind if kind in opcodes.COLLECTIVE else f"asynchronous {kind}"
        if opcode in opcodes.CONTROL_FLOW:
            return "loop delay"
        only_moves = all(opcodes.synchronous(part.opcode) in opcodes.REARRANGES for part in self.parts)
        return "copy" if only_moves else "vector op"

    @cached_property
    def size(self) -> tuple[int, int]:
        """How much it does, in any type."""
        return round(self.op.cost.matmul_flops), largest_result(self.main_part).element_count

    @cached_property
    def origins(self) -> list[Origin]:
        """The main part's first."""
        return list(dict.fromkeys(map(_origin, [self.main_part, *self.parts])))


def identities(estimate: Estimate) -> list[Identity]:
    fingerprints = Fingerprints()
    return [Identity(placed.op, placed.scope, fingerprints) for placed in placed_ops(estimate)]


def families(ops: Iterable[PlacedOp]) -> dict[PlacedOp, str]:
    fingerprints = Fingerprints()
    return {placed: Identity(placed.op, placed.scope, fingerprints).family for placed in ops}


def _parts(instruction: Instruction) -> Iterator[Instruction]:
    if instruction.opcode.removesuffix("-start") in opcodes.WRAPS:
        for callee in instruction.callees:
            for inner in callee.instructions:
                yield from _parts(inner)
    elif instruction.opcode not in _PLUMBING:
        yield instruction


def _origin(part: Instruction) -> Origin:
    what = scope_path(op_name(part)) or (part.opcode,)
    return Origin(what, largest_result(part).element_count, _line(source_location(part)))


def largest_result(instruction: Instruction) -> Shape:
    return max(instruction.shape.leaves(), key=lambda leaf: leaf.element_count, default=instruction.shape)


def _line(source: SourceLocation | None) -> tuple[str, int] | None:
    """Without the folder, which differs between checkouts."""
    return (str(source).rpartition(":")[0], source.line) if source else None
