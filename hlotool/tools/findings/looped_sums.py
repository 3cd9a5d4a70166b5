"""All-reduces that a loop only adds up, so that one after the loop would do."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.analysis.collectives import collectives_in
from hlotool.analysis.values import COPIES, Value, ValueFlow
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.attributes import reducer_opcode
from hlotool.tools.findings.slicing import first_readers
from hlotool.tools.findings.step import Flaw, Step, sending
from hlotool.units import brief_bytes

_LINEAR = opcodes.REARRANGES | COPIES | {"add", "convert", "dynamic-update-slice", "negate", "subtract"}
_ONLY_NAMES = ("fusion", "get-tuple-element", "tuple", "while")
_MOST_STEPS = 300
_REMEDY = (
    "Add up each device's own part in the loop, and reduce once after it: run the loop inside jax.shard_map, "
    "with jax.lax.psum after it."
)


def sums_in_loops(step: Step) -> Iterator[Flaw]:
    for op, transfer in step.collectives():
        if transfer.kind != "all-reduce" or op.runs == 1 or not op.exposed_seconds:
            continue
        found = collectives_in(op.instruction)
        if not found or reducer_opcode(found[0].instruction) != "add":
            continue
        inner = found[0].instruction
        result = inner if op.instruction.opcode == "fusion" and not op.cost.phase else found[0].done
        loops = [
            loop for loop in _loops_around(op.instruction, step.flow) if _only_adds(result, loop, step.flow)
        ]
        if loops and (trips := _trips(step, loops[-1])) > 1:
            yield Flaw(
                "sum-in-loop",
                op.instruction,
                f"{op.name} reduces {brief_bytes(transfer.size_bytes)} in each of the {trips} "
                f"trips of a loop "
                "that only adds the results up",
                _REMEDY,
                sending(op, transfer.seconds / trips, driver="blocking"),
                everywhere=True,
            )


def _loops_around(instruction: Instruction, flow: ValueFlow) -> Iterator[Instruction]:
    while callers := flow.callers(instruction.computation):
        if (instruction := callers[0]).opcode == "while":
            yield instruction


def _trips(step: Step, loop: Instruction) -> int:
    pending = [step.estimate.timeline]
    for timeline in pending:  # which grows
        for span in timeline.spans:
            if span.body and span.instruction is loop and span.body.computation is loop.callee("body"):
                return span.repeats
        pending += [body for span in timeline.spans if (body := span.body) and body not in pending]
    return 1


def _only_adds(total: Instruction, loop: Instruction, flow: ValueFlow) -> bool:
    """Whether all that the loop does with it is linear, and its trips are added up, there or afterwards."""
    reached = [Value(total)]
    for value in reached:  # which grows
        onward = list(flow.destinations(value))
        if value.instruction is loop:
            onward = [each for each in onward if each.instruction.opcode == "parameter"]
        else:
            for user in value.instruction.users:
                if user.opcode in _LINEAR or _scales(user, value.instruction):
                    onward.append(Value(user, value.path if user.opcode in COPIES else ()))
                elif user.opcode not in _ONLY_NAMES:
                    return False
        reached += [each for each in dict.fromkeys(onward) if each not in reached]
        if len(reached) > _MOST_STEPS:
            return False
    seen = {value.instruction for value in reached}
    sums = (each for each in seen if each.opcode in ("add", "subtract"))
    if loop not in seen or any(seen.issuperset(each.operands) for each in sums):
        return loop in seen
    stacks = (each for value in reached if value.instruction is loop for each in flow.destinations(value))
    readers = [r for each, _ in stacks if each.opcode != "parameter" for r in first_readers(each, flow)]
    return bool(readers) and all(
        each.opcode == "reduce" and 0 in each.ints("dimensions") and reducer_opcode(each) == "add"
        for each in readers
    )


def _scales(user: Instruction, value: Instruction) -> bool:
    if user.opcode not in ("multiply", "divide"):
        return False
    factor = user.operands[user.opcode == "divide" or user.operands[0] is value]
    return factor.opcode == "constant" or (factor.opcode == "broadcast" and not factor.operands[0].shape.dims)
