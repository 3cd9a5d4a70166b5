"""The prediction of what the TPU compiler makes of a module. It may assume, and says what it assumed.

`stages` lists what it does. That is imported late, since a compiled dump needn't load the passes.
"""

from __future__ import annotations

from dataclasses import replace

from hlotool.costmodel.estimate import Estimate
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.late_binding import with_operands_bound
from hlotool.hlo.stages import other_backend, stage


def estimate_once_compiled(module: Module, cost: CostModel, *, as_is: bool = False) -> Estimate:
    """What the module would cost on a TPU: `analyze` and the passes both ask this. It isn't edited."""
    with gc_paused():
        timed = with_operands_bound(module)
        assumed: list[str] = []
        is_final = module.is_scheduled and "scheduler" not in module.hints and not other_backend(module)
        if not is_final or cost.machine.collectives != "as-compiled":
            from hlotool.compiler.stages import predict

            timed, assumed = predict(timed, cost, as_is=as_is)
        result = cost.estimate(timed)
    assumptions = dict.fromkeys([*cost.machine.assumptions, *module.notes, *assumed, *result.assumptions])
    return replace(result, stage=stage(module), assumptions=tuple(assumptions))
