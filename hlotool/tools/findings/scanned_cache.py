"""A loop that takes each layer's part out of a cache, changes a little of it, and writes all of it back."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.analysis.values import COPIES, Value
from hlotool.hlo import Instruction, opcodes
from hlotool.tools.findings.copies import move_of
from hlotool.tools.findings.step import Flaw, Step, scaled
from hlotool.units import brief_bytes

_LEAST_BYTES = 1 << 16
_SAME_ARRAY = opcodes.REARRANGES | COPIES | opcodes.UPDATES
_REMEDY = (
    "Keep the whole cache in the loop's carry, not in its xs and ys, and update it where it is, "
    "with the layer "
    "as an index: cache.at[layer, rows, position].set(new). Or unroll the layers, with an array for each."
)


def copied_caches(step: Step) -> Iterator[Flaw]:
    for op in step.ops:
        if op.runs == 1 or op.cost.matmul_flops or op.cost.is_kernel:
            continue
        for node in step.nodes(op):
            if node.opcode == "dynamic-update-slice" and (taken := _taken_out(step, node.instruction)):
                whole = node.shape
                ops = {op, *(each for each in step.ops_holding([taken]) if not each.cost.matmul_flops)}
                # A stacked result can't be built in the place of the input that it replaces.
                stacked = Value(node.instruction)
                ops.update(
                    each
                    for each in step.ops
                    if each.runs < op.runs and each.instruction.shape.bare == whole.bare and move_of(each)
                    if stacked in step.flow.origins([Value(each.instruction.operands[0])])
                )
                title = (
                    f"A loop copies the cache {whole.bare}, {brief_bytes(whole.unpadded_bytes)}: it slices "
                    f"each layer's part out, and {op.name} writes all of that back"
                )
                others = tuple(each.instruction for each in step.ops if each in ops and each is not op)
                yield Flaw(
                    "copied-cache",
                    op.instruction,
                    title,
                    _REMEDY,
                    scaled(ops, 0),
                    others=others,
                    everywhere=True,
                )


def _taken_out(step: Step, write: Instruction) -> Instruction | None:
    """The slice of an array like the one written to, of which what is written is an update."""
    part, is_updated = write.operands[1], []

    def before(instruction: Instruction) -> tuple[Instruction, ...]:
        is_updated.append(instruction.opcode in opcodes.UPDATES)
        return instruction.operands[:1] if instruction.opcode in _SAME_ARRAY else ()

    if not _LEAST_BYTES <= part.shape.unpadded_bytes < write.shape.unpadded_bytes:
        return None
    for origin, _ in step.flow.origins([Value(part)], before):
        if origin.opcode == "dynamic-slice" and origin.operands[0].shape.bare == write.shape.bare:
            return origin if any(is_updated) else None
    return None
