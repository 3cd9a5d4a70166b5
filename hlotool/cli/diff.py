"""`hlotool diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import as_is_option, model_options, module_option, page_format_option
from hlotool.cli.output import output_option, terminal_style, write_result
from hlotool.inputs.loading import load
from hlotool.report.diff import diff_text
from hlotool.report.html.diff import diff_html
from hlotool.report.text import json_text
from hlotool.tools.diff import diff


@click.command("diff")
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@module_option
@model_options
@as_is_option
@page_format_option()
@click.option(
    "--top", type=click.IntRange(min=0), default=10, show_default=True, help="Changes to list; 0 for all."
)
@output_option
def command(
    before: str, after: str, choice: str | None, form: str, top: int, output: Path | None, **options: Any
) -> None:
    """Show what changed from dump A to dump B, and what it costs.

    Ops are matched by structure and source, not by name. Either dump may be - for standard input.
    """
    if before == after == "-":
        raise click.UsageError("Only one of A and B can be standard input.")
    result = diff(load(before, module=choice), load(after, module=choice), **options)
    if form == "json":
        text = json_text(result.to_dict())
    elif form == "html":
        text = diff_html(result)
    else:
        text = diff_text(result, top=top or None, **terminal_style(output))
    write_result(text, output)
