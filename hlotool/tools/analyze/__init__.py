"""`hlotool.estimate`: a module's step time on a machine."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module, stages, verify
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.late_binding import with_operands_bound
from hlotool.tools.analyze.modelling import ModelOptions, cost_model, warm_up_for_kernels


def estimate(module: Module, *, as_is: bool = False, **options: Unpack[ModelOptions]) -> Estimate:
    """What `hlotool analyze` reports. The module is left as it is; docs/library.md lists the options."""
    with gc_paused():
        warm_up_for_kernels(module)
        verify(module)
        cost = cost_model(module, **options)
        timed = with_operands_bound(module)
        notes: list[str] = []
        if (
            not module.is_scheduled
            or "scheduler" in module.hints
            or cost.machine.collectives != "as-compiled"
        ):
            from hlotool.compiler.preparing import prepare  # a compiled dump needn't load the passes

            timed, notes = prepare(timed, cost, as_is=as_is)
        result = cost.estimate(timed)
    assumptions = dict.fromkeys([*cost.machine.assumptions, *module.notes, *notes, *result.assumptions])
    return replace(result, stage=stages.stage(module), assumptions=tuple(assumptions))
