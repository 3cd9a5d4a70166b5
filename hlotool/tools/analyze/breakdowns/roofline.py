"""Each TensorCore op's arithmetic intensity and speed, under the chip's published limits."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from hlotool.costmodel.estimate import Estimate, OpEstimate


@dataclass(frozen=True, slots=True)
class RooflinePoint:
    flops_per_byte: float
    flops_per_second: float
    ops: tuple[OpEstimate, ...]
    """Those that fall on this very spot, the costliest first."""
    step_seconds: float


@dataclass(frozen=True, slots=True)
class Roofline:
    hbm_bytes_per_second: float
    ceilings: dict[str, float]
    """One device's FLOPs a second, by operand type."""
    points: list[RooflinePoint]
    """The costliest first. An op that does no arithmetic or doesn't touch HBM has no place here."""


def roofline(estimate: Estimate) -> Roofline:
    spots: dict[tuple[float, float], list[OpEstimate]] = defaultdict(list)
    for op in sorted(estimate.ops, key=lambda op: -op.step_seconds):
        flops = op.cost.matmul_flops + op.cost.vector_flops
        if op.cost.core_seconds and op.seconds and flops and op.cost.hbm_bytes:
            spots[_rounded(flops / op.cost.hbm_bytes), _rounded(flops / op.seconds)].append(op)
    points = [
        RooflinePoint(*spot, tuple(ops), sum(op.step_seconds for op in ops)) for spot, ops in spots.items()
    ]
    machine, chip = estimate.machine, estimate.machine.chip
    ceilings = {"bf16": machine.peak_flops}
    for name, speedup in (("fp8", chip.fp8_speedup), ("int8", chip.int8_speedup)):
        if speedup * machine.peak_flops > max(ceilings.values()):
            ceilings[name] = speedup * machine.peak_flops
    bandwidth = chip.hbm_bandwidth / machine.devices_per_chip
    return Roofline(bandwidth, ceilings, sorted(points, key=lambda point: -point.step_seconds))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
