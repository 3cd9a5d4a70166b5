"""`hlotool.optimize`: a module after a pipeline of passes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Unpack

from hlotool.compiler import estimate_once_compiled
from hlotool.compiler.context import PassContext
from hlotool.compiler.partitioning import partitioned
from hlotool.costmodel.model import CostModel
from hlotool.costmodel.remembering import RememberingModel
from hlotool.hlo import HloError, Module, verify
from hlotool.hlo.late_binding import with_operands_bound
from hlotool.hlo.stages import is_predicted, stage
from hlotool.machine.options import MachineOptions, ModelOptions, options_of, takes
from hlotool.passes.choosing import PassLike, choose_passes
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.registry import DEFAULT_PIPELINE
from hlotool.rewrite.base import Pass, name_of
from hlotool.rewrite.manager import PassReport, run_pass
from hlotool.tools.analyze.machine import machine_for
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.analyze.predicted import record_machine

# Tried in turn where the model says that the default pipeline would lose.
_FALLBACKS = (
    "fusion,schedule(like_xla=true)",
    "decompose-collectives,over-decompose,fusion",
    "fusion",
)
_CLEAR_GAIN = 0.1  # of the step. Rewrites that gained this much in their trials needn't be tried without


@dataclass(frozen=True)
class Optimization:
    """A rewritten module, and the report that `hlotool opt` prints."""

    module: Module
    passes: tuple[PassReport, ...] = ()
    notes: tuple[str, ...] = ()
    machine: str = ""
    seconds: tuple[float, float] | None = None
    """What `estimate` gives before and after. None where no pass ran."""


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
    trials = _Trials(start, force, options)
    if options:
        trials.cost.machine  # noqa: B018 - a bad option is the user's fault, not that of the first pass to ask
    outcome = trials.run(pipeline, None if dump_to is None else Path(dump_to))
    if passes is None and not force:
        outcome, note = _never_worse(trials, pipeline, outcome)
        notes += note
    result = given if outcome.module is start else outcome.module
    result = result.copy() if result is module else result
    if outcome.module is not start:
        keep_machine(result, module, **options)
    if not timed:
        return Optimization(result)
    seconds = trials.seconds(start), trials.seconds(outcome.module)
    machine = trials.cost.machine
    return Optimization(result, trials.timed(outcome), (*notes, *machine.assumptions), str(machine), seconds)


def keep_machine(result: Module, source: Module, **options: Unpack[ModelOptions]) -> None:
    """Writes the machine that the options describe into the result, so that it needn't be given again."""
    if not any(options.get(name) not in (None, "as-compiled", {}) for name in options_of(MachineOptions)):
        return
    machine, hints = machine_for(source, options)[0], result.hints
    record_machine(result, machine)
    # A compiled module's limit says how its tiles were chosen, which only compiling it again would change.
    if stage(result) == "compiled" and "scheduler" not in hints:
        result.hints.pop("vmem_limit", None)
    if "vmem_limit" in hints and hints.get("chip", machine.chip.name) == machine.chip.name:
        result.hints.setdefault("vmem_limit", hints["vmem_limit"])


@dataclass(frozen=True)
class _Outcome:
    modules: tuple[Module, ...]
    """The input, and then the result of each pass."""
    reports: tuple[PassReport, ...] = ()

    @property
    def module(self) -> Module:
        return self.modules[-1]


