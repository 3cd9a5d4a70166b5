"""What may share a loop: how each opcode reads its operands, and how dear it is to compute again."""

from __future__ import annotations

from enum import IntEnum

from hlotool.analysis.effects import touches_host
from hlotool.costmodel.layouts import LANES, has_tiles
from hlotool.hlo import Instruction, Shape, opcodes
from hlotool.hlo.attributes import slice_bounds
from hlotool.hlo.shape import dtype_bits, is_float


class Read(IntEnum):
    """How a fusion reads one of its inputs. Along a path the strictest step decides."""

    ALIGNED = 0
    """Each element once, in step with the fusion's own loop."""
    SHUFFLED = 1
    """In another order or in part, as a slice or a matmul does."""
    REPEATED = 2
    """Each element many times, through a broadcast."""
    CUT = 3
    """In pieces that aren't whole rows of tiles, which are cut from memory."""
    IN_PLACE = 4
    """As the buffer that an update is written into."""


class Weight(IntEnum):
    FREE = 0
    """Reads no more than it writes, and computes nothing: each user may as well have its own."""
    CHEAP = 1
    COSTLY = 2
    ANCHOR = 3
    """A matmul, a reduction or an update in place. It sets the loop, and is never computed twice."""


HEAVIEST_PRODUCER = {
    Read.ALIGNED: Weight.ANCHOR,
    Read.SHUFFLED: Weight.COSTLY,
    Read.REPEATED: Weight.CHEAP,
    Read.CUT: Weight.FREE,
}

MATMULS = frozenset({"convolution", "dot", "reduce-window"})  # the TPU compiler fuses all three alike

_MOST_PARTS = 8
_LEAST_SHIFTED_BYTES = 1 << 20

_WEIGHTS = {
    **dict.fromkeys(opcodes.ELEMENTWISE | {"concatenate", "pad", "reverse"}, Weight.CHEAP),
    **dict.fromkeys(opcodes.TRANSCENDENTAL, Weight.COSTLY),
    **dict.fromkeys(MATMULS | {"reduce", "dynamic-update-slice"}, Weight.ANCHOR),
    **dict.fromkeys(
        ("bitcast", "bitcast-convert", "broadcast", "dynamic-slice", "iota", "reshape", "slice", "transpose"),
        Weight.FREE,
    ),
}

# The last entry holds for all further operands.
_READS = {
    **dict.fromkeys(MATMULS | {"concatenate", "reverse", "slice"}, (Read.SHUFFLED,)),
    **dict.fromkeys(("dynamic-slice", "pad"), (Read.SHUFFLED, Read.REPEATED)),
    "dynamic-update-slice": (Read.IN_PLACE, Read.ALIGNED, Read.REPEATED),
}


def weight(instruction: Instruction) -> Weight | None:
    """None for what stays out of fusions."""
    opcode, shape = instruction.opcode, instruction.shape
    if opcode == "constant":
        return Weight.FREE if not shape.dims and not shape.is_tuple else None
    found = _WEIGHTS.get(opcode)
    if found is None or (shape.is_tuple and opcode != "reduce") or not shape.element_count:
        return None
    # Counters and offsets belong to the scalar unit, and stay where other passes can read them.
    if shape.element_count == 1 and all(x.shape.element_count == 1 for x in instruction.operands):
        return None
    if shape.dynamic or any(x.shape.dynamic or x.shape.is_tuple for x in instruction.operands):
        return None
    if touches_host(instruction) or instruction.mentions("_xla_compute_type") or is_relayout(instruction):
        return None
    if opcode == "convert" and dtype_bits(shape.dtype) >= dtype_bits(instruction.operands[0].shape.dtype):
        return Weight.FREE
    return Weight.COSTLY if opcode in ("divide", "remainder") and is_float(shape.dtype) else found


def is_relayout(instruction: Instruction) -> bool:
    """Whether it deals data out to other tiles, which no fusion does on its way. It takes layouts to tell."""
    if instruction.opcode not in ("copy", "reshape", "slice", "transpose") or not has_tiles(
        instruction.shape
    ):
        return False
    if instruction.opcode in ("reshape", "transpose"):
        return True  # or it would be a bitcast
    source = instruction.operands[0]
    lanes = source.shape.minor_to_major[0]
    if instruction.opcode == "copy":
        return instruction.shape.minor_to_major[0] != lanes
    # The parts of a row are cut in one go, so one that starts within a tile takes the others along.
    parts = [user for user in source.users[:_MOST_PARTS] if user.opcode == "slice"]
    return source.shape.size_bytes >= _LEAST_SHIFTED_BYTES and any(
        slice_bounds(part)[lanes][0] % LANES for part in parts
    )


def _cuts_tiles(user: Instruction, whole: Shape) -> bool:
    if user.opcode not in ("concatenate", "pad", "slice") or not has_tiles(whole) or not whole.dims:
        return False
    is_cut = any(whole.dims[d] != user.shape.dims[d] for d in whole.minor_to_major[:2])
    return is_cut and whole.size_bytes >= _LEAST_SHIFTED_BYTES


def read(user: Instruction, position: int) -> Read:
    if reads := _READS.get(user.opcode):
        if _cuts_tiles(user, user.operands[position].shape):
            return Read.CUT
        return reads[min(position, len(reads) - 1)]
    widest = user.operands[0] if user.opcode == "reduce" else user
    if (
        user.opcode == "bitcast-convert"
        or user.operands[position].shape.element_count >= widest.shape.element_count
    ):
        return Read.ALIGNED
    return Read.REPEATED


def loop_size(instruction: Instruction) -> int:
    """The elements that a fusion which ends in this instruction goes through."""
    position = {"reduce": 0, "dynamic-update-slice": 1}.get(instruction.opcode)
    return (instruction if position is None else instruction.operands[position]).shape.element_count


def disturbs(reader: Instruction, update: Instruction) -> bool:
    """Whether `reader` might see elements of a buffer that `update` has already overwritten."""
    buffer, part, *offsets = update.operands
    if reader is update or buffer not in reader.operands:
        return False
    is_same_slice = list(reader.operands[1:]) == offsets and reader.shape.dims == part.shape.dims
    return not (reader.opcode == "dynamic-slice" and is_same_slice)
