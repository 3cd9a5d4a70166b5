"""`hlotool plan`: rank the ways to run a step."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import rich.progress
from rich.console import Console
from rich.table import Column

from hlotool.cli.guard import keep_inputs
from hlotool.cli.options import ScriptCommand, flags, format_option, script_arguments
from hlotool.cli.output import output_option, say, terminal_style, write_result
from hlotool.machine.options import ModelOptions, Option, options_of
from hlotool.machine.prices import PRICE_OPTION
from hlotool.machine.throughput import RUN_TOKENS_OPTION
from hlotool.report.html.plan import plan_html
from hlotool.report.plan import plan_text
from hlotool.report.text import json_text, printable
from hlotool.tools.dump import PARTITIONERS
from hlotool.tools.plan import COMPILE_TIMEOUT_SECONDS, TIMEOUT_SECONDS, plan
from hlotool.tools.plan.goal import ORDERS
from hlotool.tools.plan.results import Progress
from hlotool.tools.plan.typed import typed_values
from hlotool.units import read_seconds

_SECONDS = click.FloatRange(min=0, min_open=True)
_COUNT = click.IntRange(min=1)


def _lists(pairs: Sequence[str]) -> dict[str, list[Any]]:
    lists: dict[str, list[Any]] = {}
    for name, _, values in (pair.partition("=") for pair in pairs):
        if not (name and values):
            raise click.BadParameter("write a name and its values, as in tensor=1,2,4")
        lists.setdefault(name.strip(), []).extend(typed_values(values))
    return lists


def _limits(given: Sequence[str]) -> dict[str, float]:
    return {name: read_seconds(time) for name, _, time in (text.rpartition("=") for text in given)}


def _parted(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    """A file's name may hold a comma, and 4,4,4 is one topology."""

    def is_one(text: str) -> bool:
        return "x" not in text.lower() if option.name == "topologies" else os.path.isfile(text)  # noqa: PTH113

    return [part.strip() for text in given for part in ([text] if is_one(text) else text.split(","))]


_OPTIONS = {
    "choices": Option(
        "batch=128,256",
        "The values to try, for {batch} in the script's arguments or for a keyword of `build`. "
        "8..512 doubles, and 8..512:8 counts in eights.",
        is_mapping=True,
        read_all=_lists,
    ),
    "tokens": Option("FORMULA", "The tokens in a step, if not the input's: '{batch}*{devices}*8192'."),
    "run_tokens": RUN_TOKENS_OPTION,
    "module": Option("NAME|N", "Which of a command's jitted functions, if not the largest: '{phase}'."),
    "prices": PRICE_OPTION,
    "max_latency": Option(
        "[VALUE=]30ms",
        "The longest step allowed, in all rankings or in that of one value: decode=30ms.",
        is_mapping=True,
        read_all=_limits,
    ),
} | {name: o for name, o in options_of(ModelOptions).items() if name not in ("chip", "topology")}


@click.command("plan", cls=ScriptCommand)
@script_arguments
@click.option(
    "--chip",
    "chips",
    multiple=True,
    callback=_parted,
    metavar="NAME|FILE",
    help="A chip or a slice, or several to compare: v6e-256,v5p-256.",
)
@click.option(
    "--topology",
    "topologies",
    multiple=True,
    callback=_parted,
    metavar="4x4x4",
    help="The chips of one slice. Repeat it to compare sizes.",
)
@click.option(
    "--axis",
    "axes",
    multiple=True,
    callback=lambda _, __, given: _lists(given),
    metavar="tensor=1,2,4",
    help="The sizes to try for an axis of the mesh. Together they must fill the slice.",
)
@click.option("--max-axes", type=_COUNT, metavar="N", help="Mix at most N kinds of parallelism.")
@click.option("--rank-by", type=click.Choice(ORDERS), default="speed", show_default=True)
@click.option(
    "--each", multiple=True, callback=_parted, metavar="CHOICE", help="Rank each of its values apart."
)
@flags(_OPTIONS)
@click.option("--exhaustive", is_flag=True, help="Also time what can't fit or can't win.")
@click.option("--quick", is_flag=True, help="Try only what is near the best so far. It may miss the best.")
@click.option(
    "--partitioner",
    type=click.Choice(PARTITIONERS),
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
@click.option("-j", "--jobs", type=_COUNT, metavar="N", help="Candidates at once on this computer.")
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
@format_option("html", help="html is a page.")
@click.option("--frontier", is_flag=True, help="Plot latency against cost.")
@click.option("--all", "full", is_flag=True, help="List every candidate.")
@output_option
def command(
    script: str, form: str, frontier: bool, full: bool, output: Path | None, save: Path | None, **options: Any
) -> None:
    """Try a training or serving command with each choice, mesh and slice, and rank them.

    \b
    hlotool plan train.py --chip v6e-256 --choice batch=2,4,8 -- --batch {batch}

    A script that has AXES and `build(mesh, ...)` is tried in each layout of the slice.
    """
    save = save or _cache_file(script, options["as_module"])
    keep_inputs({"output": output, "save": save})
    try:
        with _reporting() as callbacks:
            result = plan(script, save=save, **callbacks, **options)
    except KeyboardInterrupt:
        say(f"What has finished is in {save}: run again, without --fresh, to go on.")
        raise
    if form == "json":
        write_result(json_text(result.to_dict(), indent=2), output)
    elif form == "html":
        write_result(plan_html(result), output)
    else:
        write_result(plan_text(result, full=full, frontier=frontier, **terminal_style(output)), output)
    if status := result.exit_status:
        sys.exit(status)


@contextlib.contextmanager
def _reporting() -> Iterator[dict[str, Any]]:
    """A bar in a terminal, and elsewhere a line for each candidate."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_interactive:
        yield {"log": say}
        return
    best = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    with rich.progress.Progress(
        rich.progress.BarColumn(20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False, table_column=best),
        console=console,
        transient=True,
        expand=True,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task("", total=None)

        def show(now: Progress) -> None:
            leader = now.best and f"best so far: {printable(now.best)}"
            bar.update(task, completed=now.done, total=now.total, description=leader)

        yield {"log": lambda line: console.print(printable(line)), "progress": show}


def _cache_file(script: str, as_module: bool) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    place = hashlib.sha256(os.fsencode(Path(script).resolve())).hexdigest()[:12]
    name = script.rpartition(".")[2] if as_module else script
    return cache / "hlotool" / "plans" / f"{Path(name).stem}-{place}.jsonl"
