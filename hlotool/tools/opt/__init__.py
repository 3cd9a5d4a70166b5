"""`hlotool.optimize`: a module after a pipeline of passes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from hlotool.compiler.partitioning import partitioned
from hlotool.hlo import HloError, Module, verify
from hlotool.hlo.late_binding import with_operands_bound
from hlotool.hlo.stages import is_predicted, stage
from hlotool.machine.options import MachineOptions, ModelOptions, options_of, takes
from hlotool.passes.choosing import PassLike, choose_passes
from hlotool.passes.registry import DEFAULT_PIPELINE
from hlotool.rewrite.base import Pass
from hlotool.rewrite.manager import PassReport
from hlotool.tools.analyze.machine import machine_for
from hlotool.tools.analyze.predicted import record_machine
from hlotool.tools.opt.trials import Outcome, Trials
from hlotool.units import seconds_text

_AS_GOOD = 1.005  # how much slower than the compiler's our own fusions and order may be


@dataclass(frozen=True)
class Optimization:
    """A rewritten module, and the report that `hlotool opt` prints."""

    module: Module
    passes: tuple[PassReport, ...] = ()
    notes: tuple[str, ...] = ()
    machine: str = ""
    seconds: tuple[float, float] | None = None
    """The step before and after, once compiled: only what would reach a TPU. None where no pass ran."""
    seconds_as_written: tuple[float, float] | None = None
    """What `estimate` gives for the input and for `module`, with any fusions and order of ours."""


@takes(ModelOptions)
def optimize(
    module: Module,
    passes: PassLike | Iterable[PassLike] | None = None,
    *,
    force: bool = False,
    dump_to: str | os.PathLike[str] | None = None,
    **options: Unpack[ModelOptions],
) -> Module:
    """A new module, after `passes` or else the default pipeline. The argument is left as it is.

    `force` rewrites wherever it is legal, whether or not it pays. `dump_to` is a folder for the text
    after each pass. The other options describe the machine, as for `estimate`.
    """
    return _optimize(module, passes, force, dump_to, options, timed=False).module


@takes(ModelOptions)
def run_passes(
    module: Module,
    passes: PassLike | Iterable[PassLike] | None = None,
    *,
    force: bool = False,
    dump_to: str | os.PathLike[str] | None = None,
    **options: Unpack[ModelOptions],
) -> Optimization:
    """`optimize`, with what each pass changed and gained, and why it left each candidate alone."""
    return _optimize(module, passes, force, dump_to, options, timed=True)


def _optimize(
    module: Module,
    passes: PassLike | Iterable[PassLike] | None,
    force: bool,
    dump_to: str | os.PathLike[str] | None,
    options: ModelOptions,
    *,
    timed: bool,
) -> Optimization:
    if not isinstance(module, Module):
        raise TypeError(f"expected a module from hlotool.parse or hlotool.load, not {type(module).__name__}")
    if is_predicted(module):
        raise HloError(
            "this is a prediction of the TPU compiler's work, which may not compute the same results",
            source=module.source,
            hint="Rewrite the dump that it was made from.",
        )
    pipeline = tuple(choose_passes(DEFAULT_PIPELINE if passes is None else passes))
    if not pipeline:
        return Optimization(module.copy())
    verify(module)
    given, notes = partitioned(module)
    start = with_operands_bound(given)  # or no pass would see the collectives on SparseCore
    trials = Trials(start, force, options)
    if options:
        trials.cost.machine  # noqa: B018 - a bad option is the user's fault, not that of the first pass to ask
    is_ours = passes is None and not force
    pipeline = trials.in_best_order(pipeline) if is_ours else pipeline
    folder = None if dump_to is None else Path(dump_to)
    outcome = trials.run(pipeline, folder, reuse=is_ours and not folder)
    if is_ours:
        outcome, note = _never_worse(trials, pipeline, outcome)
        notes += note
    result = given if outcome.module is start else outcome.module
    result = result.copy() if result is module else result
    if outcome.module is not start:
        keep_machine(result, module, **options)
    if not timed:
        return Optimization(result)
    seconds = trials.baseline(outcome), trials.once_compiled(outcome)
    as_written = trials.seconds(start), trials.seconds(outcome.module)
    machine = trials.cost.machine
    notes += machine.assumptions
    return Optimization(result, trials.timed(outcome), tuple(notes), str(machine), seconds, as_written)


def keep_machine(result: Module, source: Module, **options: Unpack[ModelOptions]) -> None:
    """Writes the machine that the options describe into the result, so that it needn't be given again."""
    if not any(options.get(name) not in (None, "as-compiled", {}) for name in options_of(MachineOptions)):
        return
    (machine, compiled_limit), hints = machine_for(source, options), result.hints
    record_machine(result, machine)
    # A compiled module's limit says how its tiles were chosen, which only compiling it again would change.
    # Where the dump doesn't tell it, the given limit is taken to be that one.
    if compiled_limit and stage(result) == "compiled" and "scheduler" not in hints:
        result.hints.pop("vmem_limit", None)
    if "vmem_limit" in hints and hints.get("chip", machine.chip.name) == machine.chip.name:
        result.hints.setdefault("vmem_limit", hints["vmem_limit"])


def _never_worse(trials: Trials, pipeline: tuple[Pass, ...], whole: Outcome) -> tuple[Outcome, list[str]]:
    """Each pass judges its own rewrites, but only an estimate of the result shows how they add up."""
    best, notes = whole, []
    if fault := _fault(trials, whole.kept_by_xla.module, trials.baseline(whole)):
        best = trials.run([chosen for chosen in pipeline if chosen.redone_by_xla], reuse=True)
        notes.append(f"With the decompositions, {fault}.")
    bar = min(trials.seconds(trials.start), trials.once_compiled(best) * _AS_GOOD)
    if fault := _fault(trials, best.module, bar):
        best = best.first(sum(not report.redone_by_xla for report in best.reports))
        notes.append(f"With hlotool's fusions and order in place of the compiler's, {fault}.")
    kept = ", ".join(report.name for report in best.reports if report.changed)
    notes.append(f"Only {kept} ran." if kept else "The module is left as it was.")
    return best, [] if best is whole else [" ".join(notes)]


def _fault(trials: Trials, module: Module, bar: float) -> str | None:
    if (seconds := trials.seconds(module)) > bar:
        return f"the step was modelled as slower, at {seconds_text(seconds)}"
    return "the step would no longer fit in HBM" if trials.outgrows_hbm(module) else None
