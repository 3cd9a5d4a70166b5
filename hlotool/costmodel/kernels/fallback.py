"""What can be said of a kernel whose body is of no help."""

from __future__ import annotations

import math
from typing import Any

from hlotool.costmodel.kernels.call import Array
from hlotool.costmodel.kernels.work import KernelWork
from hlotool.hlo import Instruction


def kernel_config(instruction: Instruction) -> dict[str, Any]:
    config = instruction.backend_config.get("custom_call_config")
    return config if isinstance(config, dict) else {}


def declared_work(instruction: Instruction, reason: str) -> KernelWork | None:
    """From the `cost_estimate` that the kernel's author gave, if there is one."""
    estimate = kernel_config(instruction).get("cost_estimate")
    if not isinstance(estimate, dict):
        return None
    flops, transcendentals, accessed, remote = (
        _amount(estimate.get(key))
        for key in ("flops", "transcendentals", "bytes_accessed", "remote_bytes_transferred")
    )
    if not flops + transcendentals + accessed + remote:
        return None
    return KernelWork(
        matmul_flops=flops,
        transcendentals=transcendentals,
        hbm_bytes=accessed or _array_bytes(instruction),
        remote_bytes=remote,
        source="cost_estimate",
        assumptions=(
            f"{instruction.name} is costed by its own cost_estimate, which may be wrong, because {reason}.",
        ),
    )


def opaque_work(instruction: Instruction, reason: str) -> KernelWork:
    """At the least, the operands are read and the results are written."""
    return KernelWork(
        hbm_bytes=_array_bytes(instruction),
        source="shapes",
        unmodelled=f"{reason}, and it has no cost_estimate (see --custom-call)",
    )


def _array_bytes(instruction: Instruction) -> int:
    arrays = (Array.of(leaf) for each in (instruction, *instruction.operands) for leaf in each.shape.leaves())
    return sum(array.stored_bytes for array in arrays if array.in_hbm)


def _amount(value: Any) -> float:
    try:
        amount = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0
    return amount if 0 < amount < math.inf else 0
