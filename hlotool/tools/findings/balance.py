"""Kernels that give some devices much more to do than others, which then wait."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.tools.findings.step import Flaw, Step, scaled

_UNBALANCED = 1.1
_REMEDY = (
    "In causal context parallelism, cut the sequence into two pieces a device, and give device "
    "i pieces i and "
    "2n-1-i, of the mask too (MaxText's context_parallel_load_balance). Otherwise, deal the work out evenly."
)


def unbalanced_kernels(step: Step) -> Iterator[Flaw]:
    for op in step.ops:
        if (ratio := op.cost.imbalance) >= _UNBALANCED:
            title = f"The kernel {op.name} is unbalanced: the busiest device does {ratio:.2f} times the mean"
            yield Flaw(
                "unbalanced-kernel", op.instruction, title, _REMEDY, scaled([op], 1 / ratio), everywhere=True
            )
