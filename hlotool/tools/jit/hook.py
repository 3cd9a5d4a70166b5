"""`hlotool.inside_xla`: runs passes in the middle of XLA's own compilation."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Unpack

from hlotool.compiler.context import PassContext
from hlotool.hlo import HloError, Module, verify
from hlotool.machine.options import ModelOptions, takes
from hlotool.passes.choosing import PassLike, choose_passes
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.schedule import Schedule
from hlotool.rewrite.base import Pass, name_of
from hlotool.rewrite.manager import PassReport, run_pass
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.jit.hook_layouts import check_layouts_kept

Stage = Literal["before-scheduler", "after-scheduler"]

# They drop or merge copies, or build instructions, and count on a compiler to lay the result out.
_IGNORE_LAYOUTS = ("cleanup", "cse", "inline", "reduce-scatter", "simplify")


@dataclass(frozen=True)
class Rewritten:
    """One module that XLA handed over, and what it got back."""

    platform: str
    before: Module
    after: Module
    passes: tuple[PassReport, ...]


@takes(ModelOptions)
@contextlib.contextmanager
def inside_xla(
    passes: PassLike | Iterable[PassLike],
    *,
    stage: Stage | None = None,
    modules: str = "",
    force: bool = False,
    must_run: bool = True,
    **options: Unpack[ModelOptions],
) -> Iterator[list[Rewritten]]:
    """Runs `passes` on whatever JAX compiles in the block, and yields a list that records each module.

    `modules` is a regular expression that picks modules by name, such as "train_step". `stage` is
    "after-scheduler" by default if `schedule` is among the passes, and otherwise "before-scheduler".
    If the passes never ran, or XLA compiled a module without them, leaving the block raises an HloError,
    or only warns if `must_run` is false.
    """
    pipeline = choose_passes(passes)
    after_scheduler = _is_after_scheduler(pipeline, stage)
    pipeline = [_for_a_compiled_module(chosen) for chosen in pipeline]
    try:
        pattern = re.compile(modules)
    except re.error as error:
        raise HloError(f"modules={modules!r} is not a regular expression: {error}") from None
    record: list[Rewritten] = []

    def rewrite(module: Module, platform: str) -> Module | None:
        record.append(_run(module, platform, pipeline, force, options))
        return None if record[-1].after is module else record[-1].after

    from hlotool.xla.hook import Hook, registered, why_missed  # imports JAX

    hook = Hook(rewrite, wants=lambda name: bool(pattern.search(name)))
    with registered(hook, after_scheduler=after_scheduler):
        yield record
    names = ", ".join(map(name_of, pipeline))
    if hook.missed:
        problem = HloError(f"{names} never ran on {', '.join(hook.missed[:5])}", hint=why_missed())
    elif not record:
        nothing = f"nothing named like {modules!r}" if modules else "nothing"
        problem = HloError(
            f"{names} never ran: JAX compiled {nothing} in the block",
            hint="Call or compile the function inside it. What `.compile()` returned earlier stays as it is.",
        )
    else:
        return
    if must_run:
        raise problem
    warnings.warn(str(problem), stacklevel=3)


def _is_after_scheduler(pipeline: list[Pass], stage: str | None) -> bool:
    schedules = any(isinstance(chosen, Schedule) for chosen in pipeline)
    if stage not in (None, "before-scheduler", "after-scheduler"):
        raise HloError(f"unknown stage {stage!r}", hint="Give before-scheduler or after-scheduler.")
    if schedules and stage == "before-scheduler":
        raise HloError("XLA's scheduler would undo `schedule`", hint='Give stage="after-scheduler".')
    return schedules or stage == "after-scheduler"


def _for_a_compiled_module(chosen: Pass) -> Pass:
    """XLA has fused and laid out the module by now, and will do neither again."""
    if chosen.needs_dataflow or chosen.name in ("fusion", "unfuse"):
        raise HloError(
            f"{name_of(chosen)} can't run inside XLA, which hands a module over only after fusing it",
            hint="hlotool.jit runs rewrites of dataflow. The two can be combined.",
        )
    if chosen.name in _IGNORE_LAYOUTS:
        raise HloError(
            f"{name_of(chosen)} can't run inside XLA, which by then relies on each copy and layout",
            hint="XLA has done the same clean-up by itself. Of the clean-ups, only dce can run there.",
        )
    return replace(chosen, reorder_only=True) if isinstance(chosen, Schedule) else chosen


def _run(
    before: Module, platform: str, pipeline: list[Pass], force: bool, options: ModelOptions
) -> Rewritten:
    before.hints["partitioner"] = platform
    verify(before)
    cost = functools.cache(lambda: cost_model(before, **options))
    after, reports = before, []
    for chosen in pipeline:
        after, report = run_pass(after, chosen, PassContext(cost, force=force), to_dataflow)
        if report.changed:
            check_layouts_kept(before, after, report.name)
        reports.append(report)
    return Rewritten(platform, before, after, tuple(reports))
