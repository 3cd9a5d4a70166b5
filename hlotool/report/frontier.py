"""Latency against cost, as a plot in text."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence

from rich.text import Text

from hlotool.report.parts import Parts, figure_column, heading, prose_column, titled_table
from hlotool.tools.plan.results import Entry, Ranking
from hlotool.units import dollars_text, seconds_text

_ROWS, _COLUMNS = 10, 56
_MARKS = string.ascii_uppercase + string.ascii_lowercase


def frontier_plot(ranking: Ranking, name: Callable[[Entry], str]) -> Parts:
    if not ranking.frontier:
        return
    unit = "$/Mtok" if ranking.is_priced else "chip-s/Mtok"
    marks = {id(entry): _MARKS[min(n, len(_MARKS) - 1)] for n, entry in enumerate(ranking.frontier)}
    points = {id(entry): ranking.point(entry) for entry in ranking.fitting}
    limit = [ranking.max_latency] if ranking.max_latency else []
    times, costs = [x for x, _ in points.values()] + limit, [y for _, y in points.values()]
    cells = [[" "] * _COLUMNS for _ in range(_ROWS)]
    for row in cells if limit else ():
        row[_place(limit[0], times, _COLUMNS)] = ":"
    for key, (seconds, cost) in sorted(points.items(), key=lambda item: item[0] in marks):
        cells[_place(cost, costs, _ROWS)][_place(seconds, times, _COLUMNS)] = marks.get(key, ".")
    labels = {0: dollars_text(min(costs)), _ROWS - 1: dollars_text(max(costs))}
    margin, low, high = max(map(len, labels.values())), seconds_text(min(times)), seconds_text(max(times))
    key_text = "dots are beaten on both" + (", and colons mark the limit" if limit else "")
    yield heading(f"Frontier{ranking.group and ' of '}{ranking.group}: {unit} against the step's time")
    for number in reversed(range(_ROWS)):
        yield Text(f"{labels.get(number, ''):>{margin}} |{''.join(cells[number])}", no_wrap=True)
    yield Text(f"{'':>{margin}} +{'-' * _COLUMNS}", no_wrap=True)
    yield Text(f"{'':>{margin}}  {low}{high:>{_COLUMNS - len(low)}}", no_wrap=True)
    yield f"Both scales are logarithmic; {key_text}."
    table = titled_table("", prose_column("Candidate"), figure_column("step"), figure_column(unit))
    for entry in ranking.frontier:
        seconds, cost = points[id(entry)]
        table.add_row(marks[id(entry)], name(entry), seconds_text(seconds), dollars_text(cost))
    yield table


def _place(value: float, values: Sequence[float], count: int) -> int:
    span = math.log(max(values) / min(values))
    return round((count - 1) * math.log(value / min(values)) / span) if span else 0
