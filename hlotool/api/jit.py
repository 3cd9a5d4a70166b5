"""`hlotool.jit`: like `jax.jit`, but what runs is the partitioned program after our passes."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from hlotool.api.modelling import ModelOptions
from hlotool.api.optimizing import Optimization, optimize, run_passes
from hlotool.hlo import Module
from hlotool.passes.choosing import PassLike, choose_passes

DATAFLOW_PIPELINE = ("decompose-collectives", "over-decompose")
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
    pipeline = choose_passes(DATAFLOW_PIPELINE if passes is None else passes)
    for chosen in pipeline:
        if chosen.name in _REDONE_BY_XLA:
            warnings.warn(f"hlotool.jit: {_REDONE_BY_XLA[chosen.name]}", stacklevel=2)
    machine: Any = {name: options.pop(name) for name in ModelOptions.__optional_keys__ & options.keys()}

    def rewrite(module: Module) -> Module:
        if on_rewrite is None:
            return optimize(module, pipeline, force=force, dump_to=dump_to, **machine)
        outcome = run_passes(module, pipeline, force=force, dump_to=dump_to, **machine)
        on_rewrite(outcome)
        return outcome.module

    from hlotool.xla.jit.function import RewrittenFunction  # imports JAX

    return RewrittenFunction(function, rewrite, options)
