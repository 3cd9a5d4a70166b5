"""`hlotool whatif`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import (
    ScriptCommand,
    flags,
    format_option,
    model_options,
)
from hlotool.cli.output import output_option, say, terminal_style, write_result
from hlotool.cli.source import source_arguments, take_modules
from hlotool.machine.options import Option
from hlotool.machine.prices import PRICE_OPTION
from hlotool.report.text import json_text
from hlotool.report.whatif import whatif_text
from hlotool.tools.whatif import AXES, whatif
from hlotool.units import read_bytes

_OWN_OPTIONS = {
    "axes": Option("AXIS,AXIS", f"Try only these: {', '.join(AXES)}. Passes are the slowest.", is_list=True),
    "chips": Option(
        "NAME,FILE", "The other chips to try. By default, those with a list price.", is_list=True
    ),
    "slice_counts": Option(
        "2,4,8", "The numbers of slices to try.", lambda text: [*map(int, text.split(","))], is_list=True
    ),
    "prices": PRICE_OPTION,
    "gradient_size": Option(
        "512MiB",
        "What a device would reduce between slices. By default, its share of the weights.",
        read_bytes,
    ),
}


@click.command("whatif", cls=ScriptCommand)
@source_arguments
@model_options
@flags(_OWN_OPTIONS)
@format_option()
@click.option("--all", "full", is_flag=True, help="Give every row's flags, and every assumption.")
@click.option("-q", "--quiet", is_flag=True, help="Don't report progress.")
@output_option
def command(dump: str, form: str, full: bool, quiet: bool, output: Path | None, **options: Any) -> None:
    """Compare chips, flags, FP8, slices and passes.

    Each row is one change to the baseline, which the machine options describe as they do for analyze.
    """
    progress = None if quiet else lambda what: say(f"Trying: {what}")
    options["gradient_bytes"] = options.pop("gradient_size")
    [module] = take_modules(options, dump)
    result = whatif(module, progress=progress, **options)
    if form == "json":
        text = json_text(result.to_dict())
    else:
        text = whatif_text(result, full=full, **terminal_style(output))
    write_result(text, output)
