"""Options that several commands share. They arrive as keywords of the same name in the library."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

_DURATION = re.compile(r"(\d+(?:\.\d*)?(?:e-?\d+)?)\s*(s|ms|us|ns)")
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def _trip_counts(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, int]:
    pairs = [value.partition("=")[::2] for value in values]
    if not all(re.fullmatch(r"[0-9]{1,18}", count) for _, count in pairs):
        raise click.BadParameter("write a loop's name and its count, as in while.3=32")
    return {name: int(count) for name, count in pairs}


def _custom_calls(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    costs: dict[str, Any] = {}
    for value in values:
        name, cost = value.partition("=")[::2]
        try:
            if duration := _DURATION.fullmatch(cost):
                costs[name] = float(duration.group(1)) * _SECONDS[duration.group(2)]
            else:
                costs[name] = {key: float(n) for key, n in (part.split(":") for part in cost.split(","))}
        except ValueError:
            raise click.BadParameter("write NAME=120us or NAME=flops:4e9,hbm_bytes:1e6") from None
    return costs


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

_PROGRAM_OPTIONS = [
    click.option(
        "--trip-count",
        "trip_counts",
        multiple=True,
        callback=_trip_counts,
        metavar="LOOP=N",
        help="The length of a loop that the dump doesn't show.",
    ),
    click.option(
        "--custom-call",
        "custom_calls",
        multiple=True,
        callback=_custom_calls,
        metavar="NAME=COST",
        help="A custom call's cost, by name or target: 120us, or flops:4e9,hbm_bytes:1e6.",
    ),
    click.option(
        "--group-imbalance",
        type=float,
        default=1.0,
        metavar="RATIO",
        help="A grouped matmul's largest group over its mean one.",
    ),
    click.option(
        "--attention-window",
        type=int,
        metavar="KEYS",
        help="How many keys a query sees, where the dump leaves the mask out.",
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


def program_options(command: _Command) -> _Command:
    """What the user knows of the program that its dump doesn't say."""
    for option in reversed(_PROGRAM_OPTIONS):
        command = option(command)
    return command
