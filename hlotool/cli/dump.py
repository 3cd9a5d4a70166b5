"""`hlotool dump`: HLO from an unchanged JAX script."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import ScriptCommand, machine_options, script_arguments
from hlotool.cli.output import output_option, say, write_result
from hlotool.cli.source import heartbeat
from hlotool.tools.dump import PARTITIONERS, STAGES, dump_script


@click.command("dump", cls=ScriptCommand)
@script_arguments
@click.option(
    "--stage",
    type=click.Choice(STAGES),
    default="partitioned",
    show_default=True,
    help="How far to compile. Only `compiled` needs libtpu.",
)
@click.option("--module", metavar="NAME|N", help="Which jitted function, if not the largest.")
@machine_options
@click.option(
    "--partitioner",
    type=click.Choice(PARTITIONERS),
    default="cpu",
    show_default=True,
    help="Whose partitioner makes the partitioned stage. `tpu` needs libtpu.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Give up on a script or a compile that takes longer.",
)
@output_option
def command(script: str, args: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Write the HLO of what a JAX script jits, with no TPU and without allocating its arrays."""
    with heartbeat():
        text = dump_script(script, args, log=say, **options)
    write_result(text, output)
