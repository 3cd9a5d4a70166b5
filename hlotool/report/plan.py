"""A plan on one screen, which ends with what to launch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby

from rich.text import Text

from hlotool.report.frontier import frontier_plot
from hlotool.report.parts import (
    Parts,
    bullets,
    figure_column,
    grid,
    heading,
    label_column,
    prose_column,
    render,
    titled_table,
)
from hlotool.report.text import first_few, printable, run_text
from hlotool.tools.plan.ranking import figures_of
from hlotool.tools.plan.results import ROWS, Entry, Plan, Ranking
from hlotool.units import bytes_text, count_text, dollars_text, seconds_text

DROPPED_TITLES = {
    "too-slow": "Over the limit on latency",
    "too-large": "Don't fit in HBM",
    "skipped": "Skipped",
    "refused": "Refused",
    "failed": "Failed",
    "timed-out": "Timed out",
}
_MOST_DROPPED = 4
_MOST_NOTES = 8
_MOST_SIDE_BY_SIDE = 3


def plan_text(
    plan: Plan, *, full: bool = False, frontier: bool = False, width: int = 120, colour: bool = False
) -> str:
    """With `full`, no list is cut short. A limit on latency brings the frontier too."""
    parts = [*_summary(plan)]
    for ranking in plan.rankings:
        parts += _ranking(ranking, plan, full)
        if plan.has_tokens and (frontier or ranking.max_latency):
            parts += frontier_plot(ranking, partial(entry_name, plan=plan, hidden=plan.each))
    parts += [*_dropped(plan, full), *bullets("Notes", plan.notes, None if full else _MOST_NOTES)]
    text = render(parts, width=width, colour=colour)
    for ranking in plan.rankings:
        if ranking.best and ranking.best.launch:
            title = f"To launch {entry_name(ranking.best, plan)}"
            # The command stays on one line, to be copied.
            text += f"{render([heading(title)], width=width, colour=colour)}{ranking.best.launch}\n"
    return text


def _summary(plan: Plan) -> Parts:
    count, machines = len(plan.ranked) + len(plan.dropped), plan.machines
    where = (
        f"{machines[0]}, {machines[0].devices} devices" if len(machines) == 1 else f"{len(machines)} slices"
    )
    fixed = "".join(f" {name}={label}" for name, label in plan.fixed_choices.items())
    title = f"{where}{',' if fixed else ''}{fixed}: {len(plan.ranked)} of {count} candidates ranked"
    yield Text(printable(f"{title} by {plan.rank_by}"), style="bold")
    if not any(ranking.fitting for ranking in plan.rankings):
        yield Text("No candidate can run.", style="bold red")
        return
    for start in range(0, len(plan.rankings), _MOST_SIDE_BY_SIDE):
        columns = [verdict(ranking, plan) for ranking in plan.rankings[start : start + _MOST_SIDE_BY_SIDE]]
        table = grid(label_column(), *(prose_column() for _ in columns))
        for label in columns[0]:
            if any(cells := [printable(column[label]) for column in columns]):
                style = {"": "bold", "Best": "bold cyan"}.get(label, "")
                table.add_row(label, *(Text(cell, style=style) for cell in cells))
        yield table


def verdict(ranking: Ranking, plan: Plan) -> dict[str, str]:
    best, complete = ranking.best, ranking.best_complete
    nobody = "none keeps to the limit on latency" if ranking.fitting else "none can run"
    return {
        "": ranking.group,
        "Best": entry_name(best, plan, plan.each) if best else nobody,
        "It takes": _pace(best) if best else "",
        "Best complete": entry_name(complete, plan, plan.each) if complete and complete is not best else "",
        "Its mesh": best.mesh_call if best and not plan.is_command else "",
        "Tokens a step": f"{count_text(best.tokens)}, from {best.tokens_from}"
        if best and best.tokens_from
        else "",
        "The run": run_text(best) if best else "",
        "Largest to fit": _largest(ranking, plan),
        "Too close": _ties(best) if best and best.tied_with else "",
    }


def _largest(ranking: Ranking, plan: Plan) -> str:
    if not ((largest := ranking.largest) and ranking.sizes_differ):
        return ""
    text = (
        "the same" if largest is ranking.best else f"{entry_name(largest, plan, plan.each)}: {_pace(largest)}"
    )
    return f"{text}; nothing larger was tried" if ranking.larger_may_fit else text


def _pace(entry: Entry) -> str:
    figures = figures_of(entry)
    doubt = " (may not fit)" if figures.fit(entry.machine) == "close" else ""
    words = [f"{seconds_text(figures.step_seconds)} a step", bytes_text(figures.peak_hbm_bytes) + doubt]
    if entry.tokens_per_second:
        words.append(f"{count_text(entry.tokens_per_second)} tokens/s")
        words[-1] += f" ({count_text(entry.tokens_per_second_per_chip or 0)} a chip)"
    if entry.dollars_per_million_tokens:
        words.append(f"${dollars_text(entry.dollars_per_million_tokens)} a million")
    return ", ".join(words)


def _ties(best: Entry) -> str:
    others = _runs(best.tied_with) + (" is" if len(best.tied_with) == 1 else " are")
    return f"{others} closer to it than the model's error"


def _ranking(ranking: Ranking, plan: Plan, full: bool) -> Parts:
    if not ranking.ranked:
        return
    shown = ranking.ranked if full else ranking.ranked[:ROWS]
    figures: dict[str, tuple[Callable[[Entry], float | None], Callable[[float], str]]] = {
        "tokens/s": (lambda entry: entry.tokens_per_second, count_text),
        "$/Mtok": (lambda entry: entry.dollars_per_million_tokens, dollars_text),
        "days": (lambda entry: entry.run_days, count_text),
        "MFU": (lambda entry: figures_of(entry).mfu, "{:.1%}".format),
        "step": (lambda entry: figures_of(entry).step_seconds, seconds_text),
        "HBM": (lambda entry: figures_of(entry).peak_hbm_bytes, bytes_text),
    }
    figures = {title: pair for title, pair in figures.items() if any(map(pair[0], shown))}
    unit = "token" if plan.has_tokens and plan.rank_by != "latency" else "step"
    remarks = prose_column("ties", max_width=14), prose_column(f"Where a {unit} loses time to the best")
    table = titled_table(
        figure_column("#"), prose_column("Candidate"), *map(figure_column, figures), *remarks
    )
    for entry in shown:
        cells = [text(value) if (value := read(entry)) else "-" for read, text in figures.values()]
        name = entry_name(entry, plan, plan.each)
        table.add_row(str(entry.rank), name, *cells, _runs(entry.tied_with), printable(entry.reason))
    yield heading(printable(ranking.group)) if ranking.group else Text()
    yield table
    if len(shown) < len(ranking.ranked):
        yield f"{len(ranking.ranked) - len(shown)} more: see them with --all."


def _dropped(plan: Plan, full: bool) -> Parts:
    for status, title in DROPPED_TITLES.items():
        entries = [entry for entry in plan.dropped if entry.status == status]
        names: dict[str, list[str]] = {}
        for entry in entries:
            names.setdefault(entry.reason, []).append(entry_name(entry, plan))
        table = grid(prose_column(), prose_column())
        for reason, found in list(names.items())[: None if full else _MOST_DROPPED]:
            table.add_row("\n".join(found) if full else first_few(found), printable(reason))
        if entries:
            yield heading(f"{title} ({len(entries)})")
            yield table
        if table.row_count < len(names):
            yield "See the rest with --all."


def _runs(ranks: tuple[int, ...]) -> str:
    """As in 1,3-6."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def entry_name(entry: Entry, plan: Plan, hidden: tuple[str, ...] = ()) -> str:
    marks = "".join(f" ({mark})" for mark in entry.marks)
    return printable(entry.candidate.name([*plan.fixed_choices, *hidden])) + marks
