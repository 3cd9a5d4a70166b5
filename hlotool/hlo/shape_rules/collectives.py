"""Shapes of collectives."""

from __future__ import annotations

from hlotool.hlo.groups import device_groups
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape
from hlotool.hlo.shape_rules.table import UNKNOWN, named_dimensions, one_or_tuple, require, shape_rule


@shape_rule("all-reduce", "collective-reduce")
def _reduce(op: Instruction, *shapes: Shape) -> Shape:
    return one_or_tuple(shapes[:-1] if op.flag("has_dynamic_root") else shapes)


@shape_rule("all-to-all", "collective-permute", "collective-broadcast")
def _exchange(op: Instruction, *shapes: Shape) -> Shape:
    # The forms with several operands (in place, or with a dynamic root) each have their own result.
    is_plain = len(shapes) == 1 and not op.shape.is_tuple
    return one_or_tuple(shapes) if is_plain or op.shape is UNKNOWN else op.shape


@shape_rule("all-gather", "reduce-scatter")
def _gather_or_scatter(op: Instruction, *shapes: Shape) -> Shape:
    along = named_dimensions(op, shapes[0].rank)[0]
    size = len(device_groups(op)[0])
    if size == 1 and op.shape is not UNKNOWN:
        return op.shape  # empty groups, and a header that doesn't count the devices
    if op.opcode == "all-gather":
        return one_or_tuple([x.with_dim(along, x.dims[along] * size) for x in shapes])
    require(all(x.dims[along] % size == 0 for x in shapes), f"it can't be split evenly among {size} devices")
    return one_or_tuple([x.with_dim(along, x.dims[along] // size) for x in shapes])
