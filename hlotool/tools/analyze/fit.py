"""Whether every op has the VMEM that it needs."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.costmodel import recorded
from hlotool.costmodel.estimate import Estimate, OpEstimate


class VmemLimits:
    def __init__(self, estimate: Estimate) -> None:
        self._machine = estimate.machine
        has_kernels = any(op.cost.is_kernel for op in estimate.ops)
        self._recorded = recorded.vmem_figures(estimate.module)[0] if has_kernels else None

    def of(self, op: OpEstimate) -> int:
        """A kernel may bring a limit of its own. Some dumps write the module's limit in the same place."""
        own = op.cost.is_kernel and recorded.used_vmem_bytes(
            op.instruction.backend_config, "scoped_memory_configs"
        )
        if not own or own == self._recorded:
            return self._machine.vmem_limit
        return min(own, self._machine.chip.core_vmem_bytes)


def over_vmem_limit(estimate: Estimate) -> Iterator[tuple[OpEstimate, int]]:
    """Each op that can't run in its limit, with that limit."""
    limits = VmemLimits(estimate)
    for op in estimate.ops:
        if op.cost.vmem_bytes > (limit := limits.of(op)):
            yield op, limit


def ops_that_overflow(estimate: Estimate) -> list[tuple[OpEstimate, int]]:
    """A module that did compile had a higher limit than the one that is assumed."""
    is_excused = estimate.stage == "compiled" and estimate.machine.vmem_limit_is_assumed
    return [] if is_excused else list(over_vmem_limit(estimate))
