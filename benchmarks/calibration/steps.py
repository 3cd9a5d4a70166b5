"""Whole training steps, each predicted with constants that were fitted without it."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import lsq_linear
from scipy.stats import t as student_t

import hlotool
from calibration.fitting import median_and_worst, table
from hlotool.hlo import Module
from hlotool.machine.fitting import rounded

# Nothing but whole steps measures a kernel, so two constants are fitted here, for all chips together.
# A point is (1 / kernel_vector_efficiency, kernel_overlap_loss): time is nearly linear in those.
_START, _LOW, _HIGH = np.array([1.5, 0.5]), np.array([1.0, 0.0]), np.array([4.0, 1.0])
_PULL_TO_START = 0.03  # the two trade off against each other, and seven steps can't tell them apart
_ROUNDS = 2


@dataclass(frozen=True)
class Step:
    name: str
    case: dict
    module: Module

    @property
    def measured(self):
        return self.case.get("measured_step_seconds")

    def estimate(self, chip):
        limits = [
            flag.split("=")[1] + "KiB" for flag in self.case["xla_flags"] if "scoped_vmem_limit_kib" in flag
        ]
        machine = {key: self.case[key] for key in ("topology", "slices")}
        return hlotool.estimate(self.module, chip=chip, vmem_limit=next(iter(limits), None), **machine)


def read_steps(shared):
    return [
        Step(path.parent.name, json.loads(path.read_text()), hlotool.load(path.parent / "module.hlo.xz"))
        for path in sorted(shared.glob("data/steps/*/case.json"))
    ]


def _values(point):
    return {"kernel_vector_efficiency": rounded(1 / point[0]), "kernel_overlap_loss": rounded(point[1])}


class _Fitter:
    def __init__(self, constants):
        self._constants = constants
        self._seconds = {}

    def seconds(self, step, point):
        values = _values(point)
        key = step.name, *values.values()
        if key not in self._seconds:
            self._seconds[key] = step.estimate(
                replace(self._constants.chip(step.case["chip"]), **values)
            ).step_seconds
        return self._seconds[key]

    def _residuals(self, steps, point):
        return np.array([math.log(self.seconds(step, point) / step.measured) for step in steps])

    def fit(self, steps):
        """Least squares on relative error, with the slopes taken once, at the start."""
        at_start = self._residuals(steps, _START)
        slopes = np.array(
            [(self._residuals(steps, _START + 0.25 * unit) - at_start) / 0.25 for unit in np.eye(2)]
        ).T
        point = _START
        for _ in range(_ROUNDS):
            matrix = np.vstack([slopes, _PULL_TO_START * np.eye(2)])
            wanted = np.concatenate([slopes @ point - self._residuals(steps, point), _PULL_TO_START * _START])
            point = lsq_linear(matrix, wanted, bounds=(_LOW, _HIGH)).x
        return point


def _roofline(estimate):
    """Each op at the published bf16 peak or the published HBM bandwidth, and communication free."""
    machine = estimate.machine
    bandwidth = machine.chip.hbm_bandwidth / machine.devices_per_chip
    return sum(
        op.runs * max(op.cost.matmul_flops / machine.peak_flops, op.cost.hbm_bytes / bandwidth)
        for op in estimate.ops
        if op.cost.core_seconds
    )


def calibrate(steps, constants):
    fitter, measured = _Fitter(constants), [step for step in steps if step.measured]
    held_out = [fitter.seconds(step, fitter.fit([s for s in measured if s is not step])) for step in measured]
    times = [step.measured for step in measured]
    source = f"{len(measured)} MaxText steps (AI-Hypercomputer/tpu-recipes and maxtext)"
    constants.set("common", _values(fitter.fit(measured)), f"fitted to {source}")
    # Two or three steps a chip can't bound its error, so the chips share one interval.
    spread = math.sqrt(np.mean(np.log(np.divide(held_out, times)) ** 2))
    interval = round(
        math.expm1(spread * student_t.ppf(0.99, len(times) - 2) * math.sqrt(1 + 1 / len(times))), 2
    )
    for chip in sorted({step.case["chip"] for step in measured}):
        constants.set(chip, {"step_error": interval}, f"the 98% prediction interval of {source}")

    estimates = {step.name: step.estimate(constants.chip(step.case["chip"])) for step in steps}
    rooflines = [_roofline(estimates[step.name]) for step in measured]
    rows = [
        f"{step.name} | {step.measured:.2f} | {ours:.2f} | {ours / step.measured - 1:+.1%} "
        f"| {roofline / step.measured - 1:+.1%}"
        for step, ours, roofline in zip(measured, held_out, rooflines, strict=True)
    ]
    summary = [
        f"hlotool | {median_and_worst(held_out, times)}",
        f"roofline | {median_and_worst(rooflines, times)}",
    ]
    unmeasured = [
        "{} | {:.2f} | {:.2f} to {:.2f}".format(step.name, e.step_seconds, *e.step_seconds_range)
        for step in steps
        if not step.measured
        for e in [estimates[step.name]]
    ]
    return "\n\n".join(
        [
            table(["step", "measured, s", "hlotool, s", "error", "roofline"], rows),
            table(["", "median error", "worst"], summary),
            table(["step without a published time here", "hlotool, s", "range"], unmeasured),
        ]
    )
