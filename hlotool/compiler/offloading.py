"""Puts in host memory the arrays that a program offloads, as the TPU compiler does.

Before compiling, offloading is only a note: `MoveToHost` on a value, and `MoveToDevice` where it is read
back. They become asynchronous copies. Where the value is written into a loop's stack, the whole stack moves
to the host, and `pipelining` then overlaps each write with the next trip and each read with the one before.

Evidence: the transfers and memory spaces in compiled dumps of steps that offload activations.
"""

from __future__ import annotations

from collections.abc import Set

from hlotool.analysis.effects import HOST_MEMORY, main_computations
from hlotool.analysis.values import Value, ValueFlow
from hlotool.hlo import Builder, Instruction, Layout, Module, Shape
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.replacing import replace_each

_OUT, _BACK = "MoveToHost", "MoveToDevice"
_IN_PLACE = ("dynamic-update-slice", "opt-barrier")
_LEAVE_IT_THERE = ("dynamic-slice", "get-tuple-element", "tuple", "while")


def run(module: Module, context: PassContext) -> list[str]:
    """The notes go, since they would stand in the way of fusion."""
    notes = {call: way for call in module.find("custom-call") if (way := _direction(call))}
    arguments = _host_arguments(module)
    if not notes and not arguments:
        return []
    sent = [start for note, way in notes.items() if way == _OUT for start in _writes_of(note) or [note]]
    flow = ValueFlow(module)
    buffers = [_buffer(Value(start), flow, arguments) for start in (*arguments, *sent)]
    for instruction, path in (name for buffer in buffers for name in buffer):
        instruction.shape = _on_host(instruction.shape, path)

    def rewrite(instruction: Instruction) -> Instruction | None:
        if instruction not in notes:
            return _as_transfer(instruction)
        source = instruction.operands[0]
        return source if source.shape.memory_space == instruction.shape.memory_space else _copy(instruction)

    for computation in main_computations(module):
        replace_each(computation, rewrite)
    sentences = []
    if moved := sum(map(bool, buffers)):
        sentences.append(
            f"Arrays that are marked for offloading are taken to be on the host ({moved} in all)."
        )
    if left := len(buffers) - moved:
        sentences.append(
            f"Arrays that are marked for offloading but couldn't be followed stay in HBM ({left} in all), so "
            "the step may be far longer: analyze a compiled dump."
        )
    return sentences


def _direction(call: Instruction) -> str | None:
    if call.opcode != "custom-call" or len(call.operands) != 1:
        return None
    target = call.string("custom_call_target")
    if target == "annotate_device_placement":  # as it is called before partitioning
        return _OUT if call.mentions('_host"') else _BACK
    return target if target in (_OUT, _BACK) else None


def _host_arguments(module: Module) -> set[Instruction]:
    signature = module.attrs.get("entry_computation_layout", "")
    if f"S({HOST_MEMORY})" not in signature:
        return set()
    declared = Shape.parse(signature.removeprefix("{").partition("->")[0]).elements
    pairs = zip(module.entry.parameters, declared, strict=False)
    return {parameter for parameter, shape in pairs if shape.memory_space == HOST_MEMORY}


def _copy(note: Instruction) -> Instruction:
    source, builder = note.operands[0], Builder(note.computation, like=note)
    start = builder.op("copy-start", source, shape=Shape.tuple_of([note.shape, source.shape, Shape("u32")]))
    return builder.op("copy-done", start, shape=note.shape)


def _fresh(builder: Builder, shape: Shape) -> Instruction:
    return builder.op("custom-call", shape=shape, custom_call_target='"AllocateBuffer"')


def _writes_of(value: Instruction) -> list[Instruction]:
    while len(value.users) == 1 and value.users[0].opcode in ("broadcast", "reshape"):
        value = value.users[0]
    return [
        user for user in value.users if user.opcode == "dynamic-update-slice" and user.operands[1] is value
    ]


def _buffer(start: Value, flow: ValueFlow, arguments: Set[Instruction]) -> list[Value]:
    """Every name of its buffer. Empty if anything but notes, slices and updates touches it."""
    names, seen = [start], {start}
    for name in names:  # which grows
        value, path = name
        if value.opcode == "broadcast":
            continue  # the zeros that it starts as, which other stacks may share
        others = [Value(value.operands[0], path)] if value.opcode in _IN_PLACE else flow.sources(name)
        if not others and _direction(value) != _OUT and value not in arguments:
            return []
        for user in value.users:
            if _direction(user) == _OUT or (user.opcode in _IN_PLACE and user.operands[0] is value):
                others.append(Value(user, path))
            elif user.opcode not in _LEAVE_IT_THERE and _direction(user) != _BACK:
                return []
        others += flow.destinations(name)
        names += [other for other in dict.fromkeys(others) if other not in seen]
        seen.update(others)
    return names


def _on_host(shape: Shape, path: tuple[int, ...]) -> Shape:
    if path:
        return Shape.tuple_of(
            _on_host(e, path[1:]) if n == path[0] else e for n, e in enumerate(shape.elements)
        )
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
