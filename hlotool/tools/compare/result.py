"""What `compare` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from hlotool.machine.chip import Chip

SCHEMA = 1


@dataclass(frozen=True, slots=True)
class ComparedOp:
    """One instruction. Times are for one run of it; without a prediction, `reason` says why."""

    name: str
    opcode: str
    runs: int
    measured_seconds: float
    predicted_seconds: float | None
    resource: str | None
    reason: str | None

    @property
    def total_seconds(self) -> float:
        return self.runs * self.measured_seconds

    @property
    def error(self) -> float | None:
        """Above zero where the model is slower than the hardware."""
        if self.predicted_seconds is None or not self.measured_seconds:
            return None
        return self.predicted_seconds / self.measured_seconds - 1


@dataclass(frozen=True, slots=True)
class Calibration:
    """A chip fitted to a profile. The errors are time-weighted, each op's from a fit that left it out."""

    chip: Chip
    constants: dict[str, tuple[float, float]]
    """Before and after."""
    not_shown: tuple[str, ...]
    kinds_of_op: int
    error_before: float
    error_after: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "constants": {name: {"before": old, "after": new} for name, (old, new) in self.constants.items()},
            "not_shown": list(self.not_shown),
            "kinds_of_op": self.kinds_of_op,
            "error_before": self.error_before,
            "error_after": self.error_after,
        }


@dataclass(frozen=True, slots=True)
class Comparison:
    """One program of a profile against the model, per device and per run. The costliest op is first."""

    program: str
    chip: str | None
    runs: int
    measured_step_seconds: float | None
    predicted_step_seconds: float | None
    ops: tuple[ComparedOp, ...]
    notes: tuple[str, ...]
    assumptions: tuple[str, ...]
    calibration: Calibration | None = None

    @property
    def op_seconds(self) -> float:
        return sum(op.total_seconds for op in self.ops)

    @property
    def covered_share(self) -> float:
        """The part of the ops' measured time that has a prediction."""
        return self._covered_seconds / self.op_seconds if self.op_seconds else 0.0

    @property
    def time_weighted_error(self) -> float | None:
        """All the ops' misses, of either sign, over the time measured for those ops."""
        missed = sum(
            op.runs * abs(op.predicted_seconds - op.measured_seconds)
            for op in self.ops
            if op.predicted_seconds is not None
        )
        return missed / self._covered_seconds if self._covered_seconds else None

    @property
    def uncovered_shares(self) -> dict[str, float]:
        """The rest of the measured time, by the reason that it has no prediction, largest first."""
        shares: dict[str, float] = {}
        whole = self.op_seconds or 1.0
        for op in self.ops:
            if op.reason:
                shares[op.reason] = shares.get(op.reason, 0.0) + op.total_seconds / whole
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    @property
    def _covered_seconds(self) -> float:
        return sum(op.total_seconds for op in self.ops if op.predicted_seconds is not None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "program": self.program,
            "chip": self.chip,
            "runs": self.runs,
            "measured_step_seconds": self.measured_step_seconds,
            "predicted_step_seconds": self.predicted_step_seconds,
            "time_weighted_error": self.time_weighted_error,
            "covered_share": self.covered_share,
            "ops": [asdict(op) for op in self.ops],
            "notes": list(self.notes),
            "assumptions": list(self.assumptions),
            "calibration": self.calibration and self.calibration.to_dict(),
        }