class _Trials:
    """Runs pipelines on one module, and remembers each step, which other pipelines may share."""

    def __init__(self, start: Module, force: bool, options: ModelOptions) -> None:
        self.start, self._force, self._options = start, force, options
        self._steps: list[tuple[Module, Pass, tuple[Module, PassReport]]] = []
        self._seconds: dict[tuple[Module, bool], float] = {}

    @cached_property
    def cost(self) -> CostModel:
        return RememberingModel(cost_model(self.start, **self._options))

    def run(self, pipeline: Sequence[Pass], dump_to: Path | None = None, *, reuse: bool = False) -> _Outcome:
        outcome = _Outcome((self.start,))
        if dump_to:
            _dump(dump_to, 0, "input", str(self.start))
        for number, chosen in enumerate(pipeline, 1):
            source = outcome.module
            step = next((done for m, p, done in self._steps if reuse and m is source and p == chosen), None)
            if step is None:
                dump = partial(_dump, dump_to, number, name_of(chosen)) if dump_to else None
                context = PassContext(lambda: self.cost, force=self._force, later_passes=pipeline[number:])
                step = run_pass(source, chosen, context, to_dataflow, dump=dump)
                self._steps.append((source, chosen, step))
                if step[0].is_scheduled and not source.is_scheduled:
                    step[0].hints["scheduler"] = "hlotool"  # so that it isn't taken for the compiler's work
                if chosen.needs_dataflow and step[1].changed:
                    self._keep_machine(step[0])
            outcome = _Outcome((*outcome.modules, step[0]), (*outcome.reports, step[1]))
        return outcome

    def _keep_machine(self, result: Module) -> None:
        """A rewrite may remove the replica groups or the configs that the machine was read from."""
        before, after = self.cost.machine, machine_for(result, self._options)[0]
        if before.mesh and after.mesh != before.mesh:
            result.hints["mesh"] = ",".join(map(str, before.mesh))
        if after.vmem_limit != before.vmem_limit:
            result.hints["vmem_limit"] = f"{before.vmem_limit >> 10}KiB"

    def seconds(self, module: Module, *, as_is: bool = False) -> float:
        key = module, as_is
        if key not in self._seconds:
            # One model for all, where they are for one machine: it remembers routes, tiles and kernels.
            is_alike = (
                not self.start.is_scheduled
                and machine_for(module, self._options)[0].mesh == self.cost.machine.mesh
            )
            cost = self.cost if is_alike else cost_model(module, **self._options)
            self._seconds[key] = estimate_once_compiled(module, cost, as_is=as_is).step_seconds
        return self._seconds[key]

    def timed(self, outcome: _Outcome) -> tuple[PassReport, ...]:
        reports = []
        for report, before, after in zip(outcome.reports, outcome.modules, outcome.modules[1:], strict=False):
            if report.changed:
                time = partial(self.seconds, as_is=report.timed_as_written)
                report = replace(report, seconds=(time(before), time(after)))
            reports.append(report)
        return tuple(reports)


def _never_worse(trials: _Trials, pipeline: tuple[Pass, ...], whole: _Outcome) -> tuple[_Outcome, list[str]]:
    """Each pass judges its own rewrites, but only an estimate of the result shows how they add up."""

    def seconds(outcome: _Outcome) -> float:
        return trials.seconds(outcome.module)

    bar = trials.seconds(trials.start)
    gains = [
        change.gain_seconds or 0.0 for r in whole.reports if not r.timed_as_written for change in r.changes
    ]
    if seconds(whole) <= bar and sum(gains) > _CLEAR_GAIN * seconds(whole):
        return whole, []
    best = min(trials.run([p for p in pipeline if not p.needs_dataflow], reuse=True), whole, key=seconds)
    if best.module is whole.module:
        best = whole  # the same module, with the reasons of the passes that declined
    fallbacks = iter(_FALLBACKS)
    while seconds(best) > bar:
        best = trials.run(choose_passes(next(fallbacks, "none")), reuse=True)
    if best is whole:
        return best, []
    kept = ", ".join(report.name for report in best.reports if report.changed)
    return best, [
        f"The whole default pipeline was modelled at {seconds(whole):.4g} s a step, and the input at "
        f"{bar:.4g} s. " + (f"Only {kept} ran." if kept else "The module is left as it was.")
    ]


def _dump(folder: Path, number: int, name: str, text: str) -> None:
    path = folder / f"{number:02}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)}.hlo"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", "surrogateescape")
    except OSError as error:
        raise HloError(
            f"can't write a dump: {error.strerror}",
            source=str(path),
            hint="Give a folder that you can write to.",
        ) from error
