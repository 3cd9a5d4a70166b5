"""Takes apart collectives of several arrays, whose asynchronous forms XLA's route to the CPU refuses."""

from __future__ import annotations

from hlotool.hlo import Builder, Computation, Instruction, opcodes
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import renew_channel

_MOST_SLOWDOWN = 1.1  # each array pays the latency by itself


def separate_arrays(computation: Computation, context: PassContext) -> set[Instruction]:
    """Returns those that are left whole, and so must stay synchronous."""
    whole = set()
    for collective in computation.find(*opcodes.COLLECTIVE):
        has_several = collective.shape.is_tuple or collective.attr("slice_sizes")
        if has_several and (reason := _separate(collective, context)):
            context.declined(collective, f"left synchronous: {reason}")
            whole.add(collective)
    return whole


def _separate(collective: Instruction, context: PassContext) -> str | None:
    computation, shapes = collective.computation, collective.shape.elements
    if collective.opcode.endswith("all-to-all") or len(shapes) != len(collective.operands) or not shapes:
        return "its arrays depend on one another, and XLA can't run that form asynchronously"
    builder = Builder(computation, like=collective)
    pairs = zip(collective.operands, shapes, strict=True)
    parts = [builder.clone(collective, [operand], shape=shape) for operand, shape in pairs]
    apart, together = (
        sum(context.cost.op(part).seconds for part in parts),
        context.cost.op(collective).seconds,
    )
    if apart > together * _MOST_SLOWDOWN and not context.force:
        for part in parts:
            computation.remove(part)
        return f"its {len(parts)} arrays would be slower sent one by one"
    for part in parts:
        part.attrs.pop("sharding", None)
        part.set_control_predecessors(collective.control_predecessors)
        renew_channel(part)
    for user in collective.users:
        if user.opcode == "get-tuple-element" and not user.control_predecessors:
            computation.replace(user, parts[user.integer("index")])
    joined = builder.op("tuple", *parts)
    computation.replace(collective, joined)
    if not joined.users and not joined.is_root and not computation.control_successors(joined):
        computation.remove(joined)
    return None
