"""Says what was split, where the chunks rejoin, and why each other collective was left whole."""

from __future__ import annotations

from hlotool.hlo import Instruction, opcodes
from hlotool.machine.flags import safe_driver
from hlotool.machine.machine import Machine
from hlotool.passes.overdecompose.flow import Dataflow
from hlotool.passes.overdecompose.profit import LEAST_GAIN, ChunkChoice
from hlotool.passes.overdecompose.regions import Region
from hlotool.passes.overdecompose.rules import gives_like_arrays
from hlotool.passes.overdecompose.split import RESULT, dims_of
from hlotool.rewrite.base import PassContext
from hlotool.units import seconds_text


def report(flow: Dataflow, choice: ChunkChoice, context: PassContext, *, is_taken: bool) -> None:
    """Call it before the rewrite, while the instructions that it names are still there."""
    split = {op for region in choice.regions for op in region.collectives}
    legal = {op for region in choice.found for op in region.collectives}
    for op in flow.collectives:
        if op not in legal:
            context.declined(op, _why_whole(flow, op, choice))
        elif not (op in split and is_taken) and not context.machine.overlaps(op.opcode):
            context.declined(op, _why_blocking(op, context.machine))
        elif op not in split:
            context.declined(
                op, f"it, or the work that could hide it, takes under {LEAST_GAIN:.0%} of the time"
            )
        elif not is_taken:
            context.declined(op, _why_unprofitable(choice))
    gain = choice.gain_seconds
    for region in choice.regions if is_taken else ():
        context.changed(region.seed[0], _describe(region, choice.chunks), gain)
        gain = None  # the regions of a computation are timed together
        for op, reason in region.refusals.items():
            if op.opcode != "tuple" and op.opcode not in opcodes.COLLECTIVE:
                context.declined(op, f"it runs on the whole batch: {reason}")


def _describe(region: Region, chunks: int) -> str:
    op, position, split = region.seed
    value = op if position == RESULT else op.operands[position]
    return (
        f"split {len(region.chunkings)} instructions, {len(region.collectives)} of them collectives, "
        f"into {chunks} chunks along dimension {split.dimension} of %{value.name}"
    )


def _why_blocking(collective: Instruction, machine: Machine) -> str:
    reason = f"every {collective.opcode} is blocking on this machine, so chunks would overlap nothing"
    driver = safe_driver(machine.chip)
    if not driver or machine.collectives != "as-compiled":
        return reason
    return f"{reason}: try --collectives {driver}, which hlotool.jit asks for"


def _why_unprofitable(choice: ChunkChoice) -> str:
    gain = choice.gain_seconds or 0.0
    if gain < 0:
        return f"{choice.chunks} chunks would take {seconds_text(-gain)} longer"
    return f"{choice.chunks} chunks would gain {seconds_text(gain)}, under {LEAST_GAIN:.0%} of the time"


def _why_whole(flow: Dataflow, collective: Instruction, choice: ChunkChoice) -> str:
    for region in choice.found:
        if collective in region.refusals:
            return region.refusals[collective]
    if collective.shape.is_tuple and not gives_like_arrays(collective):
        return "it combines arrays of different shapes"
    if max(dims_of(collective.shape), default=1) < choice.chunks:
        return f"it has no dimension long enough for {choice.chunks} chunks"
    if not choice.found:
        return "no work around it can be split"
    partials = (
        op for region in choice.found for op, chunking in region.chunkings.items() if chunking.result is None
    )
    if any(flow.reaches(op, flow.mask([collective])) for op in partials):
        return "it comes after a sum over the batch, and one for each chunk would multiply its traffic"
    return "it doesn't carry the batch, so one serves every chunk"
