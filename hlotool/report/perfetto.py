"""An estimate as a trace in the Trace Event format, which Perfetto opens.

A loop shows its first trips and its last. One slice for each resource stands for the trips between,
so that the file doesn't grow with trip counts and each track still adds up to its true total.
"""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Instruction
from hlotool.hlo.sources import source_location
from hlotool.report.text import LANE_TITLES, RESOURCE_TITLES, printable
from hlotool.tools.analyze.breakdowns.drawing import Bar, Nest, Sheet, sheets

SCHEMA = 1
_TRIPS_SHOWN = 4
_MOST_SLICES = 200_000
_LONGEST_SCOPE = 100
_PROCESS = 1
_Rows = dict[str, int]


def estimate_trace(estimate: Estimate) -> str:
    trace = _Trace(estimate)
    trace.add(sheets(estimate)[-1], 0.0, dict.fromkeys(LANE_TITLES, 0))
    about = {
        "schema": SCHEMA,
        "machine": printable(str(estimate.machine)),
        "step_seconds": estimate.step_seconds,
        "assumptions": [printable(text) for text in estimate.assumptions],
        "unmodelled": [printable(f"{item.name}: {item.reason}") for item in estimate.unmodelled],
    }
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in trace.events())
    return f'{{"traceEvents":[\n{events}\n],"displayTimeUnit":"ns","otherData":{json.dumps(about)}}}\n'


class _Trace:
    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate
        self._scopes = estimate.scopes
        self._tracks: dict[tuple[str, int], list[tuple[float, float, dict[str, Any]]]] = defaultdict(list)
        self._hbm: list[tuple[float, int]] = []
        self._origins: dict[Instruction, dict[str, Any]] = {}

    def add(self, sheet: Sheet, start: float, rows: _Rows) -> None:
        for bar in sheet.bars:
            span = bar.span
            track = self._tracks[span.lane, rows[span.lane] + bar.row]
            track.append((start + span.start, span.seconds, self._op(bar)))
        nested = {nest.span.start for nest in sheet.nests}
        self._hbm += [(start + time, size) for time, size in sheet.hbm if time not in nested]
        for nest in sheet.nests:
            self._nest(nest, start + nest.span.start, rows)
            end = nest.span.start + nest.span.seconds
            after = next((size for time, size in reversed(sheet.hbm) if time <= end), 0)
            self._hbm.append((start + end, after))

    def _nest(self, nest: Nest, start: float, rows: _Rows) -> None:
        trips = nest.span.repeats
        period = nest.span.seconds / trips
        inner = {lane: row + nest.first_rows[lane] for lane, row in rows.items()}
        trip = 0
        while trip < trips:
            # Loops within loops multiply, so the whole trace has a limit too.
            is_full = sum(map(len, self._tracks.values())) > _MOST_SLICES
            is_shown = not is_full and (trips <= _TRIPS_SHOWN or trip < _TRIPS_SHOWN - 2 or trip == trips - 1)
            last_shown = 0 if is_full else 1
            count = 1 if is_shown else trips - trip - last_shown
            which = f"trip {trip + 1:,}" if count == 1 else f"trips {trip + 1:,} to {trip + count:,}"
            name = printable(f"{nest.label}, {which} of {trips:,}" if trips > 1 else nest.label)
            event = {"name": name, "cat": "control", "args": {"trips": count}}
            self._tracks["control", rows["control"]].append((start + trip * period, count * period, event))
            if is_shown:
                self.add(nest.body, start + trip * period, inner)
            else:
                self._fold(nest.body, start + trip * period, inner, count)
            trip += count

    def _fold(self, body: Sheet, start: float, rows: _Rows, trips: int) -> None:
        ends: dict[object, float] = defaultdict(lambda: start)
        for (lane, row, resource), seconds in body.busy.items():
            on_core = lane in ("tensorcore", "wait")  # these two take turns
            what = RESOURCE_TITLES.get(resource, resource) if on_core else "transfers"
            event = {"name": f"{what} in {trips:,} trips", "cat": resource, "args": {"folded_trips": trips}}
            turn = on_core or (lane, row)
            self._tracks[lane, rows[lane] + row].append((ends[turn], trips * seconds, event))
            ends[turn] += trips * seconds
        self._hbm.append((start, body.peak_bytes))

    def _op(self, bar: Bar) -> dict[str, Any]:
        instruction, cost = bar.span.instruction, bar.span.cost
        if instruction not in self._origins:
            scope = self._scopes.of(instruction)
            self._origins[instruction] = {
                "source": printable(str(source_location(instruction) or "")),
                "scope": printable("/".join(scope.path)[-_LONGEST_SCOPE:]),
                "phase": scope.phase,
                "matmul_flops": round(cost.matmul_flops),
                "hbm_bytes": round(cost.hbm_bytes),
            }
        name = printable(f"wait for {instruction.name}" if bar.span.lane == "wait" else instruction.name)
        return {"name": name, "cat": bar.resource, "args": self._origins[instruction]}

    def events(self) -> list[dict[str, Any]]:
        title = f"{self._estimate.module.name} on {self._estimate.machine}, modelled"
        events = [_about("process_name", 0, name=printable(title))]
        in_order = sorted(self._tracks, key=lambda track: (list(LANE_TITLES).index(track[0]), track[1]))
        for thread, (lane, row) in enumerate(in_order, start=_PROCESS + 1):
            name = f"{LANE_TITLES[lane]} ({row + 1})" if row else LANE_TITLES[lane]
            events.append(_about("thread_name", thread, name=name))
            events.append(_about("thread_sort_index", thread, sort_index=thread))
            # In whole nanoseconds, as Perfetto counts: it drops a slice that overlaps another by even one.
            end = 0
            for start, seconds, event in sorted(self._tracks[lane, row], key=lambda item: item[0]):
                begin = max(round(start * 1e9), end)
                end = max(round((start + seconds) * 1e9), begin)
                times = {"ts": begin / 1000, "dur": (end - begin) / 1000}
                events.append({"ph": "X", "pid": _PROCESS, "tid": thread, **times, **event})
        for time, size in sorted(self._hbm, key=lambda step: step[0]):
            at = round(time * 1e9) / 1000
            events.append({"ph": "C", "pid": _PROCESS, "ts": at, "name": "HBM", "args": {"bytes": size}})
        return events


def _about(what: str, thread: int, **args: object) -> dict[str, Any]:
    return {"ph": "M", "pid": _PROCESS, "tid": thread, "name": what, "args": args}
