"""Moves a large mask or broadcast that a loop only reads into the loop, where it fuses into its readers.

JAX hoists whatever doesn't change out of a `scan`. For a broadcast that is a loss: every trip then reads
from HBM what it could have made from next to nothing.
"""

from __future__ import annotations

from hlotool.analysis.effects import main_computations, touches_host
from hlotool.hlo import Builder, Computation, Instruction, Module, Shape, opcodes
from hlotool.hlo.attributes import is_elided
from hlotool.passes.cleanup.dead_code import remove_dead_instructions
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import caller_counts
from hlotool.rewrite.loop import Loop

_CHEAP = opcodes.ELEMENTWISE | opcodes.REARRANGES | {"broadcast", "iota"}
_CHEAP -= opcodes.TRANSCENDENTAL | {"bitcast", "divide"}
_FUSES_ITS_OPERANDS = opcodes.ELEMENTWISE | {"broadcast", "reduce"}
_MOST_INSTRUCTIONS = 16
_LEAST_ELEMENTS = 1024  # one register
_LEAST_SHRINKAGE = 4


def sink_broadcasts(module: Module, context: PassContext | None = None) -> None:
    loops = [
        loop for computation in reversed(main_computations(module)) for loop in computation.find("while")
    ]
    if module.is_scheduled or not loops:
        return
    callers = caller_counts(module)
    for loop in loops:
        if all(callers[callee] == 1 for callee in loop.callees) and has_plain_state(loop):
            sunk = _sink(loop)
            if sunk and context:
                context.changed(loop, f"moved {sunk} broadcasts into the loop")


def has_plain_state(loop: Instruction) -> bool:
    """Built by a tuple and read by element everywhere, so that its shape can change."""
    first, last = loop.operands[0], loop.callee("body").root
    if first.opcode != "tuple" or len(first.users) > 1 or first.is_root or Loop(loop).obstacle():
        return False
    states = [loop, *(callee.parameters[0] for callee in loop.callees)]
    if any(state.is_root for state in states) or any(x.attr("sharding") for x in (*states, first, last)):
        return False
    return all(user.opcode == "get-tuple-element" for user in loop.users)


def _sink(loop: Instruction) -> int:
    body, first = loop.callee("body"), loop.operands[0]
    state, tested = body.parameters[0], Loop(loop).tested
    elements = _by_index(state)
    recipes = {}
    for index, value in enumerate(first.operands):
        reads = elements.get(index, [])
        if index not in tested and _is_only_read(body, index, reads) and (recipe := _recipe(value)):
            recipes[index] = recipe
    if not recipes:
        return 0
    sources = list(dict.fromkeys(source for _, sources in recipes.values() for source in sources))
    outside, inside = Builder(loop.computation), Builder(body)
    for index, results in _by_index(loop).items():
        for result in results if index in recipes else ():
            loop.computation.replace(result, first.operands[index])
    # The old places keep a placeholder, so that the other elements keep their indices.
    values = [
        outside.constant(0, "s32") if n in recipes else x for n, x in enumerate(first.operands)
    ] + sources
    shapes = [Shape("s32") if n in recipes else shape for n, shape in enumerate(loop.shape.elements)]
    for holder in (loop, first, body.root, *(callee.parameters[0] for callee in loop.callees)):
        holder.shape = Shape.tuple_of(shapes + [source.shape for source in sources])
    first.set_operands(values)
    copies = {source: inside.element(state, len(shapes) + n) for n, source in enumerate(sources)}
    carried = [inside.element(state, n) if n in recipes else x for n, x in enumerate(body.root.operands)]
    body.root.set_operands([*carried, *copies.values()])
    for index, (steps, _) in recipes.items():
        for step in steps:
            if step not in copies:
                copies[step] = inside.clone(step, [copies[operand] for operand in step.operands])
        for read in elements[index]:
            body.replace(read, copies[steps[-1]])
    remove_dead_instructions(loop.computation)
    return len(recipes)


def _by_index(state: Instruction) -> dict[int, list[Instruction]]:
    elements: dict[int, list[Instruction]] = {}
    for element in state.users:
        elements.setdefault(element.integer("index"), []).append(element)
    return elements


def _is_only_read(body: Computation, index: int, reads: list[Instruction]) -> bool:
    if [n for n, value in enumerate(body.root.operands) if value in reads] != [index]:
        return False
    return all(user.is_root or user.opcode in _FUSES_ITS_OPERANDS for read in reads for user in read.users)


def _recipe(value: Instruction) -> tuple[list[Instruction], list[Instruction]] | None:
    """The steps that make it, operands first, and the much smaller values that they start from."""
    size = value.shape.element_count
    if size < _LEAST_ELEMENTS:
        return None
    steps: dict[Instruction, None] = {}
    sources: dict[Instruction, None] = {}

    def follow(step: Instruction, depth: int) -> bool:
        is_scalar = step.opcode == "constant" and step.shape.bare.endswith("[]") and not is_elided(step)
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

    return (list(steps), list(sources)) if follow(value, 0) else None
