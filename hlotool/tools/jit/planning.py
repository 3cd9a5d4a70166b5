"""What `hlotool.jit` hands to the TPU compiler: a rewritten module, and the flags that let its gain survive.

Chunks hide a collective only if XLA runs it asynchronously, and on most chips it doesn't unless told to.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hlotool.hlo import HloError, Module, verify
from hlotool.machine.chip import load_chip
from hlotool.machine.flag_text import read_flags
from hlotool.machine.flags import COLLECTIVE_FLAGS, VMEM_LIMIT_FLAG, flags_for_collectives, safe_driver
from hlotool.machine.machine import DEFAULT_CHIP, vmem_limit_bytes
from hlotool.machine.options import ModelOptions
from hlotool.rewrite.base import Pass
from hlotool.tools.jit.remembered import RememberedTrials
from hlotool.tools.opt import Optimization, keep_machine
from hlotool.tools.opt.trials import Outcome
from hlotool.units import seconds_text
from hlotool.xla.jit.step import Step

DECOMPOSITIONS = ("decompose-collectives", "over-decompose")
_DEFAULT_MODE = "as-compiled"
_ON_COLLECTIVES = {name for flags in COLLECTIVE_FLAGS.values() for name in flags}
# XLA treats the flags as requests, and may still block. A ring of permutes needs none, so it wins a near tie.
_WORTH_FLAGS = 1.03
_WORTH_A_SEARCH = 0.01  # of the step


@dataclass(frozen=True)
class Plan:
    module: Module | None
    """None leaves the program as JAX made it."""
    flags: dict[str, Any]
    why_not: str = ""
    report: Optimization | None = None


@dataclass(frozen=True)
class Planner:
    pipeline: list[Pass]
    is_ours: bool
    """Whether the pipeline is the default one, which is ours to reorder or drop."""
    force: bool
    dump_to: Path | None
    options: ModelOptions
    wants_report: bool

    def plan(self, step: Step) -> Plan:
        options = _beside(self.options, step.flags)
        if self.is_ours and step.devices == 1 and not (self.wants_report or self.dump_to):
            return Plan(None, _flags(options, step), "nothing pays: it runs on one device")
        try:
            module = step.module()
        except HloError as error:
            if self.force:
                raise
            return Plan(None, _flags(options, step), error.message.partition("\n")[0])
        verify(module)
        plain = RememberedTrials(module, self.force, options)
        machine = plain.cost.machine
        untouched = Outcome((module,))
        if self.is_ours and not self.dump_to:
            figures = plain.figures(module)
            if figures.most_hidden_seconds <= _WORTH_A_SEARCH * figures.seconds:
                why = f"overlap could save at most {_WORTH_A_SEARCH:.0%} of the step"
                return self._plan(step, plain, plain, untouched, f"nothing pays: on {machine}, {why}")

        flagged = plain
        if driver := self._driver_to_ask_for(plain):
            flagged = RememberedTrials(module, self.force, options | {"collectives": driver})
        pipeline = flagged.in_best_order(self.pipeline) if self.is_ours else self.pipeline
        outcome = flagged.run(pipeline, self.dump_to, reuse=self.is_ours and not self.dump_to)
        if not any(report.changed for report in outcome.reports):
            why = (
                f"nothing pays: on {machine}, no ring or chunk gains"
                if self.is_ours
                else "no pass changed it"
            )
            return self._plan(step, plain, plain, outcome, why if self.pipeline else "")
        best = plain
        if flagged is not plain and flagged.once_compiled(outcome) * _WORTH_FLAGS < plain.once_compiled(
            outcome
        ):
            best = flagged
        if self.is_ours and (fault := _fault(plain, best, outcome)):
            return self._plan(step, plain, plain, untouched, f"nothing pays: on {machine}, {fault}")
        return self._plan(step, plain, best, outcome)

    def _driver_to_ask_for(self, plain: RememberedTrials) -> str | None:
        machine = plain.cost.machine
        is_settled = "collectives" in self.options or _ON_COLLECTIVES & dict(machine.flags).keys()
        decomposes = any(chosen.name in DECOMPOSITIONS for chosen in self.pipeline)
        if is_settled or not decomposes or "all-reduce" in machine.chip.asynchronous_by_default:
            return None
        return safe_driver(machine.chip)

    def _plan(
        self, step: Step, plain: RememberedTrials, best: RememberedTrials, outcome: Outcome, why_not: str = ""
    ) -> Plan:
        is_changed = any(report.changed for report in outcome.reports)
        module = outcome.module if is_changed or self.force else None
        report = _report(plain, best, outcome, why_not) if self.wants_report else None
        return Plan(module, _flags(best.options, step), why_not, report)


def _fault(plain: RememberedTrials, best: RememberedTrials, outcome: Outcome) -> str | None:
    before, after = plain.baseline(outcome), best.once_compiled(outcome)
    if after >= before:
        return f"the best rewrite is modelled at {seconds_text(after)}, against {seconds_text(before)}"
    if after >= best.baseline(outcome):
        return f"no rewrite beats the flags alone, which collectives={best.cost.machine.collectives!r} sets"
    return "the rewritten step would no longer fit in HBM" if best.outgrows_hbm(outcome.module) else None


def _report(plain: RememberedTrials, best: RememberedTrials, outcome: Outcome, why_not: str) -> Optimization:
    machine = best.cost.machine
    notes = [f"No rewrite was kept: {why_not}."] if why_not else []
    if best is not plain:
        notes.append(
            f"For a TPU it is compiled with {machine.collectives} collectives, "
            f"which alone would make the step {seconds_text(best.baseline(outcome))}."
        )
    result = outcome.module.copy()
    keep_machine(result, best.start, **best.options)
    seconds = plain.baseline(outcome), best.once_compiled(outcome)
    as_written = plain.seconds(plain.start), best.seconds(outcome.module)
    notes += machine.assumptions
    return Optimization(result, best.timed(outcome), tuple(notes), str(machine), seconds, as_written)


def _beside(options: ModelOptions, users: Mapping[str, Any]) -> ModelOptions:
    """The flags that the user gives the compiler win. One on collectives ousts all others on them."""
    merged, given = options.copy(), read_flags(options.get("flags"))
    if users.keys() & _ON_COLLECTIVES:
        merged.pop("collectives", None)
        given = {name: value for name, value in given.items() if name not in _ON_COLLECTIVES}
    if VMEM_LIMIT_FLAG in users:
        merged.pop("vmem_limit", None)
    return merged | {"flags": given | read_flags(users)}


def _flags(options: ModelOptions, step: Step) -> dict[str, Any]:
    chip = load_chip(options.get("chip") or step.chip or DEFAULT_CHIP)
    flags = flags_for_collectives(options.get("collectives") or _DEFAULT_MODE, chip)
    flags |= read_flags(options.get("flags"))
    if (limit := options.get("vmem_limit")) is not None:
        flags[VMEM_LIMIT_FLAG] = vmem_limit_bytes(limit) // 1024
    return {name: value for name, value in flags.items() if name not in step.flags}
