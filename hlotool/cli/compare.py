"""`hlotool compare`: a real profile beside the model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import format_option, machine_options
from hlotool.cli.output import output_option, write_result
from hlotool.report.comparison import comparison_text
from hlotool.report.text import json_text
from hlotool.tools.compare import compare


@click.command("compare")
@click.argument("profile", metavar="PROFILE")
@click.argument("dump", metavar="[DUMP]", required=False)
@click.option("--module", metavar="NAME|N", help="Which program, if not the one that took longest.")
@click.option(
    "--fit",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Fit the chip to the profile, and write it here.",
)
@machine_options
@format_option()
@click.option(
    "--top", type=click.IntRange(min=0), default=20, show_default=True, help="Ops in the table; 0 for all."
)
@output_option
def command(profile: str, dump: str | None, form: str, top: int, output: Path | None, **options: Any) -> None:
    """Set a TPU profile's times beside the predicted ones, op by op.

    PROFILE is an .xplane.pb, a .trace.json.gz or the profiler's folder. DUMP is the compiled module,
    for a profile that doesn't hold it.
    """
    comparison = compare(profile, dump, **options)
    text = (
        json_text(comparison.to_dict(), indent=2)
        if form == "json"
        else comparison_text(comparison, top=top or None)
    )
    write_result(text, output)
