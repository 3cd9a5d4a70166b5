"""An estimate: a timeline added up, per device and per step, with loops multiplied out."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from hlotool.analysis.scopes import Scopes
from hlotool.costmodel import confidence
from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.memory import MemoryProfile, peak_memory
from hlotool.costmodel.model_flops import model_flops
from hlotool.costmodel.timeline import Timeline
from hlotool.hlo import Instruction, Module
from hlotool.hlo.sources import SourceLocation, source_location
from hlotool.machine.machine import Machine, topology_text
from hlotool.machine.throughput import Throughput

SCHEMA = 1
_BUFFERS_LISTED = 20
# The shares by which the compiler's temporaries may be less and more than ours: see docs/accuracy.md.
_COMPILED_TEMPORARIES = (0.05, 0.05)
_PREDICTED_TEMPORARIES = (0.2, 0.3)


@dataclass(slots=True, eq=False)
class OpEstimate:
    """One scheduled instruction that does work."""

    instruction: Instruction = field(repr=False)
    name: str
    runs: int
    resource: str
    seconds: float
    """For which one run keeps its resource busy."""
    cost: OpCost = field(repr=False)
    exposed_seconds: float = 0.0
    """For which, over all runs, the TensorCore waits for it."""

    @property
    def step_seconds(self) -> float:
        """Its part of the step: its own time on the TensorCore, and any wait for it."""
        return self.exposed_seconds + (self.runs * self.seconds if self.cost.core_seconds else 0)

    @property
    def source(self) -> SourceLocation | None:
        return source_location(self.instruction)


@dataclass(frozen=True, slots=True)
class Unmodelled:
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimate(Throughput):
    """`to_dict()` is the JSON report, and has an attribute for each of its keys."""

    step_seconds: float
    stage: str
    machine: Machine = field(repr=False)
    module: Module = field(repr=False)
    """What was timed: the input, or a fused and scheduled copy of it."""
    timeline: Timeline = field(repr=False)
    ops: tuple[OpEstimate, ...] = field(repr=False)
    assumptions: tuple[str, ...] = field(repr=False)
    unmodelled: tuple[Unmodelled, ...] = field(repr=False)
    doubtful_seconds: float = field(default=0.0, repr=False)
    """Work that we predict and the real compiler may avoid."""

    @property
    def chip(self) -> str:
        return self.machine.chip.name

    @property
    def devices(self) -> int:
        return self.machine.devices

    @cached_property
    def errors(self) -> confidence.Errors:
        return confidence.errors_of(self.ops, self.machine, self.step_seconds, self.stage == "compiled")

    @property
    def step_seconds_range(self) -> tuple[float, float]:
        """Meant to hold nine real runs in ten."""
        low, high = confidence.likely_range(self.step_seconds, self.errors)
        low *= 1 - self.doubtful_seconds / (self.step_seconds or 1)
        high += confidence.hoped_seconds(self.ops, self.machine)
        return min(max(low, self._seconds_at_peak), self.step_seconds), high

    @cached_property
    def _seconds_at_peak(self) -> float:
        """No step is shorter than its matmuls at the published rate, nor a compiled one than its traffic."""
        machine, chip = self.machine, self.machine.chip
        matmuls = sum(
            op.runs
            * min(op.cost.mxu_seconds * chip.mxu_efficiency, op.cost.matmul_flops / machine.peak_flops)
            for op in self.ops
        )
        traffic = self.hbm_bytes * machine.devices_per_chip / chip.hbm_bandwidth
        return max(matmuls, traffic) if self.stage == "compiled" else matmuls

    @cached_property
    def matmul_flops(self) -> int:
        return sum(op.runs * round(op.cost.matmul_flops) for op in self.ops)

    @cached_property
    def vector_flops(self) -> int:
        return sum(op.runs * round(op.cost.vector_flops) for op in self.ops)

    @cached_property
    def hbm_bytes(self) -> int:
        return sum(op.runs * round(op.cost.hbm_bytes) for op in self.ops)

    @property
    def utilisation(self) -> float:
        """Executed matmul FLOPs over the published bf16 peak. FP8 and int8 can take it above 1."""
        return self._share_of_peak(self.matmul_flops)

    @cached_property
    def model_flops(self) -> int:
        return model_flops(self.ops, self.scopes)

    @property
    def mfu(self) -> float:
        """As `utilisation`, but of the FLOPs that the model needs: recomputation earns nothing."""
        return self._share_of_peak(self.model_flops)

    def _share_of_peak(self, flops: int) -> float:
        return flops / (self.step_seconds * self.machine.peak_flops) if self.step_seconds else 0.0

    def _seconds_and_chips(self) -> tuple[float, int]:
        return self.step_seconds, self.machine.chips

    @cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.module)

    @cached_property
    def exposed_collective_seconds(self) -> float:
        return sum(op.exposed_seconds for op in self.ops if op.cost.transfer and op.cost.transfer.is_network)

    @cached_property
    def breakdown(self) -> dict[str, float]:
        """The step, split by what the TensorCore is bound by or waits for. Largest first."""
        parts: dict[str, float] = {}
        for op in self.ops:
            parts[op.resource] = parts.get(op.resource, 0) + op.step_seconds - op.exposed_seconds
            if op.cost.transfer:
                awaited = op.cost.transfer.resource
                parts[awaited] = parts.get(awaited, 0) + op.exposed_seconds
        return {name: seconds for name, seconds in sorted(parts.items(), key=lambda p: -p[1]) if seconds}

    @cached_property
    def memory(self) -> MemoryProfile:
        return peak_memory(self.module)

    @property
    def peak_hbm_bytes(self) -> int:
        return self.memory.peak_bytes

    @property
    def peak_hbm_bytes_range(self) -> tuple[int, int]:
        """Arguments and outputs are certain. Temporaries depend on the compiler, and on gaps between them."""
        peak, temporaries = self.peak_hbm_bytes, self.memory.bytes_of("temporary")
        less, more = _COMPILED_TEMPORARIES if self.stage == "compiled" else _PREDICTED_TEMPORARIES
        # The compiler may not spend on overlap what we did, and won't if it has no room.
        leanest = self.module.hints.get("least_hbm_bytes", "")
        spent = min(max(peak - int(leanest), 0), temporaries) if leanest.isdecimal() else 0
        least, needed = peak - spent, temporaries - spent
        at_most = max(least + round(more * needed), self.usable_hbm_bytes, peak)
        return least - round(less * needed), min(peak + round(more * temporaries), at_most)

    @property
    def usable_hbm_bytes(self) -> int:
        return self.machine.usable_hbm_bytes

    @property
    def fit(self) -> Literal["fits", "close", "doesn't fit"]:
        return fit_of(self.peak_hbm_bytes_range, self.machine)

    @property
    def fits_hbm(self) -> bool:
        """The best guess, where `fit` says how sure it is."""
        return self.peak_hbm_bytes <= self.usable_hbm_bytes

    def to_dict(self) -> dict[str, Any]:
        machine = self.machine
        return {
            "schema": SCHEMA,
            "chip": self.chip,
            "devices": self.devices,
            "topology": topology_text(machine.topology),
            "slices": machine.slices,
            "vmem_limit_bytes": machine.vmem_limit,
            "collectives": machine.collectives,
            "flags": dict(machine.flags),
            "stage": self.stage,
            "step_seconds": self.step_seconds,
            "step_seconds_range": list(self.step_seconds_range),
            "matmul_flops": self.matmul_flops,
            "vector_flops": self.vector_flops,
            "utilisation": self.utilisation,
            "model_flops": self.model_flops,
            "mfu": self.mfu,
            **self._throughput_dict(),
            "hbm_bytes": self.hbm_bytes,
            "peak_hbm_bytes": self.peak_hbm_bytes,
            "peak_hbm_bytes_range": list(self.peak_hbm_bytes_range),
            "usable_hbm_bytes": self.usable_hbm_bytes,
            "fit": self.fit,
            "fits_hbm": self.fits_hbm,
            "peak_buffers": [
                {"name": b.instruction.name, "shape": str(b.shape), "bytes": b.bytes, "kind": b.kind}
                for b in self.memory.buffers[:_BUFFERS_LISTED]
            ],
            "exposed_collective_seconds": self.exposed_collective_seconds,
            "breakdown": dict(self.breakdown),
            "ops": [_op_dict(op) for op in self.ops],
            "assumptions": list(self.assumptions),
            "unmodelled": [{"name": item.name, "reason": item.reason} for item in self.unmodelled],
        }


def fit_of(peak_range: tuple[int, int], machine: Machine) -> Literal["fits", "close", "doesn't fit"]:
    """It is close when the device's usable HBM is within the range."""
    low, high = peak_range
    if high <= machine.usable_hbm_bytes:
        return "fits"
    return "close" if low <= machine.usable_hbm_bytes else "doesn't fit"


def _op_dict(op: OpEstimate) -> dict[str, Any]:
    source = op.source
    return {
        "name": op.name,
        "runs": op.runs,
        "resource": op.resource,
        "seconds": op.seconds,
        "exposed_seconds": op.exposed_seconds,
        "matmul_flops": round(op.cost.matmul_flops),
        "vector_flops": round(op.cost.vector_flops),
        "hbm_bytes": round(op.cost.hbm_bytes),
        "source": f"{source.file}:{source.line}" if source else None,
    }
