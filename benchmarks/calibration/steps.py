"""Whole training steps, to which no constant of a time is fitted."""

import json
import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student_t

import hlotool
from calibration.fitting import median_and_worst, table
from hlotool.hlo import Module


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
    estimates = {step.name: step.estimate(constants.chip(step.case["chip"])) for step in steps}
    measured = [step for step in steps if step.measured]
    held_out = [estimates[step.name].step_seconds for step in measured]
    times = [step.measured for step in measured]
    source = f"{len(measured)} MaxText steps (AI-Hypercomputer/tpu-recipes and maxtext)"
    # Two or three steps a chip can't bound its error, so the chips share one interval.
    spread = math.sqrt(np.mean(np.log(np.divide(held_out, times)) ** 2))
    interval = round(
        math.expm1(spread * student_t.ppf(0.99, len(times) - 2) * math.sqrt(1 + 1 / len(times))), 2
    )
    for chip in sorted({step.case["chip"] for step in measured}):
        constants.set(chip, {"step_error": interval}, f"the 98% prediction interval of {source}")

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
