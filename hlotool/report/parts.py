"""What the reports in the terminal are made of."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from hlotool.report.text import printable

Parts = Iterator[RenderableType]

label_column = partial(Column, no_wrap=True)
figure_column = partial(Column, justify="right", no_wrap=True)
prose_column = partial(Column, overflow="fold")
titled_table = partial(Table, box=None, pad_edge=False, header_style="bold")
grid = partial(Table.grid, padding=(0, 2))


def render(parts: Iterable[RenderableType], *, width: int = 100, colour: bool = False) -> str:
    """Markup is off, so that brackets in a dump's names stay text."""
    console = Console(
        file=io.StringIO(), width=width, force_terminal=colour, markup=False, highlight=False, emoji=False
    )
    with console.capture() as capture:
        for part in parts:
            console.print(part, crop=isinstance(part, Text | Table))
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def heading(title: str) -> Text:
    return Text(f"\n{title}", style="bold")


def bullets(title: str, lines: Sequence[str], most: int | None = None) -> Parts:
    if most and len(lines) > most:
        lines = [*lines[: most - 1], f"{len(lines) - most + 1} more: see them with --all."]
    if lines:
        table = Table.grid(Column(), prose_column(), padding=(0, 1))
        for line in lines:
            table.add_row("-", printable(line))
        yield heading(title)
        yield table
