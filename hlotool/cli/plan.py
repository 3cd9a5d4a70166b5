"""`hlotool plan`: rank the ways to shard a step."""

from __future__ import annotations

import ast
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from hlotool.cli.guard import keep_inputs
from hlotool.cli.options import machine_options
from hlotool.cli.output import output_option, say, terminal_style, write_result
from hlotool.report.plan import plan_text
from hlotool.tools.plan import COMPILE_TIMEOUT_SECONDS, TIMEOUT_SECONDS, plan

_SECONDS = click.FloatRange(min=0, min_open=True)


def _lists(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, list[Any]]:
    lists: dict[str, list[Any]] = {}
    for name, _, values in (pair.partition("=") for pair in pairs):
        if not (name and values):
            raise click.BadParameter(f"write a name and its values, as in {option.metavar}")
        lists.setdefault(name, []).extend(_value(text.strip()) for text in values.split(","))
    return lists


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


@click.command("plan")
@click.argument("script", metavar="SCRIPT.py")
@click.argument("args", nargs=-1, metavar="[-- ARGS...]")
@machine_options
@click.option(
    "--axis",
    "axes",
    multiple=True,
    callback=_lists,
    metavar="tensor=1,2,4",
    help="The sizes to try for an axis.",
)
@click.option(
    "--choice",
    "choices",
    multiple=True,
    callback=_lists,
    metavar="batch=128,256",
    help="The values to try for a choice.",
)
@click.option(
    "--max-axes", type=click.IntRange(min=1), metavar="N", help="Mix at most N kinds of parallelism."
)
@click.option(
    "--partitioner",
    type=click.Choice(["cpu", "tpu"]),
    default="cpu",
    help="Whose partitioner. `tpu` is slower and truer, and needs libtpu.",
)
@click.option(
    "--compile",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Compile the best N with libtpu, and time those.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(min=1), metavar="N", help="Candidates at once on this computer."
)
@click.option("--dask", metavar="ADDRESS", help="Partition, compile and time on this Dask cluster.")
@click.option(
    "--timeout",
    type=_SECONDS,
    default=TIMEOUT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="The most for building a candidate, and for timing it.",
)
@click.option(
    "--compile-timeout",
    type=_SECONDS,
    default=COMPILE_TIMEOUT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="The most for a TPU compile.",
)
@click.option(
    "--save", type=click.Path(path_type=Path), help="Keep the search here, not in the cache folder."
)
@click.option("--fresh", is_flag=True, help="Use no saved result.")
@click.option(
    "--dumps", type=click.Path(path_type=Path), metavar="DIR", help="Write each candidate's HLO here."
)
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
@click.option("--all", "full", is_flag=True, help="List every candidate.")
@output_option
def command(
    script: str, form: str, full: bool, output: Path | None, save: Path | None, **options: Any
) -> None:
    """Try the script's `build(mesh, ...)` in each layout of a slice, and rank them by throughput."""
    if options["topology"] is None:
        raise click.UsageError("say which slice to plan for, as in --chip v5p --topology 4x4x4.")
    save = save or _cache_file(Path(script))
    keep_inputs({"output": output, "save": save})
    try:
        result = plan(script, save=save, log=say, **options)
    except KeyboardInterrupt:
        say(f"What has finished is in {save}: run again, without --fresh, to go on.")
        raise
    if form == "json":
        write_result(json.dumps(result.to_dict(), indent=2) + "\n", output)
    else:
        write_result(plan_text(result, full=full, **terminal_style(output)), output)
    if result.best is None:
        sys.exit(1 if any(entry.status in ("too-large", "refused") for entry in result.dropped) else 2)


def _cache_file(script: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    place = hashlib.sha256(os.fsencode(script.resolve())).hexdigest()[:12]
    return cache / "hlotool" / "plans" / f"{script.stem}-{place}.jsonl"


# The mesh is what this command chooses.
command.params = [parameter for parameter in command.params if parameter.name != "mesh"]
