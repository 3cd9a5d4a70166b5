"""`hlotool.jit`: like `jax.jit`, but what runs is the partitioned program after our passes."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hlotool.hlo import Module
from hlotool.machine.options import ModelOptions, options_of
from hlotool.passes.choosing import PassLike, choose_passes
from hlotool.tools.jit.planning import DECOMPOSITIONS, Planner
from hlotool.tools.opt import Optimization
from hlotool.xla.jit.notices import Notices
from hlotool.xla.jit.step import Step

_REDONE_BY_XLA = {
    "fusion": "XLA fuses the program again, so the fusions made here are not the ones that run",
    "schedule": "XLA schedules the program again, so the order set here is lost; hlotool.inside_xla keeps it",
}


def jit(
    function: Callable[..., Any] | None = None,
    /,
    passes: PassLike | Iterable[PassLike] | None = None,
    *,
    force: bool = False,
    dump_to: str | os.PathLike[str] | None = None,
    on_rewrite: Callable[[Optimization], object] | None = None,
    **options: Any,
) -> Any:
    """`function`, jitted, with `passes` (by default both decompositions) run on its partitioned program.

    `options` are those of `jax.jit`, and the machine options of `estimate`. `on_rewrite` gets each
    rewritten module with the report of its passes. Without `function`, this returns a decorator.
    """
    if function is None:
        return functools.partial(
            jit, passes=passes, force=force, dump_to=dump_to, on_rewrite=on_rewrite, **options
        )
    pipeline = choose_passes(DECOMPOSITIONS if passes is None else passes)
    for chosen in pipeline:
        if chosen.name in _REDONE_BY_XLA:
            warnings.warn(f"hlotool.jit: {_REDONE_BY_XLA[chosen.name]}", stacklevel=2)
    machine: Any = {name: options.pop(name) for name in options_of(ModelOptions).keys() & options.keys()}

    folder = None if dump_to is None else Path(dump_to)
    planner = Planner(pipeline, passes is None and not force, force, folder, machine, on_rewrite is not None)
    notices = Notices(getattr(function, "__name__", "the function"))

    def rewrite(step: Step) -> tuple[Module | None, dict[str, Any]]:
        plan = planner.plan(step)
        if plan.why_not:
            notices.not_rewritten(plan.why_not)
        if on_rewrite and plan.report:
            on_rewrite(plan.report)
        return plan.module, plan.flags

    from hlotool.xla.jit.function import RewrittenFunction  # imports JAX

    return RewrittenFunction(function, rewrite, notices, options)
