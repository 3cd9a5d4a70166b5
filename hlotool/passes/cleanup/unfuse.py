"""Undoes a compile: fusions, bitcasts, matmuls written as convolutions, prefetches, layouts and the schedule.

Left alone, each with its reason: a fusion around a custom call or a transfer in flight, a bitcast that no
reshape or transpose equals, and transfers to and from the host.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hlotool.hlo import Builder, Computation, Instruction, Module, Shape, opcodes
from hlotool.hlo.attributes import slice_bounds
from hlotool.hlo.precision import in_reducer_types
from hlotool.hlo.shape import dtype_bits, is_float
from hlotool.passes.cleanup import bitcasts
from hlotool.passes.cleanup.compilable import make_compilable
from hlotool.passes.cleanup.convolutions import as_dot
from hlotool.passes.cleanup.dead_code import remove_dead_code
from hlotool.passes.cleanup.inlining import Inliner
from hlotool.passes.cleanup.layouts import drop_layouts, is_laid_out
from hlotool.passes.cleanup.simplify import simplify
from hlotool.passes.cleanup.synchronous import inline_offloads, make_synchronous
from hlotool.rewrite import Effects, main_computations, replace_each, touches_host
from hlotool.rewrite.base import Pass, PassContext

# Custom calls that return their operand.
_HINTS = ("AssumeGatherIndicesInBound", "GatherScatterIndicesBitpacked")
_KEEPS_ITS_CONFIG = ("custom-call", "fusion", "while", "send", "recv", "send-done", "recv-done", "call")
_KEEPS_ITS_TYPE = opcodes.COLLECTIVE | opcodes.MOVES | opcodes.ELEMENTWISE - {"convert"} | {"reduce"}


@dataclass(frozen=True)
class Unfuse(Pass):
    """Turn a fused or compiled module back into plain, unscheduled instructions."""

    name: ClassVar[str] = "unfuse"

    def run(self, module: Module, context: PassContext) -> None:
        make_synchronous(module)
        inline_offloads(module)
        unfuse(module, context)
        make_compilable(module)


def unfuse(module: Module, context: PassContext | None = None) -> None:
    is_compiled = is_laid_out(module)
    if module.is_scheduled:
        _drop_schedule(module)
    elif not is_compiled and not module.find("fusion", "bitcast"):
        return
    remove_prefetches(module)
    # Bitcasts go before fusions, while each still has the operand whose layout it reads.
    for computation in _synchronous_computations(module):
        replace_each(computation, lambda i: _without_bitcast(i, context) if i.opcode == "bitcast" else None)
    inliner = Inliner(module, "fusion", _objection, context)
    for computation in _synchronous_computations(module):
        inliner.flatten(computation)
    remove_dead_code(module)
    for computation in main_computations(module) if is_compiled else ():
        replace_each(computation, _as_before_compiling)
    drop_layouts(module)
    simplify(module)
    remove_dead_code(module)


def remove_prefetches(module: Module) -> None:
    for computation in main_computations(module):
        replace_each(computation, _without_prefetch)
        replace_each(computation, _direct_bitcast)
    remove_dead_code(module)


def _drop_schedule(module: Module) -> None:
    """With the control edges between pure instructions, which only protected the compiler's buffers."""
    module.is_scheduled = False
    effects = Effects()
    for instruction in module.instructions():
        if instruction.control_predecessors and not effects.of(instruction):
            instruction.set_control_predecessors(filter(effects.of, instruction.control_predecessors))


def _synchronous_computations(module: Module) -> list[Computation]:
    """Callees first, with fusions, reducers and comparators, but not what an asynchronous op runs."""
    wanted, ordered = {module.entry}, module.callees_first((module.entry,))
    for computation in reversed(ordered):
        for op in computation if computation in wanted else ():
            if opcodes.synchronous(op.opcode) == op.opcode:
                wanted.update(op.callees)
    return [computation for computation in ordered if computation in wanted]


def _direct_bitcast(bitcast: Instruction) -> None:
    """A prefetch often moves an array as raw bytes, with a bitcast at either end."""
    if bitcast.opcode != "bitcast":
        return
    source = bitcast.operands[0]
    while source.opcode == "bitcast" or (source.opcode == "copy" and bitcasts.keeps_bytes(source)):
        source = source.operands[0]
    bitcast.set_operands([source])


