"""Takes members out of a combined collective, which moves several arrays at once."""

from __future__ import annotations

from collections.abc import Collection

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.rewrite.copies import renew_channel


def detach(combined: Instruction, indices: Collection[int]) -> dict[int, Instruction]:
    """Gives each of these operands a collective of its own. The others stay together."""
    computation, builder = combined.computation, Builder(combined.computation, like=combined)
    shapes = combined.shape.elements

    def collective_of(members: list[int]) -> Instruction:
        shape = Shape.tuple_of(shapes[i] for i in members) if len(members) > 1 else shapes[members[0]]
        collective = builder.clone(combined, [combined.operands[i] for i in members], shape=shape)
        collective.attrs.pop("sharding", None)
        renew_channel(collective)
        return collective

    detached = {index: collective_of([index]) for index in indices}
    results = dict(detached)
    if rest := [index for index in range(len(shapes)) if index not in detached]:
        together = collective_of(rest)
        results |= {
            i: builder.element(together, at) if len(rest) > 1 else together for at, i in enumerate(rest)
        }
    for user in combined.users:
        if user.opcode == "get-tuple-element":
            computation.replace(user, results[user.integer("index")])
    if combined.users or combined.is_root:
        combined.replace_uses_with(builder.op("tuple", *(results[index] for index in range(len(shapes)))))
    computation.remove(combined)
    return detached
