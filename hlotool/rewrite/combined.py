"""Makes one instruction of several that don't wait for each other, and takes a combined collective apart."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

from hlotool.hlo import Builder, HloError, Instruction, Shape, opcodes
from hlotool.hlo.attributes import reducer_opcode
from hlotool.hlo.groups import device_groups
from hlotool.rewrite.copies import renew_channel

_COMBINABLE = ("all-gather", "all-reduce", "reduce-scatter")


def independent_sets(
    instructions: Iterable[Instruction], key: Callable[[Instruction], Hashable] = lambda _: ()
) -> Iterator[list[Instruction]]:
    """Sets of two or more with equal keys, in one computation, of which none depends on another.

    Merging each set as it comes makes no cycle.
    """
    alike: dict[Hashable, list[Instruction]] = {}
    for instruction in instructions:
        alike.setdefault((instruction.computation, key(instruction)), []).append(instruction)
    for members in alike.values():
        if len(members) > 1:
            yield from (level for level in _levels(members) if len(level) > 1)


def _levels(members: list[Instruction]) -> Iterable[list[Instruction]]:
    """By the longest chain of members that leads to each. One that needs a level needs all below it."""
    ancestry = members[0].computation.ancestry
    bits = {member: ancestry.bit(member) for member in members}
    masks: list[int] = []
    levels: dict[int, list[Instruction]] = {}
    for member in sorted(members, key=lambda member: ancestry.of(member).bit_count()):
        needs = ancestry.of(member)
        level = bisect_left(masks, True, key=lambda mask: not mask & needs)
        masks[level : level + 1] = [sum(masks[level : level + 1]) | bits[member]]
        levels.setdefault(level, []).append(member)
    return levels.values()


def combining_key(collective: Instruction) -> Hashable:
    """Equal for collectives that `combine` takes together."""
    if (
        collective.opcode not in _COMBINABLE
        or collective.shape.is_tuple
        or collective.flag("constrain_layout")
    ):
        return collective
    reduces = collective.opcode in opcodes.REDUCES
    return (
        collective.opcode,
        collective.shape.dtype,
        reduces and (reducer_opcode(collective) or collective.callee("to_apply")),
        device_groups(collective),
        collective.ints("dimensions"),
        collective.attr("frontend_attributes"),
        collective.attr("channel_id") is None,
    )


def combine(members: Sequence[Instruction]) -> Instruction:
    """Replaces independent collectives by one that moves all their arrays. It has the largest one's name."""
    if len(members) < 2 or len(set(map(combining_key, members))) > 1:
        raise HloError("only two or more collectives with one combining_key can be combined")
    largest = max(members, key=lambda member: member.shape.size_bytes)
    builder = Builder(largest.computation, like=largest)
    shape = Shape.tuple_of(member.shape for member in members)
    combined = builder.clone(largest, [member.operands[0] for member in members], shape=shape, sharding=None)
    combined.set_control_predecessors(other for member in members for other in member.control_predecessors)
    combined.computation.replace_all(
        {member: builder.element(combined, n) for n, member in enumerate(members)}
    )
    combined.name = largest.name
    return combined


def detach(combined: Instruction, indices: Collection[int]) -> dict[int, Instruction]:
    """Gives each of these operands a collective of its own. The others stay together."""
    computation, builder = combined.computation, Builder(combined.computation, like=combined)
    shapes = combined.shape.elements

    def collective_of(members: list[int]) -> Instruction:
        shape = Shape.tuple_of(shapes[i] for i in members) if len(members) > 1 else shapes[members[0]]
        collective = builder.clone(
            combined, [combined.operands[i] for i in members], shape=shape, sharding=None
        )
        renew_channel(collective)
        return collective

    detached = {index: collective_of([index]) for index in indices}
    results = dict(detached)
    if rest := [index for index in range(len(shapes)) if index not in detached]:
        together = collective_of(rest)
        results |= {
            i: builder.element(together, at) if len(rest) > 1 else together for at, i in enumerate(rest)
        }
    elements = [user for user in combined.users if user.opcode == "get-tuple-element"]
    computation.replace_all({element: results[element.integer("index")] for element in elements})
    if combined.users or combined.is_root:
        combined.replace_uses_with(builder.op("tuple", *(results[index] for index in range(len(shapes)))))
    computation.remove(combined)
    return detached
