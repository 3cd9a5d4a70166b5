"""Fits a chip to a profile, and checks the fit on ops that it didn't see."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlotool.hlo import HloError, opcodes
from hlotool.inputs.measured import MeasuredOp
from hlotool.machine.chip import Chip
from hlotool.machine.fitting import BOUNDS, Measurements, fit, shown_constants
from hlotool.tools.compare.op_predictions import Prediction, kind_of
from hlotool.tools.compare.result import Calibration
from hlotool.units import counted

_LEAST_CASES, _MOST_CASES = 4, 200
_AGREEMENT = 3  # the most by which two halves' changes to a constant may differ
_FULL_WEIGHT_SHARE = 0.05  # however much time it takes, a kind of op is one measurement
_LEAST_WEIGHT = 0.1  # small ops alone show the fixed costs
_PULL = 0.3  # the chip's constants rest on measurements too, so one odd op mustn't move them
# The others describe vector work and its overlap, of which a fusion's FLOPs tell too little.
_SHOWN_WITHOUT_BODIES = (
    "mxu_efficiency",
    "hbm_efficiency",
    "hbm_write_efficiency",
    "op_seconds",
    "die_to_die_bandwidth",
    "link_efficiency",
    "tensorcore_link_efficiency",
    "collective_launch_seconds",
)
_HINT = "Profile a whole step of a model: it has matmuls, elementwise work and collectives of many sizes."


@dataclass(frozen=True)
class Case:
    """All the ops of one kind, so that no layer is checked against its own twin."""

    seconds: float
    runs: int
    resource: str
    seconds_on: Callable[[Chip], float]


def calibrate(
    chip: Chip, predicted: Iterable[tuple[MeasuredOp, Prediction]], *, has_bodies: bool
) -> Calibration:
    among = [name for name in BOUNDS if has_bodies or name in _SHOWN_WITHOUT_BODIES]
    cases = _cases(predicted)
    if len(cases) < _LEAST_CASES:
        raise HloError(
            f"nothing was fitted: the profile has {counted(len(cases), 'kind')} of predicted op, too few to "
            "settle a constant and check it on others",
            hint=_HINT,
        )
    halves = _halves(cases)
    fits = [_confirmed(chip, among, half) for half in halves]
    whole = sum(case.runs * case.seconds for case in cases)
    before = _missed_seconds(chip, cases) / whole
    after = (
        sum(_missed_seconds(replace(chip, **f), half) for f, half in zip(fits, halves[::-1], strict=True))
        / whole
    )
    checked = [name for name in among if name in fits[0] | fits[1]]
    values = _fitted(chip, checked, cases) if after < before else {}
    return Calibration(
        chip=replace(chip, **values),
        constants={name: (getattr(chip, name), value) for name, value in values.items()},
        not_shown=tuple(name for name in BOUNDS if name not in values),
        kinds_of_op=len(cases),
        error_before=before,
        error_after=after,
    )


def _cases(predicted: Iterable[tuple[MeasuredOp, Prediction]]) -> list[Case]:
    """Costliest first."""
    kinds: dict[object, Case] = {}
    for op, prediction in predicted:
        # Shuffling between tiles would pass for slow HBM.
        shuffles = op.opcode == "copy" or op.opcode in opcodes.REARRANGES
        if prediction.seconds_on and prediction.seconds and op.seconds and not shuffles:
            kind = kind_of(op), prediction.seconds
            case = kinds.get(kind) or Case(0, 0, prediction.resource or "", prediction.seconds_on)
            runs = case.runs + op.runs
            kinds[kind] = replace(
                case, seconds=(case.seconds * case.runs + op.seconds * op.runs) / runs, runs=runs
            )
    return sorted(kinds.values(), key=lambda case: -case.runs * case.seconds)[:_MOST_CASES]


def _measurements(cases: Sequence[Case]) -> Measurements:
    totals = np.array([case.runs * case.seconds for case in cases])
    return Measurements(
        lambda chip: [case.seconds_on(chip) for case in cases],
        [case.seconds for case in cases],
        np.clip(np.sqrt(totals / totals.sum() / _FULL_WEIGHT_SHARE), _LEAST_WEIGHT, 1),
    )


def _halves(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    ordered = sorted(cases, key=lambda case: case.resource)
    return ordered[0::2], ordered[1::2]


def _confirmed(chip: Chip, among: list[str], cases: Sequence[Case]) -> dict[str, Any]:
    """Fits the constants that both halves of the cases move alike. One op's miss is the model's own."""
    changes = [
        {name: value - getattr(chip, name) for name, value in _fitted(chip, among, half).items()}
        for half in _halves(cases)
    ]
    ratios = {name: changes[0].get(name, 0) / change for name, change in changes[1].items() if change}
    return _fitted(chip, [name for name, r in ratios.items() if 1 / _AGREEMENT <= r <= _AGREEMENT], cases)


def _fitted(chip: Chip, among: list[str], cases: Sequence[Case]) -> dict[str, Any]:
    if not cases:
        return {}
    measured = _measurements(cases)
    values = fit(chip, shown_constants(chip, among, measured), measured, _PULL)
    # A constant that ends on its slowest bound is standing in for something that the model lacks.
    stuck = [
        name
        for name, value in values.items()
        if value == BOUNDS[name][0 if name.endswith(("_efficiency", "_bandwidth")) else 1]
    ]
    return _fitted(chip, [name for name in among if name not in stuck], cases) if stuck else values


def _missed_seconds(chip: Chip, cases: Sequence[Case]) -> float:
    return sum(case.runs * abs(case.seconds_on(chip) - case.seconds) for case in cases)
