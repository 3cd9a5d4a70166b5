"""The budget flags of `hlotool analyze`. They arrive as the keywords of `Budget`."""

from __future__ import annotations

import click

from hlotool.cli.options import together
from hlotool.cli.output import say
from hlotool.costmodel.estimate import Estimate
from hlotool.tools.budgets.limits import Budget

budget_options = together(
    click.option("--max-step-time", metavar="3.5ms", help="Exit 1 if a step takes longer."),
    click.option("--max-peak-memory", metavar="16GiB", help="Exit 1 if a device needs more HBM."),
    click.option(
        "--max-exposed-communication", metavar="200us|10%", help="Exit 1 if it waits longer for the network."
    ),
    click.option("--min-mfu", metavar="40%", help="Exit 1 if MFU, without recomputation, is lower."),
    click.option("--require-fit", is_flag=True, help="Exit 1 if the step doesn't fit in HBM or VMEM."),
    click.option(
        "--require-collective",
        "require_collectives",
        multiple=True,
        metavar="KIND",
        help="Exit 1 if there is none, such as no reduce-scatter.",
    ),
    click.option(
        "--forbid-collective",
        "forbid_collectives",
        multiple=True,
        metavar="KIND",
        help="Exit 1 if there is one, such as an all-to-all.",
    ),
    click.option(
        "--baseline", type=click.Path(exists=True), help="A stored JSON report or dump, for the next two."
    ),
    click.option("--max-slowdown", metavar="5%", help="Exit 1 if a step is slower than it by more."),
    click.option("--max-memory-growth", metavar="5%", help="Exit 1 if peak HBM is above its by more."),
    click.option(
        "--allow-unmodelled", is_flag=True, help="Let a time pass that leaves some instructions out."
    ),
)


def enforce(budget: Budget, result: Estimate) -> None:
    """Call this after the report is written, so that a failed CI run still has it."""
    if not budget:
        return
    check = budget.check(result)
    say(str(check))
    if not check:
        raise click.exceptions.Exit(1)