def _without_bitcast(bitcast: Instruction, context: PassContext | None) -> Instruction | None:
    source, builder = bitcast.operands[0], Builder(bitcast.computation)
    if reason := bitcasts.objection(bitcast):
        if context:
            context.declined(bitcast, reason)
        # The copy holds the layout that the bitcast reads, whatever becomes of its operand's.
        bitcast.set_operands([builder.op("copy", source, shape=source.shape)])
        return None
    value = bitcasts.spelled_out(bitcast)
    # A bitcast that reads this one needs to find the layout that it had.
    is_read = any(user.opcode == "bitcast" for user in bitcast.users)
    return builder.op("copy", value, shape=bitcast.shape) if is_read else value


def _objection(fusion: Instruction) -> str | None:
    body = fusion.callees[0]
    for member in body.instructions:
        if member.opcode == "bitcast":
            return "it holds a bitcast that must stay"
        if member.opcode == "custom-call" and member.string("custom_call_target") not in _HINTS:
            return f"it holds the custom call {member.string('custom_call_target')}"
    if body.name.startswith("async_collective_fusion") and body.find(*opcodes.COLLECTIVE):
        return "it drives a collective that is in flight"
    return None


def _without_prefetch(instruction: Instruction) -> Instruction | None:
    if instruction.opcode == "custom-call" and instruction.string("custom_call_target") == "ConcatBitcast":
        return _rejoined(instruction)
    if not opcodes.is_async_done(instruction.opcode):
        return None
    start, builder = instruction.operands[0], Builder(instruction.computation)
    if touches_host(start) or len(start.users) > 1 or start.control_predecessors:
        return None
    if start.opcode == "copy-start":
        return builder.op("copy", start.operands[0], shape=instruction.shape)
    work = start.callees[0].root if start.opcode == "async-start" else start
    if work.opcode not in ("slice", "slice-start") or len(start.operands) != 1:
        return None
    return builder.op("slice", start.operands[0], shape=instruction.shape, slice=work.attr("slice"))


def _rejoined(joined: Instruction) -> Instruction | None:
    """An array that was prefetched in slices, which it lists in the order of their fetching."""
    pieces = joined.operands
    if not pieces or not all(
        piece.opcode == "slice" and piece.operands == pieces[0].operands for piece in pieces
    ):
        return None
    source = pieces[0].operands[0]
    major = next((d for d in reversed(source.shape.minor_to_major) if source.shape.dims[d] > 1), None)
    if major is None or sum(piece.shape.element_count for piece in pieces) != source.shape.element_count:
        return None
    bounds = sorted(slice_bounds(piece)[major] for piece in pieces)
    if [start for start, _, _ in bounds] != [0, *(limit for _, limit, _ in bounds[:-1])]:
        return None
    return Builder(joined.computation).op("bitcast", source, shape=joined.shape)


def _as_before_compiling(instruction: Instruction) -> Instruction | None:
    opcode = instruction.opcode
    if opcode not in _KEEPS_ITS_CONFIG and "async" not in opcode and instruction.attr("backend_config"):
        del instruction.attrs["backend_config"]  # tiles and barriers, for layouts that are gone
    if opcode == "convolution":
        return as_dot(instruction)
    if opcode == "custom-call" and instruction.string("custom_call_target") in _HINTS:
        return instruction.operands[0]
    if instruction.shape.is_tuple:
        return in_reducer_types(instruction)
    return _in_one_precision(instruction) if opcode in _KEEPS_ITS_TYPE and opcode != "bitcast" else None


def _in_one_precision(instruction: Instruction) -> Instruction | None:
    """Only a compiled module may mix float types in one instruction."""
    result = instruction.shape.dtype
    types = [
        value.shape.dtype for value in (instruction, *instruction.operands) if is_float(value.shape.dtype)
    ]
    if len(set(types)) < 2:
        return None
    widest, builder = max(types, key=dtype_bits), Builder(instruction.computation, like=instruction)
    operands = [builder.convert(x, widest) if is_float(x.shape.dtype) else x for x in instruction.operands]
    shape = Shape(widest if is_float(result) else result, instruction.shape.dims)
    return builder.convert(builder.clone(instruction, operands, shape=shape), result)
