"""Options that several commands share. They arrive as keywords of the same name in the library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

_MACHINE_OPTIONS = [
    click.option("--chip", metavar="NAME|FILE", help="v2, v3, v4, v5e, v5p, v6e, 7x or a chip file."),
    click.option("--topology", metavar="4x4x4", help="The chips of one slice."),
    click.option("--slices", type=click.IntRange(min=1), metavar="N", help="Slices, joined by DCN."),
    click.option("--mesh", metavar="2,64", help="The JAX mesh's shape, where the dump doesn't show it."),
    click.option("--vmem-limit", metavar="64MiB", help="The scoped VMEM limit, in KiB or MiB."),
    click.option(
        "--collectives",
        type=click.Choice(["as-compiled", "blocking", "fused", "sparsecore", "coprocessor"]),
        default="as-compiled",
        help="Who drives the collectives.",
    ),
]

dump_argument = click.argument("dump", metavar="DUMP")

module_option = click.option(
    "--module", "choice", metavar="NAME|N", help="Which module, where DUMP holds several."
)


def machine_options(command: _Command) -> _Command:
    for option in reversed(_MACHINE_OPTIONS):
        command = option(command)
    return command
