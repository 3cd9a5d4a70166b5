"""Gives each collective the form in which it is to run: plain, or a start and a done."""

from __future__ import annotations

from collections.abc import Callable

from hlotool.analysis.collectives import collectives_in
from hlotool.hlo import Builder, Computation, Instruction, Shape, opcodes
from hlotool.passes.cleanup.synchronous import join_collectives

_CONTEXT = Shape("u32")


def set_forms(
    computation: Computation, overlaps: Callable[[Instruction], bool], *, keep_offloads: bool
) -> list[Instruction]:
    """Makes asynchronous just the collectives that `overlaps` accepts, and returns the new starts.

    A transfer that was asynchronous before, in whatever form, keeps the places of its two ends.
    """

    def wanted(instruction: Instruction) -> bool:
        return bool(collectives_in(instruction)) and overlaps(instruction)

    def keep(start: Instruction) -> bool:
        return wanted(start) and (keep_offloads or start.attr("async_execution_thread") is None)

    before = {instruction: n for n, instruction in enumerate(computation.instructions)}
    spans = join_collectives(computation, keep)
    places: dict[Instruction, int] = {}
    starts, place = [], 0
    for instruction in computation.instructions:
        place = places[instruction] = before.get(instruction, place)
        if not opcodes.is_async_start(instruction.opcode) and wanted(instruction) and _is_whole(instruction):
            start, done = _split(instruction)
            places[start], places[done] = spans.get(instruction, (place, place))
            starts.append(start)
    if starts:
        computation.reorder(sorted(filter(computation.__contains__, places), key=places.__getitem__))
        computation.root.set_operands(computation.root.operands)  # an edit puts operands first again
    return starts


def kind_of(instruction: Instruction) -> str:
    """Of a transfer in any form. The TPU's all-reduce that is fused with a slice is a reduce-scatter."""
    collectives = collectives_in(instruction)
    return collectives[0].kind if collectives else opcodes.synchronous(instruction.opcode)


def _is_whole(instruction: Instruction) -> bool:
    """Not one end of a fused collective that is carried through a loop."""
    return instruction.opcode != "fusion" or not instruction.callees[0].find("custom-call")


def _split(collective: Instruction) -> tuple[Instruction, Instruction]:
    computation = collective.computation
    builder = Builder(computation, like=collective)
    opcode, result = collective.opcode, collective.shape
    operands = Shape.tuple_of(operand.shape for operand in collective.operands)
    several = len(collective.operands) != 1
    if opcode == "fusion" or (several and opcode in ("all-gather", "collective-permute")):
        opcode = "async"
        start = builder.op(
            "async-start",
            *collective.operands,
            shape=Shape.tuple_of([operands, result]),
            name=f"{collective.name}-start",
            calls=_wrapped(collective),
        )
    else:
        shapes = {
            "all-reduce": result,
            "all-gather": Shape.tuple_of([*operands.elements, result]),
            "collective-permute": Shape.tuple_of([*operands.elements, result, _CONTEXT, _CONTEXT]),
        }
        shape = shapes.get(opcode) or Shape.tuple_of([operands, result])
        start = builder.clone(collective, collective.operands, shape=shape)
        start.opcode, start.name = f"{opcode}-start", _name(collective, "start")
        start.attrs.pop("sharding", None)
    done = builder.op(f"{opcode}-done", start, shape=result, name=_name(collective, "done"))
    if collective.control_predecessors:
        start.set_control_predecessors(collective.control_predecessors)
        collective.set_control_predecessors(())
    computation.replace(collective, done)
    return start, done


def _name(collective: Instruction, end: str) -> str:
    stem, dot, number = collective.name.partition(".")
    name = f"{stem}-{end}{dot}{number}"
    return collective.computation.module.unique_name(name) if end == "start" else name


def _wrapped(collective: Instruction) -> Computation:
    wrapper = collective.computation.module.add_computation(f"async_{collective.name}")
    builder = Builder(wrapper)
    parameters = [builder.parameter(operand.shape, number=n) for n, operand in enumerate(collective.operands)]
    wrapper.root = builder.clone(collective, parameters)
    return wrapper
