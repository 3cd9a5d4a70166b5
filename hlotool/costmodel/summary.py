"""Adds a timeline up into an estimate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from hlotool.costmodel import confidence
from hlotool.costmodel.estimate import Estimate, OpEstimate, Unmodelled
from hlotool.costmodel.timeline import Timeline
from hlotool.hlo import Instruction, Module, stages
from hlotool.machine.machine import Machine


def summarise(
    module: Module, machine: Machine, timeline: Timeline, name_of: Callable[[Instruction], str]
) -> Estimate:
    ops: dict[Instruction, OpEstimate] = {}
    assumptions: dict[str, None] = dict.fromkeys(machine.assumptions)
    unmodelled: list[Unmodelled] = []
    for played, runs in _runs(timeline).items():
        for span in sorted(played.spans, key=lambda span: span.start):
            if span.lane == "control":
                continue
            instruction, cost = span.instruction, span.cost
            if instruction not in ops:
                ops[instruction] = OpEstimate(
                    instruction, instruction.name, runs, cost.resource, cost.seconds, cost
                )
            if span.lane == "tensorcore":
                ops[instruction].seconds = span.seconds
            elif span.lane == "wait":
                ops[instruction].exposed_seconds += runs * span.seconds
        for instruction, cost in played.notes:
            assumptions.update(dict.fromkeys(cost.assumptions))
            if cost.unmodelled:
                unmodelled.append(Unmodelled(name_of(instruction), cost.unmodelled))
    caveats = confidence.caveats(list(ops.values()), machine, timeline.seconds)
    return Estimate(
        step_seconds=timeline.seconds,
        stage=stages.stage(module),
        machine=machine,
        module=module,
        timeline=timeline,
        ops=tuple(ops.values()),
        assumptions=(*assumptions, *caveats),
        unmodelled=tuple(dict.fromkeys(unmodelled)),
    )


def _runs(entry: Timeline) -> dict[Timeline, int]:
    """How often each computation that runs at all does so in one step."""
    callees_first: dict[Timeline, None] = {}

    def visit(timeline: Timeline) -> None:
        for span in timeline.spans:
            if span.body and span.body not in callees_first:
                visit(span.body)
        callees_first[timeline] = None

    visit(entry)
    runs = Counter({entry: 1})
    for timeline in reversed(callees_first):
        for span in timeline.spans:
            if span.body:
                runs[span.body] += runs[timeline] * span.repeats
    return {timeline: count for timeline, count in runs.items() if count}
