"""`hlotool dump`: HLO from an unchanged JAX script."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import ScriptCommand, machine_options, script_arguments
from hlotool.cli.output import output_option, say, write_result
from hlotool.tools.dump import PARTITIONERS, STAGES, dump_script

_HEARTBEAT_SECONDS = 10.0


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
    with _heartbeat():
        text = dump_script(script, args, log=say, **options)
    write_result(text, output)


@contextlib.contextmanager
def _heartbeat() -> Iterator[None]:
    """The TPU compiler can work for minutes without a word."""
    started, done = time.monotonic(), threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            say(f"  still working, {time.monotonic() - started:.0f} s so far")

    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
