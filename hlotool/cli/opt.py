"""`hlotool opt`: a module after the passes."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from hlotool.cli.options import ScriptCommand, model_options
from hlotool.cli.output import output_option, say, write_result
from hlotool.cli.source import source_arguments, take_modules
from hlotool.hlo import Module
from hlotool.hlo.stages import other_backend


@click.command("opt", cls=ScriptCommand)
@source_arguments
@click.option(
    "--passes",
    multiple=True,
    metavar="NAME,NAME",
    help="fusion, decompose-collectives, over-decompose, schedule; a clean-up (cleanup, cse, dce, inline, "
    "reduce-scatter, simplify, unfuse); your own, as FILE.py:NAME or MODULE:NAME; or none, to only parse "
    "and print. Options go in parentheses: 'schedule(memory_limit=16GiB)'. Without it, the default "
    "pipeline runs.",
)
@click.option("--force", is_flag=True, help="Rewrite wherever it is legal, whether or not it pays.")
@click.option("--verify", is_flag=True, help="Run both modules on CPU devices. Exit 1 unless they agree.")
@click.option("--explain", is_flag=True, help="List every change, and every candidate that was left alone.")
@click.option(
    "--dump-to",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write the module after each pass into this folder.",
)
@model_options
@output_option
def command(
    dump: str,
    passes: tuple[str, ...],
    verify: bool,
    explain: bool,
    output: Path | None,
    **options: Any,
) -> None:
    """Rewrite a module, and report what each pass changed and gained."""
    module = result = take_modules(options, dump)[0]
    for note in module.notes:
        say(f"note: {note}")
    if passes != ("none",):
        if backend := other_backend(module):
            say(f"note: It was compiled for a {backend}, whose types and rewrites stay, so gains mislead.")
        from hlotool.passes.cleanup.compilable import obstacle_to_compiling
        from hlotool.report.optimization import optimization_text
        from hlotool.tools.opt import keep_machine, run_passes

        with contextlib.redirect_stdout(sys.stderr):  # a user's pass may print
            optimization = run_passes(module, passes or None, **options)
        say(optimization_text(optimization, full=explain))
        result = optimization.module
        if not any(report.changed for report in optimization.passes):
            keep_machine(result, module, **options)
        if obstacle := obstacle_to_compiling(result):
            ends_unfused = optimization.passes and optimization.passes[-1].name == "unfuse"
            remedy = (
                "Unfuse left them, as said above."
                if ends_unfused
                else "A pipeline that ends in unfuse compiles."
            )
            say(f"note: XLA won't compile this output, which holds {obstacle}. {remedy}")
    if verify:
        _verify(module, result)
    write_result(str(result), output)


def _verify(before: Module, after: Module) -> None:
    from hlotool.tools.verify import check_equivalence

    verdict = check_equivalence(before, after)
    say(f"verify: {verdict}")
    if not verdict:
        say("Nothing was written. Without --verify, the result is written unchecked.")
        sys.exit(1)
