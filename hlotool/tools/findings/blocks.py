"""Kernels whose blocks are so small that stepping from one to the next takes much of their time."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.kernels.timing import KernelTiming
from hlotool.tools.analyze.fit import VmemLimits
from hlotool.tools.analyze.kernels import CountedKernel, counted_kernels
from hlotool.tools.findings.step import LEAST_SHARE, Flaw, Step, scaled

_WORTH_ENLARGING = 0.3  # of the kernel's time
_FEWEST_STEPS = 16
_HOW = "(block_sizes, tiling or its BlockSpecs)"


def small_blocks(step: Step) -> Iterator[Flaw]:
    suspects = [op for op in step.ops if op.cost.is_kernel and _idle(op.cost) > _WORTH_ENLARGING * op.seconds]
    if step.share_of(suspects) < LEAST_SHARE:
        return
    counted = counted_kernels(step.estimate.module, **step.request.options if step.request else {})
    limits, advised = VmemLimits(step.estimate), dict[OpCost, tuple[str, float]]()
    for op in suspects:
        kernel = counted.get(op.instruction)
        if kernel is None or kernel.work.steps < _FEWEST_STEPS:
            continue
        stepping = min(KernelTiming(kernel.work, step.machine).stepping_seconds(), _idle(op.cost))
        if (share := stepping / op.seconds) <= _WORTH_ENLARGING:
            continue
        if op.cost not in advised:
            advised[op.cost] = _better_blocks(step, kernel, limits.of(op))
        blocks, gain = advised[op.cost]
        yield Flaw(
            "small-blocks",
            op.instruction,
            f"The kernel {op.name} spends {share:.0%} of its time on starting its "
            f"{round(kernel.work.steps):,} steps",
            f"Give it blocks of {blocks} {_HOW}." if gain else f"Give it larger blocks {_HOW}.",
            scaled([op], 1 - (gain or share)),
            is_bound=not gain,
            everywhere=bool(gain),
            command=("whatif", "--axes", "tiles") if gain else (),
        )


def _better_blocks(step: Step, kernel: CountedKernel, limit: int) -> tuple[str, float]:
    """With the share of its time that they save. Few steps need this, so it is loaded late."""
    from hlotool.tools.whatif.tiles import suggestion, tiling_of

    if not (tiling := tiling_of(kernel)):
        return "", 0.0
    best, gain = suggestion(tiling, step.machine, limit, must_shrink=False)
    return ", ".join(f"{axis}={size}" for axis, size in zip(tiling.axes, best, strict=True)), gain


def _idle(cost: OpCost) -> float:
    return cost.seconds - max(cost.mxu_seconds, cost.vpu_seconds, cost.hbm_seconds)
