"""Gives a loop's transfers with the host a whole trip to run in.

Each write to the host moves to the trip after, and each read from it to the trip before.

Evidence: all eight compiled steps that offload activations are so, whatever their flags and however short
of memory. In none of the fourteen does a collective within a slice cross trips.
"""

from __future__ import annotations

from hlotool.analysis.effects import main_computations
from hlotool.hlo import Module
from hlotool.passes.schedule.early_gathers import EarlyGathers
from hlotool.passes.schedule.late_reductions import LateReductions
from hlotool.passes.schedule.policy import Policy
from hlotool.passes.schedule.queries import ModuleQueries
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.loop import Loop

_TRANSFERS = ("dynamic-slice-done", "dynamic-update-slice-done")


def run(module: Module, context: PassContext) -> list[str]:
    loops = [loop for computation in main_computations(module) for loop in computation.find("while")]
    loops = [loop for loop in loops if loop.callee("body").find(*_TRANSFERS)]
    if not loops:
        return []
    queries = ModuleQueries(module, context, Policy(context), buffers_assigned=False)
    for instruction in loops:
        for kind in (EarlyGathers, LateReductions):
            loop = Loop(instruction)
            refusals = {} if loop.obstacle() else kind.refusals(loop, loop.body.find(*_TRANSFERS), queries)
            if movable := [done for done, reason in refusals.items() if not reason]:
                rewrite = kind(loop, movable, queries)
                instruction = rewrite.commit()
                loop.keep_names(rewrite.copies, rewrite.body)
                queries.loops_changed()
    module.remove_unused_computations()
    return []
