"""The difference between two dumps on one screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from hlotool.report.terminal import heading, render
from hlotool.report.text import printable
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
    parts = [*_totals(diff), *(_changes(diff, top) if diff.changes else _no_change(diff)), *_notes(diff)]
    return render(parts, width=width, colour=colour)


def _signed(delta: float, text: Callable[[float], str] = seconds_text) -> Text:
    delta = round(delta, 13)  # what is left of equal sums that were added in another order
    return Text(f"{'+' * (delta > 0)}{text(delta)}", style="red" if delta > 0 else "green" if delta else "")


def _totals(diff: Diff) -> Iterator[RenderableType]:
    for label, side in (("Before", diff.before), ("After ", diff.after)):
        yield Text(
            printable(f"{label}  {side.module.name[:40]}, {side.stage}, on {side.machine}"), style="bold"
        )
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column()
    for title in ("before", "after", "change", ""):
        table.add_column(title, justify="right", no_wrap=True)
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
    for label, side in (("Before", diff.before), ("After", diff.after)):
        if not side.fits_hbm:
            yield Text(f"{label}, it DOES NOT FIT in {bytes_text(side.machine.hbm_bytes)}.", style="bold red")


def _no_change(diff: Diff) -> Iterator[RenderableType]:
    yield heading(f"No op changed ({diff.unchanged_ops:,} matched).")


def _changes(diff: Diff, top: int | None) -> Iterator[RenderableType]:
    families = Table.grid(padding=(0, 2))
    families.add_column(justify="right")
    for family, delta in list(diff.by_family.items())[:_FAMILIES]:
        if abs(delta) > _ROUNDING * diff.before.step_seconds:
            families.add_row(_signed(delta), printable(family))
    if families.rows:
        yield heading("By kind of op")
        yield families
    counts = [f"{count:,} {kind}" for kind, count in Counter(c.kind for c in diff.changes).most_common()]
    yield heading(f"Ops: {', '.join(counts)}, {diff.unchanged_ops:,} the same")
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for change in diff.changes[:top]:
        table.add_row(_signed(change.delta_seconds), change.kind, _description(change))
    if rest := diff.changes[len(table.rows) :]:
        delta = sum(change.delta_seconds for change in rest)
        table.add_row(_signed(delta), "", f"{len(rest):,} more: see them with --top 0")
    yield table


def _description(change: Change) -> Text:
    sides = [
        ops[0].name[:40] + f" and {len(ops) - 1} more" * (len(ops) > 1)
        for ops in (change.before, change.after)
        if ops
    ]
    phase = f"{change.phase} " * (change.phase != "other")
    where = f" at {change.source}" if change.source else ""
    title = Text(printable(f"{phase}{change.family}{where}"))
    names = " -> ".join(dict.fromkeys(sides))
    return Text.assemble(title, (f" ({printable(names)})\n", "dim"), printable("; ".join(change.details)))


def _notes(diff: Diff) -> Iterator[RenderableType]:
    if notes := diff.notes:
        table = Table.grid(padding=(0, 1))
        for note in notes:
            table.add_row("-", printable(note))
        yield heading("Notes")
        yield table
