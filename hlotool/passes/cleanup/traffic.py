"""Sends less over the network, in the two ways that XLA always does.

    convert(all-gather(x))                to a narrower type:  all-gather(convert(x))
    add(all-reduce(a), all-reduce(b))     over equal groups:   all-reduce(add(a, b))

The second, which holds for reduce-scatters too, adds in another order, so results agree within rounding.
"""

from __future__ import annotations

from hlotool.hlo import Instruction, Module
from hlotool.hlo.shape import dtype_bits
from hlotool.rewrite import (
    Builder,
    Pattern,
    attributes,
    combining_key,
    computations_free_to_change,
    ordered_by_hand,
    remove_dead_instructions,
    replace_each,
)
from hlotool.rewrite.base import PassContext

_SUMS = ("all-reduce", "reduce-scatter")


def _is_plain(collective: Instruction) -> bool:
    return not collective.shape.dynamic and not collective.flag("constrain_layout")


_GATHER = Pattern("all-gather", "_", only_user=True, where=_is_plain)
_SUM = Pattern(_SUMS, "_", only_user=True, where=_is_plain)


def shrink_collectives(module: Module, context: PassContext | None = None) -> None:
    if module.is_scheduled:
        return
    pinned: set[Instruction] = set()

    def rewrite(user: Instruction) -> Instruction | None:
        if user.opcode not in _RULES or not pinned.isdisjoint(user.operands):
            return None
        pattern, rule = _RULES[user.opcode]
        result = rule(user) if pattern.match(user) else None
        if result is not None and context:
            context.changed(user, f"moved it before the {result.opcode}, which then sends less")
        return result

    for computation in computations_free_to_change(module):
        if computation.find("all-gather", *_SUMS):
            pinned = ordered_by_hand(computation)
            if replace_each(computation, rewrite):
                remove_dead_instructions(computation)


def _narrow_first(convert: Instruction) -> Instruction | None:
    (gather,), dtype = convert.operands, convert.shape.dtype
    if not 8 <= dtype_bits(dtype) < dtype_bits(gather.shape.dtype):
        return None
    builder = Builder(convert.computation, like=convert)
    return builder.clone(gather, [builder.convert(gather.operands[0], dtype)], shape=convert.shape)


def _add_first(add: Instruction) -> Instruction | None:
    a, b = add.operands
    if a is b or combining_key(a) != combining_key(b) or attributes.reducer_opcode(a) != "add":
        return None
    builder = Builder(add.computation, like=add)
    return builder.clone(a, [builder.op("add", *a.operands, *b.operands)], shape=add.shape)


_RULES = {
    "add": (Pattern("add", _SUM, _SUM), _add_first),
    "convert": (Pattern("convert", _GATHER), _narrow_first),
}
