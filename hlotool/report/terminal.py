"""An estimate on one screen."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo.sources import source_location
from hlotool.report.findings import findings_parts
from hlotool.report.text import printable
from hlotool.tools.findings import Finding
from hlotool.tools.findings.places import source_of
from hlotool.units import bytes_text, flops_text, seconds_text

PLACES = {
    "mxu": "matmul-bound ops",
    "vpu": "vector-bound ops",
    "hbm": "HBM-bound ops",
    "ici": "waiting for collectives",
    "dcn": "waiting for other slices",
    "sparsecore": "waiting for SparseCores",
    "dma": "waiting for prefetches",
    "pcie": "waiting for the host",
}
_BAR_WIDTH = 30
_SMALLEST_SHARE = 0.005
_MOST_NOTES = 6
_MOST_NAMES = 3
_NAME_WIDTH = 30


def render(parts: Sequence[RenderableType], *, width: int = 100, colour: bool = False) -> str:
    """Markup is off, so that brackets in a dump's names stay text."""
    console = Console(
        file=io.StringIO(), width=width, force_terminal=colour, markup=False, highlight=False, emoji=False
    )
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())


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
    return render([*parts, *_notes(estimate, full)], width=width, colour=colour)


def heading(title: str) -> Text:
    return Text(f"\n{title}", style="bold")


def _summary(estimate: Estimate) -> Iterator[RenderableType]:
    machine = estimate.machine
    devices = f"{machine.devices} device{'s' * (machine.devices != 1)}"
    assumed = " (assumed: use --chip)" if machine.chip_is_assumed else ""
    title = f"{machine}{assumed}, {devices}: {estimate.module.name[:40]}, {estimate.stage}"
    yield Text(printable(title), style="bold")
    low, high = estimate.step_seconds_range
    step = f"{seconds_text(estimate.step_seconds)}  (likely {seconds_text(low)} to {seconds_text(high)})"
    if estimate.unmodelled:
        step += ", without what is not modelled"
    memory = f"{bytes_text(estimate.peak_hbm_bytes)} of {bytes_text(machine.hbm_bytes)} at the peak"
    table = Table.grid(padding=(0, 2))
    table.add_row("Step time", Text(step, style="bold cyan"))
    table.add_row(
        "Utilisation",
        f"{estimate.utilisation:.1%} of bf16 peak, {flops_text(estimate.matmul_flops)} a device",
    )
    table.add_row(
        "HBM",
        Text(f"{memory}, {bytes_text(estimate.hbm_bytes)} moved")
        if estimate.fits_hbm
        else Text(f"DOES NOT FIT: {memory}", style="bold red"),
    )
    yield table


def _breakdown(estimate: Estimate) -> Iterator[RenderableType]:
    if not estimate.step_seconds:
        return
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    for resource, seconds in estimate.breakdown.items():
        share = seconds / estimate.step_seconds
        if share >= _SMALLEST_SHARE:
            bar = Text(
                "#" * round(share * _BAR_WIDTH), style="yellow" if "waiting" in PLACES[resource] else "cyan"
            )
            table.add_row(PLACES[resource], seconds_text(seconds), f"{share:.0%}", bar)
    yield heading("Where the time goes")
    yield table


def _costliest(estimate: Estimate, top: int) -> Iterator[RenderableType]:
    ops = sorted((op for op in estimate.ops if op.step_seconds), key=lambda op: -op.step_seconds)[:top]
    if not ops:
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("Costliest ops", no_wrap=True)
    for title in ("in step", "runs", "each"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("on", no_wrap=True)
    table.add_column("source", overflow="fold")
    for op in ops:
        times = seconds_text(op.step_seconds), f"{op.runs:,}", seconds_text(op.seconds)
        table.add_row(
            _shortened(op.name), *times, op.resource, printable(str(source_of(op.instruction) or "-"))
        )
    yield Text()
    yield table


def _shortened(name: str) -> str:
    """In the middle, since ops that start alike differ in their numbers."""
    return printable(name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 6]}\u2026{name[-5:]}")


def _unmodelled(estimate: Estimate, full: bool) -> Iterator[str]:
    """Each with its name, which --trip-count and --custom-call need, and the line that tells which it is."""
    wanted = {item.name for item in estimate.unmodelled}
    everything = estimate.module.instructions() if wanted else ()
    sources = {each.name: source_location(each) for each in everything if each.name in wanted}
    by_reason: dict[str, list[str]] = {}
    for item in estimate.unmodelled:
        source = sources.get(item.name)
        by_reason.setdefault(item.reason, []).append(f"{item.name} ({source})" if source else item.name)
    for reason, names in by_reason.items():
        shown = names if full else names[:_MOST_NAMES]
        rest = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
        yield f"{', '.join(shown)}{rest}: {reason}"


def _notes(estimate: Estimate, full: bool) -> Iterator[RenderableType]:
    unmodelled = list(_unmodelled(estimate, full))
    for title, notes in (("Not modelled", unmodelled), ("Assumed", list(estimate.assumptions))):
        if not full and len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES - 1 :] = [f"{len(notes) - _MOST_NOTES + 1} more: see them with --all."]
        if notes:
            table = Table.grid(padding=(0, 1))
            for note in notes:
                table.add_row("-", printable(note))
            yield heading(title)
            yield table
