"""Moves a large mask or broadcast that a loop only reads into the loop, where it fuses into its readers.

JAX hoists whatever doesn't change out of a `scan`. For a broadcast that is a loss: every trip then reads
from HBM what it could have made from next to nothing.
"""

from __future__ import annotations

from collections import Counter

from hlotool.hlo import Instruction, Module
from hlotool.rewrite import Loop, attributes, caller_counts, opcodes, touches_host
from hlotool.rewrite.base import PassContext

_CHEAP = opcodes.ELEMENTWISE | opcodes.REARRANGES | {"broadcast", "iota"}
_CHEAP -= opcodes.TRANSCENDENTAL | {"bitcast", "divide"}
_FUSES_ITS_OPERANDS = opcodes.ELEMENTWISE | {"broadcast", "reduce"}
_MOST_INSTRUCTIONS = 16
_LEAST_ELEMENTS = 1024  # one register
_LEAST_SHRINKAGE = 4


def sink_broadcasts(module: Module, context: PassContext | None = None) -> None:
    if module.is_scheduled or not module.find("while"):
        return
    callers = caller_counts(module)
    for loop in Loop.all_in(module, inner_first=False):
        if callers[loop.body] == callers[loop.condition] == 1 and has_plain_state(loop.instruction):
            sunk = _sink(loop)
            if sunk and context:
                context.changed(loop.instruction, f"moved {sunk} broadcasts into the loop")


def has_plain_state(loop: Instruction) -> bool:
    """Built by a tuple and read by element everywhere, so that its shape can change."""
    first, last = loop.operands[0], loop.callee("body").root
    if first.opcode != "tuple" or len(first.users) > 1 or first.is_root or Loop(loop).obstacle():
        return False
    states = [loop, *(callee.parameters[0] for callee in loop.callees)]
    if any(state.is_root for state in states) or any(x.attr("sharding") for x in (*states, first, last)):
        return False
    return all(user.opcode == "get-tuple-element" for user in loop.users)


def _sink(loop: Loop) -> int:
    unfit = set(loop.tested)
    uses = Counter(loop.results)
    for read, slot in loop.reads.items():
        is_fused = all(user.is_root or user.opcode in _FUSES_ITS_OPERANDS for user in read.users)
        if not is_fused or uses[read] > (read is loop.results[slot]):
            unfit.add(slot)
    state = loop.initial_state()
    sources = {slot: _sources(state[slot]) for slot in sorted(loop.invariant - unfit)}
    slots = [slot for slot, found in sources.items() if found is not None]
    if slots:
        loop.sink(slots, list(dict.fromkeys(source for found in sources.values() for source in found or ())))
    return len(slots)


def _sources(value: Instruction) -> list[Instruction] | None:
    """The much smaller values that a few cheap steps make it from."""
    size = value.shape.element_count
    if size < _LEAST_ELEMENTS:
        return None
    steps: dict[Instruction, None] = {}
    sources: dict[Instruction, None] = {}

    def follow(step: Instruction, depth: int) -> bool:
        is_scalar = (
            step.opcode == "constant" and step.shape.bare.endswith("[]") and not attributes.is_elided(step)
        )
        if step in steps or is_scalar:
            steps[step] = None
        elif step.shape.element_count * _LEAST_SHRINKAGE <= size:
            sources[step] = None
        elif step.opcode not in _CHEAP or depth + len(steps) > _MOST_INSTRUCTIONS or step.shape.dynamic:
            return False
        elif not touches_host(step) and all(follow(operand, depth + 1) for operand in step.operands):
            steps[step] = None
        else:
            return False
        return True

    return list(sources) if follow(value, 0) else None
