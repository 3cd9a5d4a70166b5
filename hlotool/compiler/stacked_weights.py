"""Rounds a scan's f32 weights to bf16 once, before the loop, if every trip would round its own slice.

The rounded stack is a second copy, which lives from the forward loop to the end of the backward one.

Evidence: the compiled steps that scan over layers with f32 weights all hold such a copy.
"""

from __future__ import annotations

from hlotool.analysis.effects import touches_host
from hlotool.compiler.narrowing import Rounded
from hlotool.hlo import Builder, Instruction, Module
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.loop import Loop


def run(module: Module, context: PassContext) -> list[str]:
    rounded: dict[Instruction, Instruction] = {}  # so that the two loops share each
    for loop in Loop.all_in(module):
        if not loop.obstacle() and (slots := _slots_only_rounded(loop)):
            _carry_rounded(loop, slots, rounded)
    return []


def _carry_rounded(loop: Loop, slots: list[int], rounded: dict[Instruction, Instruction]) -> None:
    outside, state = Builder(loop.instruction.computation, like=loop.instruction), loop.initial_state()
    stacks = {}
    for slot in slots:
        stack = state[slot]
        if stack not in rounded:
            rounded[stack] = outside.convert(stack, "bf16")
        state[slot] = outside.convert(rounded[stack], "f32")
        stacks[state[slot]] = stack
    parts = [part for read, slot in loop.reads.items() if slot in slots for part in _slices(read)]
    loop.instruction.set_operands([outside.op("tuple", *state)])
    loop.sink(slots, list(dict.fromkeys(rounded[stack] for stack in stacks.values())))
    for widened, stack in stacks.items():
        if widened.users:
            outside.computation.replace(widened, stack)
    for part in parts:
        inside, (widened, *offsets) = Builder(loop.body, like=part), part.operands
        narrow = inside.clone(part, [widened.operands[0], *offsets], shape=part.shape.with_dtype("bf16"))
        loop.body.replace(part, inside.convert(narrow, "f32"))
        if not widened.users:
            loop.body.remove(widened)


def _slots_only_rounded(loop: Loop) -> list[int]:
    stacks = {
        read: slot
        for read, slot in loop.reads.items()
        if slot in loop.invariant - loop.tested and read.shape.dtype == "f32" and _slices(read)
    }
    if not stacks:
        return []
    rounded = Rounded()
    rounded.find(loop.body, [])

    def is_only_rounded(read: Instruction) -> bool:
        parts = [part for part in _slices(read) if (part, None) in rounded.values and not touches_host(part)]
        return len(parts) + 1 == len(read.users) and loop.results.count(read) == 1

    others = {slot for read, slot in loop.reads.items() if read not in stacks or not is_only_rounded(read)}
    return sorted(set(stacks.values()) - others)


def _slices(read: Instruction) -> list[Instruction]:
    return [user for user in read.users if user.opcode == "dynamic-slice"]
