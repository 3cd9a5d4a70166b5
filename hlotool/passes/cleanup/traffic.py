"""Sends less over the network, in the two ways that XLA always does.

    convert(all-gather(x))                to a narrower type:  all-gather(convert(x))
    add(all-reduce(a), all-reduce(b))     over equal groups:   all-reduce(add(a, b))

The second, which holds for reduce-scatters too, adds in another order, so results agree within rounding.
"""

from __future__ import annotations

from hlotool.analysis.divergence import computations_free_to_change
from hlotool.analysis.effects import ordered_by_hand
from hlotool.hlo import Builder, Instruction, Module
from hlotool.hlo.groups import device_groups
from hlotool.hlo.shape import dtype_bits
from hlotool.passes.cleanup.dead_code import remove_dead_instructions
from hlotool.passes.sums import reducer_opcode
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.replacing import replace_each

_SUMS = ("all-reduce", "reduce-scatter")


def shrink_collectives(module: Module, context: PassContext | None = None) -> None:
    if module.is_scheduled:
        return
    pinned: set[Instruction] = set()

    def rewrite(user: Instruction) -> Instruction | None:
        rule = _RULES.get(user.opcode)
        result = rule(user) if rule and all(_is_its_own(x, user, pinned) for x in user.operands) else None
        if result is not None and context:
            context.changed(user, f"moved it before the {result.opcode}, which then sends less")
        return result

    for computation in computations_free_to_change(module):
        if computation.find("all-gather", *_SUMS):
            pinned = ordered_by_hand(computation)
            if replace_each(computation, rewrite):
                remove_dead_instructions(computation)


def _is_its_own(collective: Instruction, user: Instruction, pinned: set[Instruction]) -> bool:
    if collective.opcode not in ("all-gather", *_SUMS) or len(collective.operands) != 1:
        return False
    is_fixed = collective in pinned or collective.flag("constrain_layout") or collective.shape.dynamic
    return collective.users == (user,) and not collective.is_root and not is_fixed


def _narrow_first(convert: Instruction) -> Instruction | None:
    (gather,), dtype = convert.operands, convert.shape.dtype
    if gather.opcode != "all-gather" or not 8 <= dtype_bits(dtype) < dtype_bits(gather.shape.dtype):
        return None
    builder = Builder(convert.computation, like=convert)
    return builder.clone(gather, [builder.convert(gather.operands[0], dtype)], shape=convert.shape)


def _add_first(add: Instruction) -> Instruction | None:
    a, b = add.operands
    if a is b or a.opcode not in _SUMS or _kind(a) != _kind(b) or {*map(reducer_opcode, (a, b))} != {"add"}:
        return None
    builder = Builder(add.computation, like=add)
    return builder.clone(a, [builder.op("add", *a.operands, *b.operands)], shape=add.shape)


def _kind(total: Instruction) -> object:
    marks = total.attr("dimensions"), total.attr("frontend_attributes")
    return total.opcode, total.operands[0].shape.bare, device_groups(total), marks


_RULES = {"add": _add_first, "convert": _narrow_first}
