"""Ops that only move an array."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.analysis.aliasing import CopyReason, copy_reason
from hlotool.costmodel.estimate import OpEstimate
from hlotool.hlo import Instruction, opcodes
from hlotool.tools.findings.step import Flaw, Step, scaled
from hlotool.units import brief_bytes

_MOVES = opcodes.REARRANGES - opcodes.FREE
_LEAST_BYTES = 1 << 16

# For each cause: what the op does, and the remedy.
_CAUSES = {
    "reshape": (
        "reshapes {shape}, which moves all {size}",
        "A reshape is free only if it leaves the last two dimensions alone: keep them apart, and name them "
        "in the einsum.",
    ),
    "layout": (
        "copies {shape}, {size}, into another layout",
        "Its producer and its user want the dimensions in different orders: store it as the user reads it, "
        "and fold transposes into the einsum.",
    ),
    "argument": (
        "copies the argument {shape}, {size}, into another layout",
        "Let the compiler choose the argument's layout (Layout.AUTO in jax.experimental.layout), or store "
        "it transposed.",
    ),
    "duplicate": (
        "duplicates {shape}, {size}",
        "The old value is still needed while the new one is written: finish reading an array before "
        "updating it, and don't return both.",
    ),
    "read-only": (
        "duplicates the argument {shape}, {size}",
        "An argument can't be written to, so it is copied first: apply the change where the array is read, "
        "or make it in the step that produces the array.",
    ),
    "carry": (
        "duplicates {shape}, {size}, each time round a loop",
        "The old value is still needed while the new one is written: finish reading an array before "
        "updating it, or unroll the loop twice (jax.lax.scan's unroll).",
    ),
}


def costly_copies(step: Step) -> Iterator[Flaw]:
    unsure = "" if step.is_compiled else " The compiler may avoid it: check a compiled dump."
    for op in step.ops:
        if (move := move_of(op)) and move.shape.unpadded_bytes >= _LEAST_BYTES:
            what, remedy = _CAUSES[_cause(move, op.instruction)]
            what = what.format(shape=move.operands[0].shape.bare, size=brief_bytes(move.shape.unpadded_bytes))
            yield Flaw(
                "copy", op.instruction, f"{op.name} {what}", remedy + unsure, scaled([op], 0), is_symptom=True
            )


def move_of(op: OpEstimate) -> Instruction | None:
    """The instruction that moves the array, if the op does nothing else. A prefetch isn't one."""
    instruction, transfer = op.instruction, op.cost.transfer
    if op.cost.matmul_flops or op.cost.is_kernel or (transfer and transfer.resource != "sparsecore"):
        return None
    if instruction.opcode in _MOVES:
        return None if instruction.shape.is_tuple or _only_changes_memory(instruction) else instruction
    if opcodes.synchronous(instruction.opcode) not in opcodes.WRAPS or not instruction.callees:
        return None
    found = None
    for inner in instruction.callees[0].instructions:
        if inner.opcode in _MOVES and not inner.shape.is_tuple:
            found = inner
        elif inner.opcode not in opcodes.FREE:
            return None
    return found


def _keeps_layout(move: Instruction) -> bool:
    before, after = (
        (shape.minor_to_major, shape.layout.tiles if shape.layout else ())
        for shape in (move.operands[0].shape, move.shape)
    )
    return move.opcode == "copy" and before == after


def _only_changes_memory(move: Instruction) -> bool:
    return _keeps_layout(move) and move.shape.memory_space != move.operands[0].shape.memory_space


def _cause(move: Instruction, holder: Instruction) -> str:
    in_entry = holder.computation is holder.computation.module.entry
    if move.opcode == "reshape":
        return "reshape"
    if copy_reason(move) is CopyReason.NOT_DONATED:
        return "read-only"
    if _keeps_layout(move):
        return "duplicate" if in_entry else "carry"
    is_argument = in_entry and any(operand.opcode == "parameter" for operand in holder.operands)
    return "argument" if is_argument and move.opcode == "copy" else "layout"
