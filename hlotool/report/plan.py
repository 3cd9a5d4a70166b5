"""A ranking of layouts on one screen."""

from __future__ import annotations

from itertools import groupby

from rich.text import Text

from hlotool.report.parts import (
    Parts,
    bullets,
    figure_column,
    grid,
    heading,
    prose_column,
    render,
    titled_table,
)
from hlotool.report.text import first_few, printable
from hlotool.tools.plan.results import Entry, Plan
from hlotool.units import bytes_text, seconds_text

_DROPPED = {
    "too-large": "Don't fit in HBM",
    "refused": "Refused",
    "failed": "Failed",
    "timed-out": "Timed out",
}
_MOST_RANKED = 12
_MOST_DROPPED = 4


def plan_text(plan: Plan, *, full: bool = False, width: int = 120, colour: bool = False) -> str:
    """With `full`, no list is cut short."""
    parts = [*_summary(plan), *_ranking(plan, full), *_dropped(plan, full), *_notes(plan)]
    return render(parts, width=width, colour=colour)


def _summary(plan: Plan) -> Parts:
    machine, count = plan.machine, len(plan.ranked) + len(plan.dropped)
    fixed = "".join(f" {name}={label}" for name, label in plan.fixed_choices.items())
    title = f"{machine}, {machine.devices} devices{',' if fixed else ''}{fixed}"
    yield Text(printable(f"{title}: {len(plan.ranked)} of {count} candidates ranked"), style="bold")
    if plan.best is None:
        yield Text("No candidate can run.", style="bold red")
        return
    table = grid()
    table.add_row("Best", Text(_name(plan.best, plan), style="bold cyan"))
    table.add_row("Its mesh", printable(_mesh_call(plan.best, plan)))
    if plan.best.tied_with:
        others = _runs(plan.best.tied_with) + (" is" if len(plan.best.tied_with) == 1 else " are")
        compiled = plan.best.figures and plan.best.figures.stage == "compiled"
        remedy = "Only the hardware can settle it." if compiled else "--compile N narrows it."
        table.add_row("Too close", f"{others} closer to it than the model's error. {remedy}")
    yield table


def _mesh_call(entry: Entry, plan: Plan) -> str:
    """`jax.make_mesh` refuses several slices, and axes that don't follow the torus's."""
    candidate = entry.candidate
    within = candidate.placed_on(plan.machine).mesh
    if plan.machine.slices == 1:
        devices = f"create_device_mesh({within}"
    else:
        across = tuple(candidate.across_slices.get(axis, 1) for axis in candidate.mesh)
        devices = f"create_hybrid_device_mesh({within}, {across}"
    return f"Mesh(mesh_utils.{devices}, allow_split_physical_axes=True), {tuple(candidate.mesh)})"


def _ranking(plan: Plan, full: bool) -> Parts:
    if not plan.ranked:
        return
    shown = plan.ranked if full else plan.ranked[:_MOST_RANKED]
    figures = map(figure_column, ("tokens/s", "step", "HBM"))
    remarks = prose_column("ties", max_width=14), prose_column("Where a token loses time to the best")
    table = titled_table(figure_column("#"), prose_column("Candidate"), *figures, *remarks)
    for entry in shown:
        assert entry.figures is not None and entry.tokens_per_second is not None
        rate = entry.tokens_per_second
        table.add_row(
            str(entry.rank),
            _name(entry, plan) + (" (compiled)" if entry.figures.stage == "compiled" else ""),
            f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}",
            seconds_text(entry.figures.step_seconds),
            bytes_text(entry.figures.peak_hbm_bytes),
            _runs(entry.tied_with),
            printable(entry.reason),
        )
    yield Text()
    yield table
    if len(shown) < len(plan.ranked):
        yield f"{len(plan.ranked) - len(shown)} more: see them with --all."


def _dropped(plan: Plan, full: bool) -> Parts:
    for status, title in _DROPPED.items():
        entries = [entry for entry in plan.dropped if entry.status == status]
        names: dict[str, list[str]] = {}
        for entry in entries:
            names.setdefault(entry.reason, []).append(_name(entry, plan))
        table = grid()
        for reason, found in list(names.items())[: None if full else _MOST_DROPPED]:
            table.add_row("\n".join(found) if full else first_few(found), printable(reason))
        if entries:
            yield heading(f"{title} ({len(entries)})")
            yield table
        if table.row_count < len(names):
            yield "See the rest with --all."


def _notes(plan: Plan) -> Parts:
    notes = list(plan.notes)
    if any("(dcn)" in str(e.candidate) or "(chip)" in str(e.candidate) for e in plan.ranked + plan.dropped):
        notes.insert(0, "An axis marked (dcn) crosses slices. One marked (chip) joins a chip's two devices.")
    return bullets("Notes", notes)


def _runs(ranks: tuple[int, ...]) -> str:
    """As in 1,3-6."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _name(entry: Entry, plan: Plan) -> str:
    return printable(entry.candidate.name(plan.fixed_choices))
