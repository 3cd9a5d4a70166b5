"""The two ends of an asynchronous op.

It is a `-start`, any `-update`s and a `-done`. A collective fused with compute is a chain of custom
fusions instead: a start, any number of steps and a done, each of which repeats the collective.
"""

from __future__ import annotations

from hlotool.hlo import Instruction, opcodes

FUSED_START, FUSED_DONE = "AsyncCollectiveStart", "AsyncCollectiveDone"


def start_of(done: Instruction) -> Instruction | None:
    """None unless it is a done or an update, whose start is in the same computation."""
    if fused_marker(done, FUSED_DONE):
        return next(reversed(fused_chain(done)), None)
    if not opcodes.is_async_done(done.opcode) and not opcodes.is_async_update(done.opcode):
        return None
    start = done.operands[0]
    while opcodes.is_async_update(start.opcode):
        start = start.operands[0]
    return start if opcodes.is_async_start(start.opcode) else None


def done_of(start: Instruction) -> Instruction | None:
    """None unless it is a start that is finished here, and not, say, in a loop's next trip."""
    if fused_marker(start, FUSED_START):
        return _fused_done(start)
    while opcodes.is_async_start(start.opcode) or opcodes.is_async_update(start.opcode):
        if len(start.users) != 1 or start.is_root:
            break
        (start,) = start.users
        if opcodes.is_async_done(start.opcode):
            return start
    return None


def is_custom_fusion(instruction: Instruction) -> bool:
    return instruction.opcode == "fusion" and instruction.attr("kind") == "kCustom"


def fused_marker(fusion: Instruction, target: str) -> Instruction | None:
    """The custom call inside a fusion that makes it a `FUSED_START` or a `FUSED_DONE`."""
    calls = fusion.callees[0].find("custom-call") if is_custom_fusion(fusion) else []
    return next((c for c in calls if c.operands and c.string("custom_call_target") == target), None)


def fused_chain(done: Instruction) -> list[Instruction]:
    """Its steps, last first, and then its start. Empty if the shard can't be followed back that far."""
    chain, fusion = [], done
    marker = fused_marker(done, FUSED_DONE)
    inner = marker.operands[0] if marker else done
    while inner.opcode == "parameter" and marker:
        element = fusion.operands[inner.parameter_number]
        if element.opcode != "get-tuple-element" or element.operands[0].opcode != "fusion":
            break
        fusion = element.operands[0]
        chain.append(fusion)
        if fused_marker(fusion, FUSED_START):
            return chain
        root = fusion.callees[0].root
        if root.opcode != "tuple" or any(user.opcode != "get-tuple-element" for user in fusion.users):
            break
        inner = root.operands[element.integer("index")]
    return []


def _fused_done(start: Instruction) -> Instruction | None:
    reached, seen = [start], {start}
    for fusion in reached:  # which grows
        if start_of(fusion) is start:
            return fusion
        for user in (user for element in fusion.users for user in element.users):
            if user.opcode == "fusion" and user not in seen:
                seen.add(user)
                reached.append(user)
    return None
