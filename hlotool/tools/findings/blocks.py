"""Kernels whose blocks are so small that stepping from one to the next takes much of their time."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.kernels.timing import KernelTiming
from hlotool.tools.analyze.kernels import counted_kernels
from hlotool.tools.findings.step import Flaw, Step

_WORTH_ENLARGING = 0.3  # of the kernel's time
_FEWEST_STEPS = 16
_REMEDY = (
    "Give it larger blocks (block_sizes, tiling or its BlockSpecs): hlotool whatif --axes tiles suggests "
    "some for attention and for plain and grouped matmuls."
)


def small_blocks(step: Step) -> Iterator[Flaw]:
    suspects = [op for op in step.ops if op.cost.is_kernel and _idle(op.cost) > _WORTH_ENLARGING * op.seconds]
    counted = counted_kernels(step.estimate.module) if suspects else {}
    for op in suspects:
        kernel = counted.get(op.instruction)
        if kernel is None or kernel.work.steps < _FEWEST_STEPS:
            continue
        stepping = min(KernelTiming(kernel.work, step.machine).stepping_seconds(), _idle(op.cost))
        if stepping > _WORTH_ENLARGING * op.seconds:
            title = (
                f"The kernel {op.name} spends {stepping / op.seconds:.0%} of its time on starting its "
                f"{round(kernel.work.steps):,} steps"
            )
            yield Flaw("small-blocks", op.instruction, title, _REMEDY, step.claim_each_run(op, stepping))


def _idle(cost: OpCost) -> float:
    return cost.seconds - max(cost.mxu_seconds, cost.vpu_seconds, cost.hbm_seconds)
