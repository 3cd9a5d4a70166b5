"""A loop that takes each layer's part out of a cache, changes a little of it, and writes all of it back."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.analysis.values import COPIES, Value
from hlotool.costmodel.estimate import OpEstimate
from hlotool.hlo import Instruction, opcodes
from hlotool.tools.findings.copies import move_of
from hlotool.tools.findings.step import Flaw, Step, lasting
from hlotool.units import brief_bytes

_LEAST_BYTES = 1 << 16
_SAME_ARRAY = opcodes.REARRANGES | COPIES
_REMEDY = (
    "Keep the whole cache in the loop's carry, not in its xs and ys, and update it where it is, "
    "with the layer "
    "as an index: cache.at[layer, rows, position].set(new). Or unroll the layers, with an array for each."
)


def copied_caches(step: Step) -> Iterator[Flaw]:
    for op in step.ops:
        writes = (
            (n.instruction for n in step.nodes(op) if n.opcode == "dynamic-update-slice")
            if op.runs > 1
            else ()
        )
        found = [(write, taken) for write in writes if (taken := _taken_out(step, write))]
        if not found:
            continue
        whole, moves = found[0][0].shape, {op: 0.0}
        for write, taken in found:
            for each in step.ops_holding([taken, write]):
                moves[each] = _seconds_left(step, each, write)
            moves |= dict.fromkeys(_copies_of_stack(step, write, op), 0.0)
        yield Flaw(
            "copied-cache",
            op.instruction,
            f"A loop copies the cache {whole.bare}, {brief_bytes(whole.unpadded_bytes)}: it slices each "
            f"layer's part out, and {op.name} writes all of that back",
            _REMEDY,
            {each.instruction: lasting(each, left)[each.instruction] for each, left in moves.items()},
            others=tuple(each.instruction for each in moves if each is not op),
            everywhere=True,
        )


def _taken_out(step: Step, write: Instruction) -> Instruction | None:
    """The slice of an array like the one written to, of which what is written is an update."""
    part, updates = write.operands[1], []

    def before(each: Instruction) -> tuple[Instruction, ...]:
        if each.opcode in opcodes.UPDATES or (each.opcode == "select" and _is_mostly_kept(each)):
            updates.append(each)
            return each.operands[1:] if each.opcode == "select" else each.operands[:1]
        return each.operands[:1] if each.opcode in _SAME_ARRAY else ()

    if not _LEAST_BYTES <= part.shape.unpadded_bytes < write.shape.unpadded_bytes:
        return None
    for origin, _ in step.flow.origins([Value(part)], before):
        if updates and origin.opcode == "dynamic-slice" and origin.operands[0].shape.bare == write.shape.bare:
            return origin
    return None


def _is_mostly_kept(select: Instruction) -> bool:
    """As `jnp.where` writes one position: the new values are a smaller array, spread out."""
    return any(x.opcode == "broadcast" and x.operands[0].shape.element_count > 1 for x in select.operands[1:])


def _seconds_left(step: Step, op: OpEstimate, write: Instruction) -> float:
    """An op that also sums or multiplies the part still has to read it."""
    if all(node.opcode not in opcodes.MATMUL | {"reduce"} for node in step.nodes(op)):
        return 0.0
    moving = write.operands[1].shape.unpadded_bytes / step.machine.hbm_rate
    return max(op.cost.seconds - moving, moving)


def _copies_of_stack(step: Step, write: Instruction, writer: OpEstimate) -> Iterator[OpEstimate]:
    """A stacked result can't be built in the place of the input that it replaces."""
    for op in step.ops:
        is_copy = op.runs < writer.runs and op.instruction.shape.bare == write.shape.bare and move_of(op)
        if is_copy and Value(write) in step.flow.origins([Value(op.instruction.operands[0])]):
            yield op
