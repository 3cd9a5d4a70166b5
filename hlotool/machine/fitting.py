"""Fits a chip's constants to measured times, and tells which of them those times can settle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlotool.machine.chip import Chip

# What each constant could physically be. A fit that ends on a bound is missing a mechanism.
BOUNDS = {
    "mxu_efficiency": (0.3, 1.0),
    "hbm_efficiency": (0.3, 1.0),
    "die_to_die_bandwidth": (100e9, 1500e9),  # first, so that a profile of one chip leaves the links alone
    "link_efficiency": (0.3, 1.0),
    "tensorcore_link_efficiency": (0.2, 1.0),
    "vector_efficiency": (0.2, 1.0),
    "op_seconds": (0.2e-6, 30e-6),
    "collective_launch_seconds": (0.5e-6, 100e-6),
    "hbm_write_efficiency": (0.5, 1.0),
    "overlap_loss": (0.0, 1.0),
    "vector_overlap_loss": (0.0, 1.0),
    "kernel_mxu_efficiency": (0.3, 1.0),
    "kernel_vector_efficiency": (0.2, 1.0),
    "kernel_overlap_loss": (0.0, 1.0),
    "tile_seconds": (0.0, 3e-6),
    "strided_piece_seconds": (1e-9, 50e-9),
    "gather_row_seconds": (0.5e-9, 50e-9),
    "scatter_piece_seconds": (0.0, 50e-9),
    "sparsecore_launch_seconds": (0.5e-6, 100e-6),
}
_OUTLIER_ERROR = 0.05
_NUDGE = 0.05
_LEAST_EFFECT = 0.25
"""A constant shows in a time that moves by this share of a change to it."""


@dataclass(frozen=True)
class Measurements:
    predict: Callable[[Chip], Any]
    seconds: Sequence[float]
    weights: Any = 1.0

    def log_ratios(self, chip: Chip) -> Any:
        return np.log(np.maximum(self.predict(chip), 1e-12) / np.asarray(self.seconds))


def fit(chip: Chip, names: Sequence[str], measured: Measurements, pull: float = 0) -> dict[str, float]:
    """The values of `names` that bring the predictions closest, by relative error.

    `pull` holds them to the chip's own: to move one across its bounds counts as an error of that size.
    """
    if not names:
        return {}
    bounds = [BOUNDS[name] for name in names]
    own, spans = np.array([getattr(chip, name) for name in names]), np.ptp(bounds, axis=1)

    def residuals(values: list[float]) -> Any:
        changed: dict[str, Any] = dict(zip(names, values, strict=True))
        errors = measured.weights * measured.log_ratios(replace(chip, **changed))
        return np.concatenate([errors, pull * (values - own) / spans])

    return dict(zip(names, best_within(bounds, residuals), strict=True))


def best_within(bounds: Sequence[tuple[float, float]], errors: Callable[[list[float]], Any]) -> list[float]:
    """From the middle of the bounds, so that the result doesn't depend on an earlier fit."""
    from scipy.optimize import least_squares

    low, high = np.array(bounds).T
    best = least_squares(
        lambda position: errors((low + position * (high - low)).tolist()),
        np.full(len(bounds), 0.5),
        bounds=(0, 1),
        loss="soft_l1",
        f_scale=_OUTLIER_ERROR,
        diff_step=1e-3,
        ftol=1e-5,
    )
    return [rounded(value) for value in low + best.x * (high - low)]


def rounded(value: float) -> float:
    return float(f"{value:.3g}") if value > 1e-12 else 0.0


def shown_constants(chip: Chip, among: Sequence[str], measured: Measurements) -> list[str]:
    """Those whose effect on the times no constant before them could imitate."""
    before, names, effects = measured.log_ratios(chip), [], np.empty((len(measured.seconds), 0))
    for name in among:
        value, (low, high) = getattr(chip, name), BOUNDS[name]
        if not value and low:  # the chip has no such thing
            continue
        nudged: dict[str, Any] = {name: value * (1 - _NUDGE) if value else high * _NUDGE}
        effect = (measured.log_ratios(replace(chip, **nudged)) - before) / _NUDGE
        own = effect - effects @ np.linalg.lstsq(effects, effect)[0]
        if abs(own).max() >= _LEAST_EFFECT:
            names.append(name)
            effects = np.column_stack([effects, effect])
    return names
