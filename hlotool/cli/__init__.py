"""The `hlotool` command. Each subcommand is a module of this package, with a `command` in it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import click

from hlotool import __version__
from hlotool.cli.output import say, survive_closed_stderr
from hlotool.hlo.errors import HloError

# Imported when chosen, so that one command doesn't pay for the others' libraries.
_COMMANDS = ["analyze", "compare", "diff", "dump", "opt", "whatif", "plan"]


@contextlib.contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except HloError as error:
        say(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:  # click would exit 1, which means a failed check
        say("Interrupted.")
        sys.exit(130)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    @_exit_statuses()
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        survive_closed_stderr()
        return super().parse_args(ctx, args)

    @_exit_statuses()
    def invoke(self, ctx: click.Context) -> Any:
        return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="hlotool")
def main() -> None:
    """Read, rewrite and time XLA HLO for TPUs, without a TPU."""
    atexit.register(gc.freeze)  # or Python spends a tenth of a large run freeing the module as it exits
