"""Findings in the terminal."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from hlotool.report.parts import (
    Parts,
    figure_column,
    grid,
    heading,
    prose_column,
)
from hlotool.report.text import printable
from hlotool.tools.findings import Finding
from hlotool.units import bytes_text, seconds_text

_MOST_FINDINGS = 3


def findings_parts(found: Sequence[Finding], step_seconds: float, *, full: bool) -> Parts:
    """Without `full`, only the first few."""
    if not found:
        yield heading("No findings.")
        return
    shown = found if full else found[:_MOST_FINDINGS]
    rest = f" ({len(found) - len(shown)} more with --all)" if len(shown) < len(found) else ""
    yield heading(f"Findings, with what each would gain{rest}")
    gains = ["\n".join(_gains(finding, step_seconds)) or "-" for finding in shown]
    margin = max(len(line) for gain in gains for line in gain.splitlines())
    previous, commands = None, {""}
    for finding, gain in zip(shown, gains, strict=True):
        where = " ".join(
            f"{word} {part}" for word, part in (("at", finding.source), ("in", finding.scope)) if part
        )
        text = Text(printable(f"{finding.title}{f', {where}' if where else ''}."), style="bold")
        remedy = "As above." if finding.remedy == previous else printable(finding.remedy)
        text.append(f" {remedy}", style="not bold")
        previous = finding.remedy
        table = grid(figure_column(min_width=margin), prose_column())
        table.add_row(Text(gain, style="yellow"), text)
        yield table
        if finding.command not in commands:
            commands.add(finding.command)
            yield _Command(printable(finding.command), margin + 2)


@dataclass(frozen=True)
class _Command:
    """Broken only where a shell joins it again, so that it can be pasted."""

    text: str
    indent: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = [""]
        for word in map(shlex.quote, shlex.split(self.text)):
            if lines[-1] and self.indent + len(lines[-1]) + len(word) + 2 > options.max_width:
                lines[-1] += "\\"
                lines.append("  ")
            lines[-1] += f"{word} "
        for line in lines:
            yield Segment(f"{' ' * self.indent}{line.rstrip()}\n", Style(dim=True))


def _gains(finding: Finding, step_seconds: float) -> Iterator[str]:
    if finding.gain_seconds:
        yield (
            "up to " * finding.gain_is_bound
            + f"{seconds_text(finding.gain_seconds)}, {finding.gain_seconds / step_seconds:.0%}"
        )
    if finding.gain_bytes:
        yield bytes_text(finding.gain_bytes)
