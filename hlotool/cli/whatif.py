"""`hlotool whatif`."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import dump_argument, machine_options, module_option, program_options
from hlotool.cli.output import keep_inputs, output_option, say, terminal_style, write_result
from hlotool.inputs.loading import load
from hlotool.report.whatif import whatif_text
from hlotool.tools.whatif import AXES, whatif

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(|Ki|Mi|Gi)B")
_UNITS = {"": 1, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}


def _prices(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    try:
        return {name: float(price) for name, price in (value.split("=") for value in values)}
    except ValueError:
        raise click.BadParameter("write a chip and its dollars a chip-hour, as in v6e=1.89") from None


def _counts(_: click.Context, __: click.Parameter, value: str | None) -> list[int] | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", value):
        raise click.BadParameter("write whole numbers, as in 2,4,16")
    return None if value is None else [int(count) for count in value.split(",")]


def _size(_: click.Context, __: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    if not (size := _SIZE.fullmatch(value)):
        raise click.BadParameter("write a size with its unit, as in 512MiB")
    return int(float(size.group(1)) * _UNITS[size.group(2)])


@click.command("whatif")
@dump_argument
@module_option
@machine_options
@program_options
@click.option(
    "--axes", metavar="AXIS,AXIS", help=f"Try only these: {', '.join(AXES)}. Passes are the slowest."
)
@click.option(
    "--chips", metavar="NAME,FILE", help="The other chips to try. By default, those with a list price."
)
@click.option("--slice-counts", callback=_counts, metavar="2,4,8", help="The numbers of slices to try.")
@click.option(
    "--price",
    "prices",
    multiple=True,
    callback=_prices,
    metavar="CHIP=DOLLARS",
    help="Your price for a chip-hour, in place of the list price.",
)
@click.option(
    "--gradient-size",
    "gradient_bytes",
    callback=_size,
    metavar="512MiB",
    help="What a device would reduce between slices. By default, its share of the weights.",
)
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("--all", "full", is_flag=True, help="Give every row's flags, and every assumption.")
@click.option("-q", "--quiet", is_flag=True, help="Don't report progress.")
@output_option
def command(
    dump: str, choice: str | None, form: str, full: bool, quiet: bool, output: Path | None, **options: Any
) -> None:
    """Compare chips, flags, FP8, slices and passes.

    Each row is one change to the baseline, which the machine options describe as they do for analyze.
    """
    keep_inputs(output, dump)
    progress = None if quiet else lambda what: say(f"Trying: {what}")
    result = whatif(load(dump, module=choice), progress=progress, **options)
    if form == "json":
        text = json.dumps(result.to_dict(), indent=1) + "\n"
    else:
        text = whatif_text(result, full=full, **terminal_style(output))
    write_result(text, output)
