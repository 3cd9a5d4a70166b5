"""A timeline laid out for drawing: rows in which nothing overlaps, and HBM in use over time.

Loops stay nested, so nothing here grows with a trip count.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from hlotool.costmodel.estimate import Estimate
from hlotool.costmodel.timeline import Span, Timeline

_LANES = ("control", "tensorcore", "wait", "ici", "dcn", "sparsecore", "dma", "pcie")
_ROUNDING = 1e-12


@dataclass(frozen=True, slots=True)
class Bar:
    span: Span
    row: int
    resource: str
    """What limits the op, or what is waited for."""


@dataclass(frozen=True, slots=True)
class Nest:
    """A loop, call or branch."""

    span: Span
    body: Sheet
    label: str
    first_rows: dict[str, int]
    """Where the body's rows begin in each lane: below any transfer that is under way around it."""


@dataclass(eq=False)
class Sheet:
    """One run of a computation."""

    seconds: float
    bars: list[Bar] = field(default_factory=list)
    nests: list[Nest] = field(default_factory=list)
    busy: dict[tuple[str, int, str], float] = field(default_factory=lambda: defaultdict(float))
    """Seconds by lane, row and resource, with all that is nested: what stands for trips too small to draw."""
    rows: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    hbm: list[tuple[float, int]] = field(default_factory=list)
    """From each time on, the bytes in use. Within a nest, its body knows better."""
    peak_bytes: int = 0


def sheets(estimate: Estimate) -> list[Sheet]:
    """Each computation that takes time, after those that it calls: the entry is the last."""
    done: dict[Timeline, Sheet] = {}

    def lay_out(timeline: Timeline) -> Sheet:
        if timeline not in done:
            sheet = Sheet(timeline.seconds, _bars(timeline))
            for bar in sheet.bars:
                sheet.busy[bar.span.lane, bar.row, bar.resource] += bar.span.seconds
                sheet.rows[bar.span.lane] = max(sheet.rows[bar.span.lane], bar.row + 1)
            transfers = [bar for bar in sheet.bars if bar.span.lane not in ("tensorcore", "wait")]
            for span in timeline.spans:
                if span.body and span.repeats and span.body.seconds:
                    _nest(sheet, span, lay_out(span.body), transfers)
            in_use = estimate.memory.profile.get(timeline.computation, ())
            sheet.hbm, sheet.peak_bytes = _hbm(timeline, in_use), max(in_use, default=0)
            done[timeline] = sheet
        return done[timeline]

    lay_out(estimate.timeline)
    return list(done.values())


def _bars(timeline: Timeline) -> list[Bar]:
    bars = []
    row_ends: dict[str, list[float]] = defaultdict(list)
    for span in sorted((s for s in timeline.spans if s.lane != "control"), key=lambda s: s.start):
        ends, start = row_ends[span.lane], span.start + _ROUNDING * timeline.seconds
        row = next((row for row, end in enumerate(ends) if end <= start), len(ends))
        ends[row : row + 1] = [span.start + span.seconds]
        transfer = span.cost.transfer if span.lane != "tensorcore" else None
        bars.append(Bar(span, row, transfer.resource if transfer else span.cost.resource))
    return bars


def _nest(sheet: Sheet, span: Span, body: Sheet, transfers: list[Bar]) -> None:
    first_rows = dict.fromkeys(_LANES, 0) | {"control": 1}
    margin = _ROUNDING * sheet.seconds
    for bar in transfers:
        other = bar.span
        end = min(other.start + other.seconds, span.start + span.seconds)
        if end - max(other.start, span.start) > margin:
            first_rows[other.lane] = max(first_rows[other.lane], bar.row + 1)
    caller = span.instruction
    is_condition = caller.opcode == "while" and span.body and span.body.computation is caller.callees[0]
    label = f"{caller.name} (condition)" if is_condition else caller.name
    sheet.nests.append(Nest(span, body, label, first_rows))
    for (lane, row, resource), seconds in body.busy.items():
        sheet.busy[lane, first_rows[lane] + row, resource] += span.repeats * seconds
    for lane, rows in ({"control": 0} | body.rows).items():
        sheet.rows[lane] = max(sheet.rows[lane], first_rows[lane] + rows)


def _hbm(timeline: Timeline, in_use: tuple[int, ...]) -> list[tuple[float, int]]:
    """Instructions that take no time keep their highest figure, so that no peak is lost."""
    stretches: dict[object, tuple[float, float]] = {}
    for span in timeline.spans:
        if span.lane in ("tensorcore", "control"):
            start = stretches.get(span.instruction, (span.start,))[0]
            stretches[span.instruction] = start, span.start + span.seconds
    steps: list[tuple[float, int]] = []
    now, between = 0.0, False
    for instruction, size in zip(timeline.computation.instructions, in_use, strict=False):
        if instruction in stretches:
            start, now = stretches[instruction]
            steps.append((start, size))
        elif between:
            steps[-1] = now, max(size, steps[-1][1])
        else:
            steps.append((now, size))
        between = instruction not in stretches
    return [step for index, step in enumerate(steps) if not index or step[1] != steps[index - 1][1]]
