"""What to know before acting on a ranking."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlotool.tools.plan.goal import Goal
from hlotool.tools.plan.ranking import cost, figures_of
from hlotool.tools.plan.results import Entry
from hlotool.units import seconds_text


def notes(ranked: Sequence[Entry], dropped: Sequence[Entry], goal: Goal) -> Iterator[str]:
    for machine in goal.machines.values():
        yield from machine.assumptions
    if any(mark in str(e.candidate) for e in (*ranked, *dropped) for mark in ("(dcn)", "(chip)")):
        yield "An axis marked (dcn) crosses slices. One marked (chip) joins a chip's two devices."
    if not ranked:
        return
    if not any(entry.tokens for entry in ranked):
        yield "No input of the step looks like tokens, so all steps are taken to do as much: see --tokens."
    winners = [entry for entry in ranked if entry.rank == 1]
    for best in winners:
        yield from _doubts(best, [entry for entry in dropped if entry.group == best.group], goal)
    if lost := sum(entry.status in ("failed", "timed-out") for entry in dropped):
        yield f"{lost} failed or timed out, and might have won. The next search tries them again."
    for reason in (reason for entry in ranked for reason in figures_of(entry).unmodelled):
        yield f"A time marked (incomplete) leaves out what is not modelled, and may be far longer: {reason}"
    for best in winners:
        yield from figures_of(best).assumptions
    if any(figures_of(entry).stage != "compiled" for entry in ranked):
        yield "The TPU compiler's work is predicted. With libtpu, --compile N times the best N as compiled."


def _doubts(best: Entry, dropped: Sequence[Entry], goal: Goal) -> Iterator[str]:
    close = [
        e for e in dropped if e.status == "too-large" and e.figures and e.figures.fit(e.machine) == "close"
    ]
    in_time = [entry for entry in close if figures_of(entry).step_seconds <= goal.limit(entry.candidate)]
    nearest = min(in_time, key=lambda entry: cost(entry, goal), default=None)
    if nearest and cost(nearest, goal) < cost(best, goal):
        yield f"{nearest.candidate} would be better, and misses HBM by less than the error. It may fit."
    figures = figures_of(best)
    if figures.fit(best.machine) == "close":
        yield f"{best.candidate} is close to filling HBM: check it with a short run."
    if (longest := figures.step_seconds_range[1]) > goal.limit(best.candidate):
        yield f"{best.candidate} may miss the limit on latency: its range ends at {seconds_text(longest)}."
