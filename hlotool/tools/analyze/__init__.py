"""`hlotool.estimate`: a module's step time on a machine."""

from __future__ import annotations

from typing import Unpack

from hlotool.compiler import estimate_once_compiled
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module, verify
from hlotool.hlo.gc_pause import gc_paused
from hlotool.machine.options import ModelOptions, takes
from hlotool.tools.analyze.modelling import cost_model, warm_up_for_kernels


@takes(ModelOptions)
def estimate(module: Module, *, as_is: bool = False, **options: Unpack[ModelOptions]) -> Estimate:
    """What `hlotool analyze` reports. The module is left as it is; docs/library.md lists the options."""
    with gc_paused():
        warm_up_for_kernels(module)
        verify(module)
        return estimate_once_compiled(module, cost_model(module, **options), as_is=as_is)
