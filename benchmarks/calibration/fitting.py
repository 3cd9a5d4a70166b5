"""Fits a chip's constants to measured times, and writes them into its file."""

import json
import re
import statistics
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from hlotool.machine.chip import CHIP_FOLDER

# What each constant could physically be. A fit that ends on a bound is missing a mechanism.
BOUNDS = {
    "mxu_efficiency": (0.6, 1.0),
    "hbm_efficiency": (0.5, 1.0),
    "hbm_write_efficiency": (0.5, 1.0),
    "overlap_loss": (0.0, 1.0),
    "vector_overlap_loss": (0.0, 1.0),
    "op_seconds": (0.2e-6, 30e-6),
    "tile_seconds": (0.0, 3e-6),
    "strided_piece_seconds": (1e-9, 50e-9),
    "scatter_piece_seconds": (0.0, 50e-9),
    "link_efficiency": (0.5, 1.0),
    "tensorcore_link_efficiency": (0.3, 1.0),
    "collective_launch_seconds": (0.5e-6, 30e-6),
    "sparsecore_launch_seconds": (0.5e-6, 30e-6),
}
_OUTLIER_ERROR = 0.05


def fit(chip, names, predict, measured, weights=1.0):
    """The values of `names` that bring `predict(chip)` closest to `measured`, by relative error."""
    low, high = np.array([BOUNDS[name] for name in names]).T

    def values(position):
        return {name: float(value) for name, value in zip(names, low + position * (high - low), strict=True)}

    def residuals(position):
        return weights * np.log(np.array(predict(replace(chip, **values(position)))) / measured)

    # From the middle of the bounds, so that the result doesn't depend on an earlier fit.
    start = np.full(len(names), 0.5)
    best = least_squares(
        residuals, start, bounds=(0, 1), loss="soft_l1", f_scale=_OUTLIER_ERROR, diff_step=1e-3
    )
    return {name: rounded(value) for name, value in values(best.x).items()}


def rounded(value):
    return float(f"{value:.3g}") if value > 1e-12 else 0.0


def errors(predicted, measured):
    return [abs(p / m - 1) for p, m in zip(predicted, measured, strict=True)]


def median_and_worst(predicted, measured):
    found = errors(predicted, measured)
    return f"{statistics.median(found):.1%} | {max(found):.1%}"


def table(headings, rows):
    lines = [" | ".join(headings), " | ".join(["---"] * len(headings)), *rows]
    return "\n".join(f"| {line} |" for line in lines)


def write_constant(file_stem, name, value, source):
    path = CHIP_FOLDER / f"{file_stem}.toml"
    line = f"{name} = {{ value = {value:g}, source = {json.dumps(source)} }}"
    text, found = re.subn(rf"^{name} = .*$", lambda _: line, path.read_text(), flags=re.MULTILINE)
    path.write_text(text if found else f"{text}{line}\n")
