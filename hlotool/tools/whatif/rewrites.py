"""The step after each of hlotool's passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hlotool.hlo import HloError
from hlotool.hlo.late_binding import with_operands_bound
from hlotool.machine.flags import safe_driver
from hlotool.machine.machine import Machine
from hlotool.passes.choosing import choose_passes
from hlotool.passes.registry import DEFAULT_PIPELINE
from hlotool.rewrite.base import Pass
from hlotool.tools.opt.trials import Trials
from hlotool.tools.whatif.result import Alternative, refusal
from hlotool.tools.whatif.study import Study

_ALL = "all, as hlotool opt"
_NEEDS = {
    "fusion": "nothing that can be set: XLA does its own fusion",
    "schedule": "a new compile inside hlotool.inside_xla(['schedule']), or XLA does its own scheduling",
    _ALL: "hlotool.jit(step), and a new compile",
}


def passes(study: Study) -> Iterator[Alternative]:
    trials = Trials(with_operands_bound(study.module), False, study.options)
    pipeline, gaining = choose_passes(DEFAULT_PIPELINE), 0
    for chosen in pipeline:
        # A scheduled module is timed as it stands, and the compiler would have fused it first.
        first = ["fusion(like_xla=true)"] if chosen.name == "schedule" and not study.is_compiled else []
        row = _row(study, trials, chosen.name, choose_passes([*first, chosen]))
        gaining += not row.refused and not chosen.redone_by_xla
        if row.refused and chosen.name == "over-decompose" and (driver := _driver_to_ask_for(study.machine)):
            overlapping = Trials(trials.start, False, study.options | {"collectives": driver})
            row = _row(study, overlapping, chosen.name, [chosen])
            row = row if row.refused else replace(row, notes=(f"with {driver} collectives",))
        yield row
    if gaining > 1:  # or together they would gain no more
        yield _row(study, trials, _ALL, [p for p in trials.in_best_order(pipeline) if not p.redone_by_xla])


def _driver_to_ask_for(machine: Machine) -> str | None:
    """Chunks hide no sum that blocks, so `hlotool.jit` sets the flags that let it overlap."""
    blocks = machine.collectives == "as-compiled" and not machine.overlaps("all-reduce")
    return safe_driver(machine.chip) if blocks else None


def _row(study: Study, trials: Trials, title: str, pipeline: list[Pass]) -> Alternative:
    study.progress(f"pass {title}")
    needs = _NEEDS.get(title, f"hlotool.jit(step, passes=[{title!r}]), and a new compile")
    try:
        outcome = trials.run(pipeline, reuse=True)
        if not outcome.reports[-1].changed and not outcome.kept_by_xla.reports:
            return refusal("passes", title, "finds nothing that pays")
        result = trials.estimate(outcome.module)
        control = trials.baseline(outcome)
    except HloError as error:
        return refusal("passes", title, error.message)
    base = study.base.step_seconds
    if not outcome.kept_by_xla.reports:
        written = result.step_seconds / base - 1 if base else 0.0
        row = study.row("passes", title, study.base, needs=needs, notes=("XLA redoes it",), ranked=False)
        return replace(row, change_as_written=written, within_error=False)
    row = study.row("passes", title, result, retimed=study.is_compiled, needs=needs)
    return replace(row, like_for_like_change=result.step_seconds / control - 1) if 0 < control < base else row
