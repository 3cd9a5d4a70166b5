"""Boils a profile's events down to a time for each instruction of each program."""

from __future__ import annotations

import bisect
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hlotool.hlo import opcodes
from hlotool.inputs import events
from hlotool.inputs.events import Core, Counts, Event, Profile

_OPCODE = re.compile(r"[\])}] ([a-z][a-z0-9\-]*)\(")
_UNNAMED_PROGRAM = "unnamed"


@dataclass(frozen=True, slots=True)
class MeasuredOp:
    name: str
    opcode: str
    text: str
    runs: int  # in one run of the program
    seconds: float  # the median of one run of the op
    span_seconds: float | None  # for the start of a transfer, until its end was seen
    counts: Counts


@dataclass(frozen=True, slots=True)
class MeasuredProgram:
    label: str  # as the profile has it: the module's name, then its fingerprint in brackets
    runs: int
    seconds: float | None
    ops: list[MeasuredOp]

    @property
    def name(self) -> str:
        return re.sub(r"\(\d+\)$", "", self.label)

    @property
    def op_seconds(self) -> float:
        return sum(op.runs * op.seconds for op in self.ops)


@dataclass(slots=True)
class _Samples:
    """Durations in picoseconds, apart for a megacore chip's two cores."""

    by_side: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    def seconds(self) -> float | None:
        """The cores of a chip work on an op together, so the chip takes as long as the slower."""
        medians = [statistics.median(durations) for durations in self.by_side.values()]
        return max(medians) * 1e-12 if medians else None


@dataclass(slots=True)
class _Tally:
    whole: _Samples = field(default_factory=_Samples)
    ops: dict[str, _Samples] = field(default_factory=lambda: defaultdict(_Samples))
    spans: dict[str, _Samples] = field(default_factory=lambda: defaultdict(_Samples))
    latest: dict[str, Event] = field(default_factory=dict)
    counts: dict[tuple[int, int], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


def measure(profile: Profile, *, megacore: bool) -> list[MeasuredProgram]:
    """Medians over all runs and all devices, for each program that has ops."""
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    for index, core in enumerate(profile.cores):
        _count(core, index, core.number % 2 if megacore else 0, tallies)
    programs = (_program(label, tally) for label, tally in tallies.items() if tally.ops)
    return [program for program in programs if program.ops]


def _count(core: Core, index: int, side: int, tallies: dict[str, _Tally]) -> None:
    runs = sorted(core.lines.get(events.PROGRAMS_LINE, []))
    starts = [run.start_ps for run in runs]
    for run in runs:
        tallies[run.name].whole.by_side[side].append(run.duration_ps)

    def run_of(event: Event) -> tuple[int, _Tally]:
        number = bisect.bisect_right(starts, event.start_ps) - 1
        inside = number >= 0 and event.start_ps <= starts[number] + runs[number].duration_ps
        return (number, tallies[runs[number].name]) if inside else (-1, tallies[_UNNAMED_PROGRAM])

    for event in core.lines.get(events.OPS_LINE, []):
        number, tally = run_of(event)
        tally.ops[event.name].by_side[side].append(event.duration_ps)
        tally.latest[event.name] = event
        tally.counts[index, number][event.name] += 1
    for event in core.lines.get(events.ASYNC_LINE, []):
        run_of(event)[1].spans[event.name].by_side[side].append(event.duration_ps)


def _program(label: str, tally: _Tally) -> MeasuredProgram:
    counts: dict[str, list[int]] = defaultdict(list)
    for run in tally.counts.values():
        for name, count in run.items():
            counts[name].append(count)
    ops = [
        # The higher median, since a profile can start or stop in the middle of a run.
        MeasuredOp(
            name,
            opcode,
            event.text,
            statistics.median_high(counts[name]),
            seconds,
            tally.spans[name].seconds(),
            event.counts,
        )
        for name, event in tally.latest.items()
        # The events of control flow span those of the instructions that it runs.
        if (opcode := _opcode(name, event.text)) not in opcodes.CONTROL_FLOW
        and (seconds := tally.ops[name].seconds()) is not None
    ]
    runs = max(Counter(core for core, _ in tally.counts).values())
    return MeasuredProgram(label, runs, tally.whole.seconds(), ops)


def _opcode(name: str, text: str) -> str:
    match = _OPCODE.search(text)
    return match[1] if match else name.partition(".")[0]
