"""The step after each of hlotool's passes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import HloError
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.registry import DEFAULT_PIPELINE
from hlotool.rewrite.base import PassContext
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.opt import optimize
from hlotool.tools.whatif.result import Alternative, refusal
from hlotool.tools.whatif.study import Study

_LEAST_GAIN = 0.01


def passes(study: Study) -> Iterator[Alternative]:
    before, useful, takes_apart = str(study.module), 0, False

    @cache
    def taken_apart() -> Estimate:
        """Some passes undo the compiler's fusion, and ours takes its place: that alone changes the time."""
        module = study.module.copy()
        to_dataflow(module, PassContext(cost_model(study.module, **study.options)).quiet())
        return study.estimate(module, mesh=study.machine.mesh, vmem_limit=study.machine.vmem_limit)

    for name in (*DEFAULT_PIPELINE, None):
        if name is None and useful < 2:
            return  # together they would gain no more, and take longest to try
        title = name or "all, as hlotool opt"
        study.progress(f"pass {title}")
        try:
            # A scheduled module is timed as it stands, and the compiler would have fused it first.
            first = ["fusion(like_xla=true)"] if name == "schedule" and not study.is_compiled else []
            module = optimize(study.module, name and [*first, name], **study.options)
            if str(module) == before:
                yield refusal("passes", title, "finds nothing that pays")
                continue
            result = study.estimate(module)
            is_apart = study.is_compiled and not module.is_scheduled
            takes_apart |= is_apart
            control = taken_apart() if is_apart or (takes_apart and name is None) else None
        except HloError as error:
            yield refusal("passes", title, error.message)
            continue
        useful += result.step_seconds < (control or study.base).step_seconds * (1 - _LEAST_GAIN)
        needs = _needs(name)
        yield study.row("passes", title, result, control=control, retimed=study.is_compiled, needs=needs)


def _needs(name: str | None) -> str:
    """XLA fuses and schedules again after `hlotool.jit`, so only rewrites of dataflow go that way."""
    if name == "fusion":
        return "nothing that can be set: XLA does its own fusion"
    if name == "schedule":
        return "a new compile inside hlotool.inside_xla(['schedule']), with asynchronous collectives"
    return f"hlotool.jit(step{f', passes=[{name!r}]' if name else ''}), and a new compile"
