"""The table of `hlotool whatif`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from hlotool.report.terminal import heading, render
from hlotool.report.text import printable
from hlotool.tools.whatif import Alternative, TileAdvice, WhatIf
from hlotool.units import bytes_text, seconds_text

_MOST_NOTES = 4
_FEWEST_DOLLARS = 0.001  # a step that costs less is priced by the million
_WITHIN_ERROR = "~ is within the model's error of the baseline: only a run can tell the two apart."
_RETIMED = (
    "* re-times fusions and an order that were compiled for something else. To check it, compile anew "
    "(hlotool dump --stage compiled, with that option) and analyze that."
)


def whatif_text(result: WhatIf, *, width: int = 100, colour: bool = False, full: bool = False) -> str:
    """With `full`, every row's flags and every assumption."""
    low, high = map(seconds_text, result.step_seconds_range)
    title = Text(
        printable(f"{result.machine}: one change at a time. The baseline is likely {low} to {high}.")
    )
    title.stylize("bold")
    parts = [title, *_table(result), *_best(result), *_tiles(result.tiles)]
    if full:
        parts += _bullets("What each takes", (_how(row) for row in result.alternatives if not row.refused))
    notes = list(result.assumptions)
    if not full and len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES - 1 :] = [f"{len(notes) - _MOST_NOTES + 1} more: see them with --all."]
    return render([*parts, *_bullets("Assumed", notes)], width=width, colour=colour)


def _table(result: WhatIf) -> Iterator[RenderableType]:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in ("", "option"):
        table.add_column(title, no_wrap=True, max_width=24)
    is_cheap = 0 < (result.baseline.dollars_per_step or 0) < _FEWEST_DOLLARS
    for title in ("step", "change", "fits", "$/M steps" if is_cheap else "$/step"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("", overflow="fold")
    axis = None
    for row in (result.baseline, *result.alternatives):
        names = "" if row.axis == axis else row.axis, printable(row.name)
        axis = row.axis
        if row.step_seconds is None:
            table.add_row(*names, "-", "", "", "", printable(row.refused or ""), style="dim")
            continue
        marks = "~" * row.within_error + "*" * row.retimed
        change = "" if row is result.baseline else f"{_change(row.change)}{marks:<2}"
        fits = Text("yes") if row.fits else Text("NO", style="bold red")
        price = _dollars(row, 1_000_000 if is_cheap else 1)
        table.add_row(*names, seconds_text(row.step_seconds), change, fits, price, _remarks(row))
    yield table
    if any(row.within_error for row in result.alternatives):
        yield Text(_WITHIN_ERROR)
    if any(row.retimed for row in result.alternatives):
        yield Text(_RETIMED)


def _change(change: float | None) -> str:
    return f"{change or 0:+.1%}".replace("-0.0%", "+0.0%") if abs(change or 0) < 1 else f"{change:+.0%}"


def _dollars(row: Alternative, steps: int) -> str:
    dollars = row.dollars_per_step and row.dollars_per_step * steps
    return "-" if dollars is None else f"{dollars:,.2f}" if dollars >= 1 else f"{dollars:#.3g}"


def _remarks(row: Alternative) -> str:
    remarks = [row.misfit] if row.misfit else []
    if row.scaling_efficiency is not None:
        remarks.append(f"scales at {row.scaling_efficiency:.1%}")
    if row.like_for_like_change is not None:
        remarks.append(f"{_change(row.like_for_like_change)} like for like")
    return printable("; ".join([*remarks, *row.notes]))


def _best(result: WhatIf) -> Iterator[RenderableType]:
    winners: dict[Alternative, list[str]] = {}
    for title, row in (
        ("fastest", result.fastest),
        ("cheapest", result.cheapest),
        ("fastest on this machine", result.fastest_on_this_machine),
    ):
        if row and not (title.endswith("machine") and row is result.fastest):
            winners.setdefault(row, []).append(title)
    lines = []
    for row, titles in winners.items():
        start = " and ".join(titles).capitalize()
        if row is result.baseline:
            lines.append(f"{start}: as it is.")
        else:
            doubt = ", within the model's error" * row.within_error
            lines.append(f"{start}: {_how(row, f' (step {_change(row.change)}{doubt})')}")
    yield from _bullets("Best, of those that fit and compute the same", lines or ["Nothing here fits."])


def _how(row: Alternative, figures: str = "") -> str:
    name = f"a VMEM limit of {row.name}" if row.axis == "vmem" else row.name
    flags = f" Add to LIBTPU_INIT_ARGS: {' '.join(row.flags)}" if row.flags else ""
    return f"{name}{figures}. It needs {row.needs}.{flags}"


def _tiles(advice: tuple[TileAdvice, ...]) -> Iterator[RenderableType]:
    if not advice:
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Tiles to try first", no_wrap=True, max_width=22)
    for title in ("sizes", "now", "suggested", "VMEM", "gain"):
        table.add_column(title, overflow="fold")
    for each in advice:
        gain = seconds_text(each.gain_seconds) if each.gain_seconds else "-"
        table.add_row(
            printable(each.instruction_names[0]),
            f"{','.join(each.sizes)} {_sides(each.sizes)}",
            _sides(each.present) if each.present else "-",
            "keep" if each.suggested == each.present else _sides(each.suggested),
            bytes_text(each.vmem_bytes),
            "as a kernel" if each.kind == "matmul" else gain,
        )
    yield Text()
    yield table


def _sides(sizes: dict[str, int]) -> str:
    return ",".join(map(str, sizes.values()))


def _bullets(title: str, lines: Iterable[str]) -> Iterator[RenderableType]:
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column(overflow="fold")
    for line in lines:
        table.add_row("-", printable(line))
    if table.row_count:
        yield heading(title)
        yield table
