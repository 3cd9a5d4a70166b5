"""Whether a rewrite that is the same in f64 rounds much worse in the module's own types."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hlotool.hlo import Instruction
from hlotool.hlo.shape import is_float
from hlotool.tools.verify.differences import rounding_errors
from hlotool.tools.verify.inputs import Inputs, Trial
from hlotool.tools.verify.origins import Origins
from hlotool.tools.verify.runnable import Runnable
from hlotool.xla.dtypes import epsilon

_GROWTH = 8  # times the first module's error
_FLOOR = 4  # times the gap between neighbouring numbers of the result's type
_MOST_TIPPED = 0.1  # of integers that are made from floats, as by an argmax
_DRAWS = 5  # rounding can tip a top-k or a relu on any one


class RoundingCheck:
    def __init__(self, first: Runnable, second: Runnable, inputs: Inputs, tolerance: float) -> None:
        self._first, self._second, self._inputs, self._tolerance = first, second, inputs, tolerance
        origins = Origins(first.module)
        self._floors = np.array([self._floor(result, origins) for result in first.results]).reshape(-1, 1)

    def difference(self, trial: Trial, seed: int) -> str | None:
        """Names a result whose error has grown on every draw of this kind of data."""
        if trial.edge or trial.has_nan:
            return None  # the first set of edge values has shown how they round
        if self._tolerance and any(trial.powers):
            return None  # a narrower type that was chosen on purpose has a narrower range too
        least: Any = math.inf
        own: Any = 0.0
        for draw in range(_DRAWS):
            arguments = self._inputs.draw(trial, seed + draw)
            exact = self._first.wide(arguments)
            least = np.minimum(least, self._errors(exact, self._second.native(arguments)))
            if (least > self._floors).any():
                own = np.maximum(own, self._errors(exact, self._first.native(arguments)))
            if not (grown := least > self._floors + _GROWTH * own).any():
                return None
        number, measure = np.argwhere(grown)[0]
        return (
            f"{self._first.describe(number)} is the same in f64, but in the module's own types its relative "
            f"error grew from {own[number, measure]:.1e} to {least[number, measure]:.1e}, on {trial.name}"
        )

    def _errors(self, exact: list[Any], rounded: list[Any]) -> Any:
        pairs = zip(exact, rounded, strict=True)
        return np.array([rounding_errors(*pair, self._tolerance) for pair in pairs]).reshape(-1, 2)

    def _floor(self, result: Instruction, origins: Origins) -> float:
        if _is_inexact(result):
            return _FLOOR * epsilon(result.shape.dtype) + self._tolerance
        return _MOST_TIPPED if any(map(_is_inexact, origins.of([result]))) else 0.0


def _is_inexact(value: Instruction) -> bool:
    return is_float(value.shape.dtype) or value.shape.dtype.startswith("c")
