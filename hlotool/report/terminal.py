"""An estimate on one screen."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from hlotool.costmodel.estimate import Estimate
from hlotool.report.findings import findings_parts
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
from hlotool.report.text import RESOURCE_TITLES, first_few, printable, run_text
from hlotool.tools.analyze.breakdowns.totals import placed_ops, repeated_ops
from hlotool.tools.findings import Finding
from hlotool.tools.findings.places import unmodelled_sources
from hlotool.units import bytes_apart, bytes_text, count_text, counted, dollars_text, flops_text, seconds_text

_BAR_WIDTH = 30
_VERDICTS = {
    "fits": ("fits", ""),
    "close": ("CLOSE", "bold yellow"),
    "doesn't fit": ("DOES NOT FIT", "bold red"),
}
_SMALLEST_SHARE = 0.005
_NEGLIGIBLE_SHARE = 1e-5
_SOURCE_WIDTH = 28
_MOST_NOTES = 6
_MOST_NAMES = 3
_NAME_WIDTH = 30


def estimate_text(
    estimate: Estimate,
    findings: Sequence[Finding] | None = None,
    *,
    top: int = 8,
    width: int = 100,
    colour: bool = False,
    full: bool = False,
) -> str:
    """`top` is the number of ops to list. With `full`, no list of findings or notes is cut short."""
    parts = [*_summary(estimate), *_breakdown(estimate), *_costliest(estimate, top)]
    if findings is not None:
        parts += findings_parts(findings, estimate.step_seconds, full=full)
    most_notes, most_names = (None, None) if full else (_MOST_NOTES, _MOST_NAMES)
    parts += bullets("Not modelled", _unmodelled(estimate, most_names), most_notes)
    parts += bullets("Assumed", estimate.assumptions, most_notes)
    return render(parts, width=width, colour=colour)


def _summary(estimate: Estimate) -> Parts:
    machine = estimate.machine
    devices = counted(machine.devices, "device")
    assumed = " (assumed: use --chip)" if machine.chip_is_assumed else ""
    title = f"{machine}{assumed}, {devices}: {estimate.module.name[:40]}, {estimate.stage}"
    yield Text(printable(title), style="bold")
    low, high = estimate.step_seconds_range
    step = f"{seconds_text(estimate.step_seconds)}  (likely {seconds_text(low)} to {seconds_text(high)})"
    if estimate.unmodelled:
        step += ", without what is not modelled"
    table = grid()
    table.add_row("Step time", Text(step, style="bold cyan"))
    table.add_row("Utilisation", _utilisation(estimate))
    table.add_row("HBM", _memory(estimate))
    if estimate.tokens_per_second_per_chip:
        table.add_row("Throughput", _throughput(estimate, estimate.tokens_per_second_per_chip))
        table.add_row(
            "Tokens a step", printable(f"{count_text(estimate.tokens)}, from {estimate.tokens_from}")
        )
    if estimate.run_tokens:
        table.add_row("The run", run_text(estimate) or "no input looks like tokens: give --tokens")
    yield table


def _utilisation(estimate: Estimate) -> str:
    mfu, executed = f"{estimate.mfu:.1%}", f"{estimate.utilisation:.1%}"
    text = f"MFU {mfu} of bf16 peak, {flops_text(estimate.model_flops)} a device"
    return text if mfu == executed else f"{text}; {executed} with repeated and wasted work"


def _throughput(estimate: Estimate, per_chip: float) -> str:
    text = f"{count_text(per_chip)} tokens/s a chip"
    if (dollars := estimate.dollars_per_million_tokens) and estimate.dollars_per_hour:
        price = estimate.dollars_per_hour / estimate.machine.chips
        text += f", ${dollars_text(dollars)} a million at ${dollars_text(price)} a chip-hour"
    return text


def _memory(estimate: Estimate) -> Text:
    low, high = map(bytes_text, estimate.peak_hbm_bytes_range)
    verdict, style = _VERDICTS[estimate.fit]
    peak, usable = bytes_apart(estimate.peak_hbm_bytes, estimate.machine.usable_hbm_bytes)
    likely = f"  (likely {low} to {high})" if low != high else ""
    moved = f", {bytes_text(estimate.hbm_bytes)} moved" if estimate.fit == "fits" else ""
    return Text(f"{verdict}: {peak} of {usable} at the peak{likely}{moved}", style=style)


def _breakdown(estimate: Estimate) -> Parts:
    if not estimate.step_seconds:
        return
    table = grid(label_column(), figure_column(), figure_column(), label_column())
    for resource, seconds in estimate.breakdown.items():
        share = seconds / estimate.step_seconds
        if share >= _SMALLEST_SHARE:
            title = RESOURCE_TITLES[resource]
            bar = Text("#" * round(share * _BAR_WIDTH), style="yellow" if "waiting" in title else "cyan")
            table.add_row(title, seconds_text(seconds), f"{share:.0%}", bar)
    yield heading("Where the time goes")
    yield table


def _costliest(estimate: Estimate, top: int) -> Parts:
    """The same op of each layer is one row."""
    weighty = placed_ops(estimate, _NEGLIGIBLE_SHARE * estimate.step_seconds)
    rows = [row for row in repeated_ops(weighty)[:top] if row.seconds]
    if not rows:
        return
    figures = map(figure_column, ("in step", "runs", "each"))
    table = titled_table(label_column("Costliest ops"), *figures, label_column("on"), prose_column("source"))
    for row in rows:
        first, runs = row.ops[0], sum(placed.op.runs for placed in row.ops)
        each = sum(placed.op.runs * placed.op.seconds for placed in row.ops) / runs
        name = _shortened(first.op.name) + (f" +{len(row.ops) - 1}" if len(row.ops) > 1 else "")
        line = str(first.source or "")
        scope = row.label if len(line + row.label) < _SOURCE_WIDTH else row.label.rpartition("/")[2]
        where = f"{line} {scope}".strip() or "-"
        times = seconds_text(row.seconds), f"{runs:,}", seconds_text(each)
        table.add_row(name, *times, first.op.resource, printable(where))
    yield Text()
    yield table


def _shortened(name: str) -> str:
    """In the middle, since ops that start alike differ in their numbers."""
    return printable(name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 6]}\u2026{name[-5:]}")


def _unmodelled(estimate: Estimate, most: int | None) -> list[str]:
    """Each with its name, which --trip-count and --custom-call need, and the line that tells which it is."""
    sources = unmodelled_sources(estimate)
    by_reason: dict[str, list[str]] = {}
    for item in estimate.unmodelled:
        source = sources.get(item.name)
        by_reason.setdefault(item.reason, []).append(f"{item.name} ({source})" if source else item.name)
    return [f"{first_few(names, most)}: {reason}" for reason, names in by_reason.items()]
