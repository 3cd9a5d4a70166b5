"""Runs pipelines on one module, and times what comes out."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from hlotool.compiler import estimate_once_compiled
from hlotool.compiler.context import PassContext
from hlotool.costmodel.estimate import Estimate
from hlotool.costmodel.model import CostModel
from hlotool.costmodel.remembering import RememberingModel
from hlotool.hlo import HloError, Module
from hlotool.machine.options import ModelOptions
from hlotool.passes.cleanup import to_dataflow
from hlotool.rewrite.base import Pass, name_of
from hlotool.rewrite.manager import PassReport, run_pass
from hlotool.tools.analyze.machine import machine_for
from hlotool.tools.analyze.modelling import cost_model


@dataclass(frozen=True)
class Outcome:
    modules: tuple[Module, ...]
    """The input, and then the result of each pass."""
    reports: tuple[PassReport, ...] = ()

    @property
    def module(self) -> Module:
        return self.modules[-1]

    def first(self, count: int) -> Outcome:
        return Outcome(self.modules[: count + 1], self.reports[:count])

    @property
    def kept_by_xla(self) -> Outcome:
        """Up to the last change that XLA wouldn't do over."""
        kept = (n for n, report in enumerate(self.reports, 1) if report.changed and not report.redone_by_xla)
        return self.first(max(kept, default=0))


class Trials:
    """Runs pipelines on one module, and remembers each step, which other pipelines may share."""

    def __init__(self, start: Module, force: bool, options: ModelOptions) -> None:
        self.start, self._force, self.options = start, force, options
        self._steps: list[tuple[Module, Pass, tuple[Module, PassReport]]] = []
        self._estimates: dict[tuple[Module, bool], Estimate] = {}
        self._taken_apart: dict[Module, Module] = {}

    @cached_property
    def cost(self) -> CostModel:
        return RememberingModel(cost_model(self.start, **self.options))

    def run(self, pipeline: Sequence[Pass], dump_to: Path | None = None, *, reuse: bool = False) -> Outcome:
        outcome = Outcome((self.start,))
        if dump_to:
            _dump(dump_to, 0, "input", str(self.start))
        for number, chosen in enumerate(pipeline, 1):
            source = outcome.module
            step = next((done for m, p, done in self._steps if reuse and m is source and p == chosen), None)
            if step is None:
                dump = partial(_dump, dump_to, number, name_of(chosen)) if dump_to else None
                step = self.run_one(source, chosen, dump)
                self._steps.append((source, chosen, step))
                if step[0].is_scheduled and not source.is_scheduled:
                    step[0].hints["scheduler"] = "hlotool"  # so that it isn't taken for the compiler's work
                if chosen.needs_dataflow and step[1].changed:
                    self._keep_machine(step[0])
            outcome = Outcome((*outcome.modules, step[0]), (*outcome.reports, step[1]))
        return outcome

    def run_one(
        self, source: Module, chosen: Pass, dump: Callable[[str], None] | None
    ) -> tuple[Module, PassReport]:
        context = PassContext(lambda: self.cost, force=self._force)
        return run_pass(source, chosen, context, to_dataflow, dump=dump)

    def in_best_order(self, pipeline: Sequence[Pass]) -> tuple[Pass, ...]:
        """Of the two decompositions that lead it, the first takes the collectives that suit both."""
        first, second, *rest = pipeline
        alone = self.run([first], reuse=True).module
        if alone is not self.start:
            other = self.run([second], reuse=True).module
            if other is not self.start and self.seconds(other) < self.seconds(alone):
                return second, first, *rest
        return tuple(pipeline)

    def _keep_machine(self, result: Module) -> None:
        """A rewrite may remove the replica groups or the configs that the machine was read from."""
        before, after = self.cost.machine, machine_for(result, self.options)[0]
        if before.mesh and after.mesh != before.mesh:
            result.hints["mesh"] = ",".join(map(str, before.mesh))
        if after.vmem_limit != before.vmem_limit:
            result.hints["vmem_limit"] = f"{before.vmem_limit >> 10}KiB"

    def estimate(self, module: Module, *, as_is: bool = False) -> Estimate:
        key = module, as_is
        if key not in self._estimates:
            # One model for all, where they are for one machine: it remembers routes, tiles and kernels.
            is_alike = (
                not self.start.is_scheduled
                and machine_for(module, self.options)[0].mesh == self.cost.machine.mesh
            )
            cost = self.cost if is_alike else cost_model(module, **self.options)
            self._estimates[key] = estimate_once_compiled(module, cost, as_is=as_is)
        return self._estimates[key]

    def seconds(self, module: Module, *, as_is: bool = False) -> float:
        return self.estimate(module, as_is=as_is).step_seconds

    def outgrows_hbm(self, module: Module) -> bool:
        is_new = module is not self.start
        return is_new and not self.estimate(module).fits_hbm and self.estimate(self.start).fits_hbm

    def once_compiled(self, outcome: Outcome) -> float:
        """The step that a TPU would run: our fusions and our order are lost on the way there."""
        kept = outcome.kept_by_xla
        if any(report.changed and report.redone_by_xla for report in kept.reports):
            return self._seconds_taken_apart(kept.module)
        return self.seconds(kept.module)

    def baseline(self, outcome: Outcome) -> float:
        """A pass that undoes a compile gets no credit where the prediction is kinder than the compiler."""
        kept, seconds = outcome.kept_by_xla, self.seconds(self.start)
        is_redone = any(report.changed and report.redone_by_xla for report in kept.reports)
        if self.start.is_scheduled and (is_redone or not kept.module.is_scheduled):
            return min(seconds, self._seconds_taken_apart(self.start))
        return seconds

    def _seconds_taken_apart(self, module: Module) -> float:
        if module not in self._taken_apart:
            self._taken_apart[module] = copy = module.copy()
            to_dataflow(copy, PassContext(self.cost).quiet())
            self._keep_machine(copy)
        return self.seconds(self._taken_apart[module])

    def timed(self, outcome: Outcome) -> tuple[PassReport, ...]:
        reports = []
        for number, report in enumerate(outcome.reports):
            before, after = outcome.first(number), outcome.first(number + 1)
            if report.changed:
                is_first = not before.kept_by_xla.reports
                start = self.baseline(after) if is_first else self.once_compiled(before)
                seconds = compiled = start, self.once_compiled(after)
                if report.timed_as_written:
                    seconds = self.seconds(before.module, as_is=True), self.seconds(after.module, as_is=True)
                report = replace(report, seconds=seconds, seconds_once_compiled=compiled)
            reports.append(report)
        return tuple(reports)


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
