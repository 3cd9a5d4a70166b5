"""The predicted compiler, as one ordered list of stages. Each has a file, which names its evidence.

A stage edits the module in place, and returns a sentence for each thing that it assumed. What comes out
is for timing only: it may not be the same program.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hlotool.compiler import (
    cleanup,
    combining,
    complex_numbers,
    copies,
    fusion,
    layouts,
    loop_motion,
    narrowing,
    offloading,
    ordering,
    own_shards,
    pipelining,
    rematerialization,
    scheduling,
    simplifications,
    sparsecore,
    stacked_weights,
    vmem,
    whole_reductions,
    windowed_einsum,
)
from hlotool.compiler.other_backends import undone
from hlotool.compiler.partitioning import partitioned
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Module, opcodes
from hlotool.hlo.stages import other_backend
from hlotool.passes.cleanup.layouts import is_laid_out
from hlotool.rewrite.base import PassContext


@dataclass(frozen=True)
class Stage:
    run: Callable[[Module, PassContext], list[str]]
    after_opt: bool = False
    """Whether it is still to come for a module that hlotool scheduled, since no rewrite may do it."""
    before_layouts: bool = False
    """Whether a module that the TPU compiler has laid out is past it."""


# `partitioning` and `other_backends` come before them all, and make new modules. `opt` needs only the first.
STAGES = (
    Stage(ordering.run),
    Stage(cleanup.run),
    Stage(own_shards.run),
    Stage(windowed_einsum.run),
    Stage(loop_motion.run),
    Stage(whole_reductions.run, after_opt=True),
    Stage(combining.run),
    Stage(offloading.run),
    Stage(simplifications.run, after_opt=True),
    Stage(stacked_weights.run, after_opt=True, before_layouts=True),
    Stage(complex_numbers.run, after_opt=True, before_layouts=True),
    Stage(layouts.run, after_opt=True, before_layouts=True),
    Stage(fusion.run),
    Stage(narrowing.run, after_opt=True, before_layouts=True),
    Stage(pipelining.run),
    Stage(copies.run, after_opt=True),
    Stage(sparsecore.run, after_opt=True),
    Stage(scheduling.run),
    Stage(rematerialization.run, after_opt=True),
    Stage(vmem.run, after_opt=True, before_layouts=True),
)

_NOT_COMPILED = (
    "The module isn't compiled, so hlotool fused and scheduled it as the TPU compiler would. "
    "--as-is times it as written."
)
_NEVER_FUSED = "The module was scheduled but never fused, so each op goes through HBM by itself."


def predict(module: Module, cost: CostModel, *, as_is: bool = False) -> tuple[Module, list[str]]:
    """The module to time, and sentences on what was assumed. The argument is left as it is."""
    result, assumed = partitioned(module)
    stages: list[Stage] = []
    if not as_is:
        result, undoing = undone(result)
        assumed += undoing
    elif backend := other_backend(result):
        assumed.append(f"The module was compiled for a {backend}, and is timed as that compiler left it.")
    if not as_is and not result.is_scheduled:
        stages += STAGES
        assumed.append(_NOT_COMPILED)
    elif not as_is and "scheduler" in result.hints:
        stages += [stage for stage in STAGES if stage.after_opt]
        if not result.find("fusion") and result.find(*opcodes.ELEMENTWISE):
            assumed.append(_NEVER_FUSED)
    mode = cost.machine.collectives
    if mode != "as-compiled" and Stage(scheduling.run) not in stages:
        stages.append(Stage(scheduling.run))
        assumed.append(f"The module was scheduled again, for {mode} collectives.")

    if any(stage.before_layouts for stage in stages) and is_laid_out(result):
        stages = [stage for stage in stages if not stage.before_layouts]
    if stages and result is module:
        result = module.copy()
    context = PassContext(cost).quiet()
    for stage in stages:
        assumed += stage.run(result, context)
    return result, assumed
