"""`hlotool analyze`."""

from __future__ import annotations

import gc
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

import click

from hlotool.cli.budgets import budget_options, enforce
from hlotool.cli.options import ScriptCommand, as_is_option, flags, format_option, model_options
from hlotool.cli.output import output_option, say, terminal_style, write_result
from hlotool.cli.source import source_options, take_modules
from hlotool.hlo import Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.machine.options import Option
from hlotool.machine.prices import PRICE_OPTION
from hlotool.machine.throughput import RUN_TOKENS_OPTION
from hlotool.report.html import estimate_html
from hlotool.report.perfetto import estimate_trace
from hlotool.report.terminal import estimate_text
from hlotool.report.text import json_text
from hlotool.tools.analyze import estimate
from hlotool.tools.budgets import take_budget
from hlotool.tools.budgets.baseline import linked_input, whole_input
from hlotool.tools.findings import findings

_THROUGHPUT_OPTIONS = {
    "tokens": Option("FORMULA", "The tokens in a step, if not the input's: '1024*8192'."),
    "run_tokens": RUN_TOKENS_OPTION,
    "prices": PRICE_OPTION,
}


@click.command("analyze", cls=ScriptCommand)
@click.argument("dump", required=False, metavar="[DUMP|SCRIPT.py]")
@click.option("--sample", is_flag=True, help="Analyze the transformer step that comes with hlotool.")
@source_options
@model_options
@as_is_option
@flags(_THROUGHPUT_OPTIONS)
@format_option(
    "html",
    "perfetto",
    "hlo",
    "baseline",
    help="html is a page, perfetto a trace for Perfetto, hlo the predicted module, "
    "and baseline is json with the dump in it.",
)
@click.option(
    "--source",
    "source_folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Put the program's files from this folder in the page, with time and memory by line.",
)
@click.option("--top", type=click.IntRange(min=0), default=5, metavar="N", help="How many ops to list.")
@click.option("--all", "full", is_flag=True, help="Cut no list of findings or notes short.")
@click.option("--findings", "with_findings", is_flag=True, help="Add the findings to --format json.")
@budget_options
@output_option
@gc_paused()
def command(
    dump: str | None,
    sample: bool,
    form: str,
    source_folders: tuple[Path, ...],
    top: int,
    full: bool,
    with_findings: bool,
    output: Path | None,
    **options: Any,
) -> None:
    """Estimate a step's time on a TPU.

    DUMP is an HLO file, an --xla_dump_to folder, or - for standard input. A script is dumped first:

    hlotool analyze train.py --chip v6e-256 -- --batch 1024
    """
    if source_folders and form != "html":
        raise click.UsageError("--source is for the page: add -o report.html.")
    budget = take_budget(options)
    module = _module(dump, sample, options)
    result = estimate(module, **options)
    if form in ("json", "baseline"):
        found = {"findings": [finding.to_dict() for finding in findings(result)]} if with_findings else {}
        stored = whole_input(result) if form == "baseline" else linked_input(result, output)
        text = json_text(result.to_dict() | found | stored)
    elif form == "html":
        text = estimate_html(result, findings(result), source_folders=source_folders, log=say)
    elif form == "perfetto":
        text = estimate_trace(result)
    elif form == "hlo":
        text = str(result.module)
    else:
        text = estimate_text(result, findings(result), top=top, full=full, **terminal_style(output))
    write_result(text, output)
    # This moves all objects to the oldest generation, which spares a collection just before the exit.
    gc.freeze()
    gc.unfreeze()
    enforce(budget, result)


def _module(dump: str | None, sample: bool, options: dict[str, Any]) -> Module:
    if sample == (dump is not None):
        raise click.UsageError("Give either a DUMP or --sample.")
    if dump is not None:
        return take_modules(options, dump)[0]
    with as_file(files("hlotool") / "samples" / "transformer.hlo.xz") as path:
        [module] = take_modules(options, str(path))
    module.loaded_as = ("--sample",)
    return module
