"""The difference between two dumps on one screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from rich.text import Text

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
from hlotool.report.text import first_few, printable
from hlotool.tools.diff import Change, Diff
from hlotool.units import bytes_text, flops_text, seconds_text

_TOTALS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("Step time", "step_seconds", seconds_text),
    ("Exposed collectives", "exposed_collective_seconds", seconds_text),
    ("Matmul work", "matmul_flops", flops_text),
    ("HBM traffic", "hbm_bytes", bytes_text),
    ("Peak HBM", "peak_hbm_bytes", bytes_text),
)
_ROUNDING = 1e-9
_FAMILIES = 6


def diff_text(diff: Diff, *, top: int | None = 10, width: int = 100, colour: bool = False) -> str:
    """`top` is the number of changes to list, or None for all."""
    changes = (
        _changes(diff, top) if diff.changes else [heading(f"No op changed ({diff.unchanged_ops:,} matched).")]
    )
    parts = [*_totals(diff), *changes, *bullets("Notes", diff.notes)]
    return render(parts, width=width, colour=colour)


def _signed(delta: float, text: Callable[[float], str] = seconds_text) -> Text:
    delta = round(delta, 13)  # what is left of equal sums that were added in another order
    if delta > 0:
        return Text(f"+{text(delta)}", style="red")
    return Text(text(delta), style="green" if delta else "")


def _totals(diff: Diff) -> Parts:
    for label, side in (("Before", diff.before), ("After ", diff.after)):
        yield Text(
            printable(f"{label}  {side.module.name[:40]}, {side.stage}, on {side.machine}"), style="bold"
        )
    table = titled_table("", *map(figure_column, ("before", "after", "change", "")))
    for label, key, text in _TOTALS:
        old, new = getattr(diff.before, key), getattr(diff.after, key)
        if abs(new - old) <= _ROUNDING * old:
            table.add_row(label, text(old), text(new), "none")
        else:
            table.add_row(
                label, text(old), text(new), _signed(new - old, text), f"{new / old - 1:+.1%}" if old else ""
            )
    yield Text()
    yield table
    delta, error = abs(diff.delta_seconds), diff.delta_error_seconds
    if delta > _ROUNDING * diff.before.step_seconds:
        doubt = ": only a run can tell the two apart" if delta <= error else ""
        yield Text(f"The change in time may be off by {seconds_text(error)}{doubt}.")
    for label, side in (("Before", diff.before), ("After", diff.after)):
        if not side.fits_hbm:
            yield Text(
                f"{label}, it DOES NOT FIT in {bytes_text(side.machine.usable_hbm_bytes)}.", style="bold red"
            )


def _changes(diff: Diff, top: int | None) -> Parts:
    families = grid(figure_column())
    for family, delta in list(diff.by_family.items())[:_FAMILIES]:
        if abs(delta) > _ROUNDING * diff.before.step_seconds:
            families.add_row(_signed(delta), printable(family))
    if families.rows:
        yield heading("By kind of op")
        yield families
    counts = [f"{count:,} {kind}" for kind, count in Counter(c.kind for c in diff.changes).most_common()]
    yield heading(f"Ops: {', '.join(counts)}, {diff.unchanged_ops:,} the same")
    table = grid(figure_column(), label_column(), prose_column())
    for change in diff.changes[:top]:
        table.add_row(_signed(change.delta_seconds), change.kind, _description(change))
    if rest := diff.changes[len(table.rows) :]:
        delta = sum(change.delta_seconds for change in rest)
        table.add_row(_signed(delta), "", f"{len(rest):,} more: see them with --top 0")
    yield table


def _description(change: Change) -> Text:
    sides = [first_few([op.name[:40] for op in ops]) for ops in (change.before, change.after) if ops]
    phase = "" if change.phase == "other" else f"{change.phase} "
    where = f" at {change.source}" if change.source else ""
    title = Text(printable(f"{phase}{change.family}{where}"))
    names = " -> ".join(dict.fromkeys(sides))
    return Text.assemble(title, (f" ({printable(names)})\n", "dim"), printable("; ".join(change.details)))
