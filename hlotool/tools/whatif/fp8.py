"""The step with its matmuls in FP8."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.costmodel.timeline import play
from hlotool.tools.analyze.matmuls import FP8, is_matmul, narrowed, operand_bits, quantising_bytes, work_of
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.whatif.result import Alternative, refusal
from hlotool.tools.whatif.study import Study

_NAME = "FP8 matmuls"


def fp8(study: Study) -> Iterator[Alternative]:
    base, machine = study.base, study.machine
    if machine.chip.fp8_speedup <= 1:
        yield refusal("fp8", _NAME, f"{machine.chip.name} is no faster in FP8 than in bf16")
        return
    study.progress("FP8")
    core = TensorCore(machine)
    faster = {
        op.instruction: cost for op in filter(is_matmul, base.ops) if (cost := _in_fp8(op, core, study))
    }
    if not faster:
        yield refusal("fp8", _NAME, "no matmul outside a kernel is left that would gain")
        return
    model = cost_model(study.module, **study.options)
    trips = model.trip_counts(base.module)
    seconds = play(base.module.entry, machine, lambda i: faster.get(i) or model.op(i), trips).seconds
    notes = ["changes results"]
    if any(op.cost.is_kernel and op.cost.matmul_flops for op in base.ops):
        notes.append("kernels unchanged")
    needs = "a quantised program, and a new compile"
    row = study.row(
        "fp8", _NAME, base, retimed=study.is_compiled, ranked=False, needs=needs, notes=tuple(notes)
    )
    yield study.timed(row, seconds, base, machine.chips)


def _in_fp8(op: OpEstimate, core: TensorCore, study: Study) -> OpCost | None:
    """None unless it gains more than quantising its operands costs."""
    work = work_of(op)
    if not work.matmuls or operand_bits(work) <= 8:
        return None
    cost, now, then = op.cost, core.cost(work), core.cost(narrowed(work, FP8))
    quantising = quantising_bytes(work) / study.machine.hbm_rate
    # As a ratio, since the baseline may follow the compiler's tiles rather than ours.
    seconds = cost.core_seconds * then.seconds / now.seconds + quantising
    if seconds >= cost.core_seconds:
        return None
    hbm_seconds = min(then.hbm_seconds + quantising, seconds)
    return replace(cost, seconds=seconds, hbm_seconds=hbm_seconds)
