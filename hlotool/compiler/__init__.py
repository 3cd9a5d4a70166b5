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
from hlotool.hlo.stages import is_predicted, other_backend, stage

_PREDICTED = "The module is hlotool's prediction of what the TPU compiler would make, not a real compile."
TIMED_AS_WRITTEN = (
    "hlotool's own schedule is timed as written, though XLA would redo it. "
    "The gain that would reach a TPU is on the line 'Modelled step' of `hlotool opt`."
)
_BY_SCHEDULER = {"predicted": [_PREDICTED], "hlotool": [TIMED_AS_WRITTEN]}


def estimate_once_compiled(module: Module, cost: CostModel, *, as_is: bool = False) -> Estimate:
    """What the module would cost on a TPU: `analyze` and the passes both ask this. It isn't edited."""
    with gc_paused():
        timed = given = with_operands_bound(module)
        assumed: list[str] = []
        if not _is_final(module, cost.machine.collectives):
            from hlotool.compiler.stages import predict

            timed, assumed = predict(given, cost, as_is=as_is)
            if timed is not given and timed.is_scheduled:
                timed.hints["scheduler"] = "predicted"
        result = cost.estimate(timed)
        if timed is not given:
            from hlotool.compiler.own_shards import with_doubts

            result = with_doubts(result)
    assumed = _BY_SCHEDULER.get(module.hints.get("scheduler", ""), []) + assumed
    assumptions = dict.fromkeys([*cost.machine.assumptions, *module.notes, *assumed, *result.assumptions])
    return replace(result, stage=stage(module), assumptions=tuple(assumptions))


def _is_final(module: Module, collectives: str) -> bool:
    if is_predicted(module):
        return collectives == module.hints.get("collectives", "as-compiled")
    is_compiled = module.is_scheduled and "scheduler" not in module.hints and not other_backend(module)
    return is_compiled and collectives == "as-compiled"
