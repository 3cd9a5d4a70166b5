"""`hlotool diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import ScriptCommand, as_is_option, format_option, model_options
from hlotool.cli.output import output_option, terminal_style, write_result
from hlotool.cli.source import source_options, take_modules
from hlotool.report.diff import diff_text
from hlotool.report.html.diff import diff_html
from hlotool.report.text import json_text
from hlotool.tools.diff import diff


@click.command("diff", cls=ScriptCommand)
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@source_options
@model_options
@as_is_option
@format_option("html", help="html is a page.")
@click.option(
    "--top", type=click.IntRange(min=0), default=10, show_default=True, help="Changes to list; 0 for all."
)
@output_option
def command(before: str, after: str, form: str, top: int, output: Path | None, **options: Any) -> None:
    """Show what changed from A to B, and what it costs.

    Ops are matched by structure and source, not by name. Either may be a script, or - for standard input.
    """
    if before == after == "-":
        raise click.UsageError("Only one of A and B can be standard input.")
    modules = take_modules(options, before, after)
    result = diff(*modules, **options)
    if form == "json":
        text = json_text(result.to_dict())
    elif form == "html":
        text = diff_html(result)
    else:
        text = diff_text(result, top=top or None, **terminal_style(output))
    write_result(text, output)
