"""The table of `hlotool whatif`."""

from __future__ import annotations

from rich.text import Text

from hlotool.report.parts import (
    Parts,
    bullets,
    figure_column,
    label_column,
    prose_column,
    render,
    titled_table,
)
from hlotool.report.text import printable
from hlotool.tools.whatif import Alternative, TileAdvice, WhatIf
from hlotool.units import bytes_text, dollars_text, seconds_text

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
    title = f"{result.machine}: one change at a time. The baseline is likely {low} to {high}."
    parts = [Text(printable(title), style="bold"), *_table(result), *_best(result), *_tiles(result.tiles)]
    if full:
        parts += bullets("What each takes", [_how(row) for row in result.alternatives if not row.refused])
    parts += bullets("Assumed", result.assumptions, None if full else _MOST_NOTES)
    return render(parts, width=width, colour=colour)


def _table(result: WhatIf) -> Parts:
    is_cheap = 0 < (result.baseline.dollars_per_step or 0) < _FEWEST_DOLLARS
    figures = map(figure_column, ("step", "change", "fits", "$/M steps" if is_cheap else "$/step"))
    table = titled_table(label_column(), label_column("option", max_width=24), *figures, prose_column())
    axis = None
    for row in (result.baseline, *result.alternatives):
        names = "" if row.axis == axis else row.axis, printable(row.name)
        axis = row.axis
        if row.step_seconds is None:
            table.add_row(*names, "-", "", "", "", printable(row.refused or ""), style="dim")
            continue
        marks = ("~" if row.within_error else "") + ("*" if row.retimed else "")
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
    return "-" if dollars is None else dollars_text(dollars)


def _remarks(row: Alternative) -> str:
    remarks = [row.misfit] if row.misfit else []
    if row.scaling_efficiency is not None:
        remarks.append(f"scales at {row.scaling_efficiency:.1%}")
    if row.like_for_like_change is not None:
        remarks.append(f"{_change(row.like_for_like_change)} like for like")
    if row.change_as_written is not None:
        remarks.append(f"{_change(row.change_as_written)} as written")
    return printable("; ".join([*remarks, *row.notes]))


def _best(result: WhatIf) -> Parts:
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
            doubt = ", within the model's error" if row.within_error else ""
            lines.append(f"{start}: {_how(row, f' (step {_change(row.change)}{doubt})')}")
    yield from bullets("Best, of those that fit and compute the same", lines or ["Nothing here fits."])


def _how(row: Alternative, figures: str = "") -> str:
    name = f"a VMEM limit of {row.name}" if row.axis == "vmem" else row.name
    flags = f" Add to LIBTPU_INIT_ARGS: {' '.join(row.flags)}" if row.flags else ""
    return f"{name}{figures}. It needs {row.needs}.{flags}"


def _tiles(advice: tuple[TileAdvice, ...]) -> Parts:
    if not advice:
        return
    columns = map(prose_column, ("sizes", "now", "suggested", "VMEM", "gain"))
    table = titled_table(label_column("Tiles to try first", max_width=22), *columns)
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
