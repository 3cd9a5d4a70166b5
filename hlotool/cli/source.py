"""What a command works on: a dump, or a script that is dumped on the spot."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from hlotool.cli.options import script_options, together
from hlotool.cli.output import say
from hlotool.hlo import HloError, Module
from hlotool.inputs.loading import load, parse, typed_words
from hlotool.machine.options import machine_part

_HEARTBEAT_SECONDS = 10.0

source_options = together(
    script_options,
    click.option(
        "--module",
        "choice",
        metavar="NAME|N",
        help="Which module of a dump, or jitted function of a script, if not the largest.",
    ),
)
source_arguments = together(click.argument("dump", metavar="DUMP|SCRIPT.py"), source_options)


def take_modules(options: dict[str, Any], *names: str) -> list[Module]:
    """Takes the parameters of `source_options` out of `options`. The rest say what machine a script sees."""
    args, as_module, choice = map(options.pop, ("args", "as_module", "choice"))
    modules = [name for name in names if as_module and _may_be_a_module(name)]
    scripts = [name for name in names if name in modules or _is_script(name, args)]
    if (args or as_module) and not scripts:
        what = f"Got unexpected extra argument ({args[0]})." if args else f"{names[0]} is no module's name."
        raise click.UsageError(f"{what}\nArguments are for a SCRIPT.py, or for -m package.module.")
    dumps = {name: load(name, module=None if scripts else choice) for name in names if name not in scripts}
    return [dumps.get(name) or _dumped(name, args, name in modules, choice, options) for name in names]


def _may_be_a_module(name: str) -> bool:
    return name != "-" and os.sep not in name and not name.endswith(".py") and not os.path.isfile(name)  # noqa: PTH113


def _is_script(name: str, args: Sequence[str]) -> bool:
    """A Python file that quotes some HLO is read, as any paste is, unless it is given arguments."""
    return name.endswith(".py") and (bool(args) or not _holds_hlo(name))


def _holds_hlo(name: str) -> bool:
    try:
        load(name)
    except HloError:
        return False
    return True


def _dumped(
    script: str, args: Sequence[str], as_module: bool, choice: str | None, options: Mapping[str, Any]
) -> Module:
    from hlotool.tools.dump import dump_script

    with heartbeat():
        text = dump_script(script, args, as_module=as_module, module=choice, log=say, **machine_part(options))
    module = parse(text)
    module.loaded_as = (*["-m"] * as_module, *typed_words(script, choice), "--", *args)
    return module


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
    """A script or the TPU compiler can work for minutes without a word."""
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
