"""Takes out of loops the work that needn't be done on every trip.

An all-reduce whose result is only added to an accumulator runs once, after the loop. An op on values that
the loop doesn't change runs once, before it, unless its result is larger than its operands: so all-gathers
and widening converts stay inside.

Evidence: XLA's `while_loop_all_reduce_code_motion.cc` and `while_loop_invariant_code_motion.cc`, with the
ratio in libtpu's flags. In compiled steps, each layer's gathers and gradients' sums stay in their loops.
"""

from __future__ import annotations

from collections import Counter

from hlotool.analysis.effects import Effects, main_computations, touches_host
from hlotool.hlo import Builder, Instruction, Module, opcodes
from hlotool.hlo.attributes import reducer_opcode
from hlotool.passes.cleanup.reduce_scatters import form_reduce_scatters
from hlotool.passes.cleanup.sinking import has_plain_state
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import caller_counts
from hlotool.rewrite.loop import Loop

_KEEP_A_SUM = ("convert", "reshape", "transpose")
_ONLY_WITH_A_USER = opcodes.FREE | {"broadcast", "iota", "reshape", "reverse", "slice", "transpose"}
_STAY = opcodes.CONTROL_FLOW | opcodes.RANDOM | {"custom-call", "opt-barrier", "parameter", "tuple"}
_LEAST_ELEMENTS = 1024  # one register: less takes no time worth saving


def run(module: Module, context: PassContext) -> list[str]:
    """Inner loops come first, so that what leaves one may leave the next."""
    loops = [loop for computation in main_computations(module) for loop in computation.find("while")]
    if not loops:
        return []
    callers, effects, sunk = caller_counts(module), Effects(), 0
    for loop in loops:
        if all(callers[callee] == 1 for callee in loop.callees) and has_plain_state(loop):
            sunk += _sink_sums(Loop(loop))
            _hoist(Loop(loop), effects)
    if not sunk:
        return []
    form_reduce_scatters(module)
    return [f"All-reduces that a loop only adds up ({sunk} in all) are taken to run once, after it."]


def _sink_sums(loop: Loop) -> int:
    readers = Counter(slot for reader, slot in loop.reads.items() for _ in reader.users)
    sums = {}
    for slot, result in enumerate(loop.results):
        is_private = readers[slot] == 1 and slot not in loop.tested and len(result.users) == 1
        if result.opcode == "add" and is_private and loop.results.count(result) == 1:
            for carry, term in (result.operands, result.operands[::-1]):
                if loop.reads.get(carry) == slot and (total := _sum_behind(term)):
                    sums[slot] = total
    outside = Builder(loop.instruction.computation, like=loop.instruction)
    for element in loop.instruction.users:
        if total := sums.get(element.integer("index")):
            partial = outside.convert(
                outside.element(loop.instruction, element.integer("index")), total.shape.dtype
            )
            whole = outside.clone(total, [partial], shape=partial.shape)
            element.computation.replace(element, outside.convert(whole, element.shape.dtype))
    for total in sums.values():
        loop.body.replace(total, total.operands[0])
    return len(sums)


def _sum_behind(term: Instruction) -> Instruction | None:
    while len(term.users) == 1 and term.opcode in _KEEP_A_SUM:
        term = term.operands[0]
    is_sum = term.opcode == "all-reduce" and not term.shape.is_tuple and reducer_opcode(term) == "add"
    return term if is_sum and len(term.users) == 1 else None


def _hoist(loop: Loop, effects: Effects) -> None:
    same = {reader for reader, slot in loop.reads.items() if slot in loop.invariant}
    worthy = []
    for instruction in loop.body.instructions:
        if instruction.opcode == "constant":
            same.add(instruction)
        elif same.issuperset(instruction.operands) and _may_leave(instruction, effects):
            same.add(instruction)
            if _is_worth_moving(instruction):
                worthy.append(instruction)
    loop.hoist(worthy)


def _may_leave(instruction: Instruction, effects: Effects) -> bool:
    if (
        instruction.opcode in _STAY
        or instruction.shape.is_tuple
        or opcodes.synchronous(instruction.opcode) != instruction.opcode
    ):
        return False
    read = sum(operand.shape.unpadded_bytes for operand in instruction.operands)
    return (
        instruction.shape.unpadded_bytes <= read
        and not effects.of(instruction)
        and not touches_host(instruction)
    )


def _is_worth_moving(instruction: Instruction) -> bool:
    is_large = any(operand.shape.element_count >= _LEAST_ELEMENTS for operand in instruction.operands)
    return instruction.opcode in opcodes.COLLECTIVE or (
        is_large and instruction.opcode not in _ONLY_WITH_A_USER
    )
