"""Puts in host memory the activations that a scanned model offloads, as the TPU compiler does.

Before compiling, offloading is only a note: `MoveToHost` on a value that is then written into a loop's stack,
and `MoveToDevice` on the slice that another loop reads back. The compiler moves the whole stack to the host,
and `schedule` then overlaps each write with the next trip and each read with the one before.
For estimates only.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.hlo import Builder, Instruction, Layout, Module, Shape
from hlotool.passes.cleanup.effects import HOST_MEMORY, main_computations
from hlotool.passes.cleanup.sweep import sweep

_Place = tuple[Instruction, int | None]
"""An array, or an element of a tuple."""


def offload_to_host(module: Module) -> int:
    """Returns how many stacks it moved. The notes go, since they would stand in the way of fusion."""
    notes = {c: c.string("custom_call_target") for c in module.find("custom-call") if c.mentions("MoveTo")}
    writes = [write for note, target in notes.items() if target == "MoveToHost" for write in _writes_of(note)]
    if not notes:
        return 0
    loops = {callee.parameters[0]: loop for loop in module.find("while") for callee in loop.callees}
    stacks = [stack for write in writes if (stack := _stack(write, loops))]
    for instruction, index in (place for stack in stacks for place in stack):
        instruction.shape = _on_host(instruction.shape, index)

    def rewrite(instruction: Instruction) -> Instruction | None:
        if notes.get(instruction) in ("MoveToHost", "MoveToDevice") and len(instruction.operands) == 1:
            return instruction.operands[0]
        return _as_transfer(instruction) if stacks else None

    for computation in main_computations(module):
        sweep(computation, rewrite)
    return len(stacks)


def _fresh(builder: Builder, shape: Shape) -> Instruction:
    return builder.op("custom-call", shape=shape, custom_call_target='"AllocateBuffer"')


def _writes_of(value: Instruction) -> list[Instruction]:
    while len(value.users) == 1 and value.users[0].opcode in ("broadcast", "reshape"):
        value = value.users[0]
    return [
        user for user in value.users if user.opcode == "dynamic-update-slice" and user.operands[1] is value
    ]


def _stack(write: Instruction, loops: dict[Instruction, Instruction]) -> list[_Place]:
    """Every name of the buffer that it writes into. Empty if anything but slices and updates touches it."""
    found: dict[_Place, None] = {(write, None): None}
    pending = list(found)
    while pending:
        for place in _same_buffer(*pending.pop(), loops):
            if place is None:
                return []
            if place not in found:
                found[place] = None
                pending.append(place)
    return list(found)


def _same_buffer(
    value: Instruction, index: int | None, loops: dict[Instruction, Instruction]
) -> Iterator[_Place | None]:
    opcode = value.opcode
    if opcode == "while":
        body, condition = value.callee("body"), value.callee("condition")
        yield from (
            (x, index) for x in (value.operands[0], body.root, *body.parameters, *condition.parameters)
        )
    elif opcode == "parameter":
        yield (loops[value], index) if value in loops else None
    elif opcode == "get-tuple-element" and index is None:
        yield value.operands[0], value.integer("index")
    elif opcode == "tuple" and index is not None:
        yield value.operands[index], None
    elif opcode in ("dynamic-update-slice", "opt-barrier"):
        yield value.operands[0], index
    elif opcode == "broadcast":
        return  # the zeros that it starts as, which other stacks may share
    else:
        yield None
    for user in value.users:
        if user.opcode == "get-tuple-element":
            yield from [(user, None)] * (user.integer("index") == index)
        elif user.opcode == "tuple" and index is None:
            yield from ((user, n) for n, operand in enumerate(user.operands) if operand is value)
        elif user.opcode in ("while", "opt-barrier", "dynamic-update-slice") and user.operands[0] is value:
            yield user, index
        elif user.opcode != "dynamic-slice":
            yield None


def _on_host(shape: Shape, index: int | None) -> Shape:
    if index is not None:
        return Shape.tuple_of(_on_host(e, None) if n == index else e for n, e in enumerate(shape.elements))
    return Shape(shape.dtype, shape.dims, Layout(shape.minor_to_major, f"S({HOST_MEMORY})"))


def _as_transfer(instruction: Instruction) -> Instruction | None:
    opcode, operands, builder = instruction.opcode, instruction.operands, Builder(instruction.computation)
    if opcode == "broadcast" and instruction.shape.memory_space == HOST_MEMORY:
        return _fresh(builder, instruction.shape)
    if (
        opcode not in ("dynamic-slice", "dynamic-update-slice")
        or operands[0].shape.memory_space != HOST_MEMORY
    ):
        return None
    state = [Shape.tuple_of(operand.shape for operand in operands), instruction.shape, Shape("u32")]
    start = builder.clone(instruction, operands, shape=Shape.tuple_of(state))
    start.opcode = f"{opcode}-start"
    return builder.op(f"{opcode}-done", start, shape=instruction.shape)
