"""`hlotool.estimate`: a module's step time on a machine."""

from __future__ import annotations

from typing import Unpack

from hlotool.compiler import estimate_once_compiled
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module, verify
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.stages import is_predicted
from hlotool.machine.options import ModelOptions, takes
from hlotool.tools.analyze.modelling import cost_model, named_custom_calls, warm_up_for_kernels
from hlotool.tools.analyze.predicted import record_machine, record_trip_counts
from hlotool.tools.analyze.request import REQUESTS, Request


@takes(ModelOptions)
def estimate(module: Module, *, as_is: bool = False, **options: Unpack[ModelOptions]) -> Estimate:
    """What `hlotool analyze` reports. The module is left as it is; docs/library.md lists the options."""
    with gc_paused():
        warm_up_for_kernels(module)
        verify(module)
        if options.get("custom_calls"):
            options["custom_calls"] = named_custom_calls(module, options, as_is=as_is)
        cost = cost_model(module, **options)
        result = estimate_once_compiled(module, cost, as_is=as_is)
        if result.module is not module and is_predicted(result.module):
            record_machine(result.module, cost.machine)
            if options.get("trip_counts"):
                record_trip_counts(result.module, cost)
        REQUESTS[result] = Request(module, options, cost.machine.chip, as_is)
        return result
