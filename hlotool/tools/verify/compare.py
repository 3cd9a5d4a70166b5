"""Runs two modules on the same random data, in this process, and compares what they return.

Rounding would hide a wrong gradient inside `w - 0.01 * g`, and no fixed tolerance suits both a sum of
two terms and a deep network. So there are two checks:

1. The mathematics. Both modules are run in f64, and must agree in every element to twelve digits.
2. The rounding. Both are run in their own types, and the second may stray from the f64 result only a few
   times as far as the first does. That is in `rounding`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hlotool.hlo import Module
from hlotool.hlo.shape import is_float
from hlotool.tools.verify.constants import RoundedConstants
from hlotool.tools.verify.differences import describe_mismatch, mismatches, numbers
from hlotool.tools.verify.inputs import LAST_RESORTS, TRIALS, Inputs, Trial
from hlotool.tools.verify.obstacles import obstacle
from hlotool.tools.verify.origins import Origins
from hlotool.tools.verify.rounding import RoundingCheck
from hlotool.tools.verify.runnable import Runnable
from hlotool.tools.verify.verdict import Equivalence
from hlotool.tools.verify.widen import quantized_types, widened
from hlotool.units import counted
from hlotool.xla.execute import Executable

_F64_TOLERANCE = 1e-12
_EXTREME_TOLERANCE = 1e-9  # on data that strains the module
_LOOSEST_TOLERANCE = 1e-5  # that we grant unasked, and still say "equal"
# f64 rounds 5e8 times finer than f32. A result that is all cancellation gets this share of its f32 error.
_F64_SHARE_OF_NOISE = 1e-6
_MOST_SOLVES = 3
_QUANTIZED_DRAWS = 4  # a scale hangs on one element, so any one draw may miss a fault in it
_JITTERED_RUNS, _RUNS_TO_SEE_ANY = 32, 3
_LEAST_JUMP = 0.01  # of the difference that it is to explain
_MOST_UNSTEADY = 0.1  # of a result's elements. With more, what agreed says too little
_ADVICE = "If that is meant, give check_equivalence a tolerance"


def compare(
    before: Module, after: Module, seed: int = 0, tolerance: float | None = None, keep_structure: bool = False
) -> Equivalence:
    """With `keep_structure`, XLA gets the asynchronous collectives of `after` as they are."""
    if reason := obstacle(before) or obstacle(after):
        return Equivalence("not verified", reason)
    first, second = Runnable(before), Runnable(after, keep_structure)
    if reason := next(_signature_differences(first, second), None):
        return Equivalence("different", reason)
    with np.errstate(all="ignore"):
        return _Comparison(first, second, tolerance, seed).run()


class _Comparison:
    def __init__(self, first: Runnable, second: Runnable, tolerance: float | None, seed: int) -> None:
        self._first, self._second, self._seed = first, second, seed
        self._given_tolerance = tolerance or 0.0
        self._origins = Origins(first.module)
        self._inputs = Inputs(first.module, second.module)
        self._constants = RoundedConstants(first.module, second.module)
        self._loosened: dict[int, float] = {}
        self._uninformed = dict.fromkeys(range(len(first.results)), "NaN or infinite")
        self._nan_doubt: str | None = None
        self._tried: list[Trial] = []

    def run(self) -> Equivalence:
        difference = self._mathematical_difference()
        for _ in range(_MOST_SOLVES):
            if difference and self._allow_for_constants(self._tried[-1]):
                difference = self._mathematical_difference()
            else:
                break
        rounding = RoundingCheck(self._first, self._second, self._inputs, self._given_tolerance)
        for trial in self._tried:
            difference = difference or rounding.difference(trial, self._seed)
        if difference:
            return Equivalence("different", difference)
        doubt = self._vacuous() or self._constants.doubt() or self._nan_doubt or self._other_quantization()
        return Equivalence("not verified", doubt) if doubt else self._agreement()

    def _agreement(self) -> Equivalence:
        results, devices = len(self._first.results), self._first.module.num_partitions
        agreed = (
            f"{counted(results, 'result')} on {counted(devices, 'device')} agreed to "
            f"{self._given_tolerance or _F64_TOLERANCE:.0e} in f64, and within rounding in the module's own "
            f"types, on {len(self._tried)} sets of random data"
        )
        if (loosest := max(self._loosened.values(), default=0)) > self._given_tolerance:
            reached = f"new rounded constants reach {counted(len(self._loosened), 'result')}"
            if loosest > _LOOSEST_TOLERANCE and not self._given_tolerance:
                return Equivalence(
                    "not verified", f"{reached}, where they would hide a fault under {loosest:.0e}. {_ADVICE}"
                )
            agreed += f"; but {reached}, held only to {loosest:.0e}"
        return Equivalence("equal", agreed)

    def _trials(self) -> Iterator[Trial]:
        yield from TRIALS
        yield from (trial for trial in LAST_RESORTS if self._vacuous())
        # An approximation is made for numbers of ordinary size.
        yield from (t for t in self._inputs.extremes() if not (self._given_tolerance and max(t.powers) > 0))

    def _mathematical_difference(self) -> str | None:
        self._tried = []
        for trial in self._trials():
            self._tried.append(trial)
            arguments = self._inputs.draw(trial, self._seed)
            pairs = zip(self._first.wide(arguments), self._second.wide(arguments), strict=True)
            for number, (want, got) in enumerate(pairs):
                if (wrong := self._wrong_elements(trial, arguments, number, want, got)).any():
                    mismatch = describe_mismatch(want, got, wrong)
                    return f"{self._first.describe(number)} {mismatch}, on {trial.name}"
        return None

    def _allow_for_constants(self, trial: Trial) -> bool:
        """Whether the rewrite's rounded constants give cause to compare again."""
        if not self._loosened and (tolerances := self._constants.tolerances()):
            self._loosened = tolerances
            return True
        arguments = self._inputs.draw(trial, self._seed)
        if not self._constants.solve(lambda wide: Executable(wide)(arguments), self._first.wide(arguments)):
            return False
        self._second.wide = Executable(self._constants.restored())
        return True

    def _wrong_elements(self, trial: Trial, arguments: list[Any], number: int, want: Any, got: Any) -> Any:
        is_ordinary = trial in TRIALS + LAST_RESORTS
        strict = self._given_tolerance or (_F64_TOLERANCE if is_ordinary else _EXTREME_TOLERANCE)
        tolerance = max(strict, self._loosened.get(number, 0))
        wrong = mismatches(want, got, tolerance)
        if not is_ordinary:
            wrong &= np.isfinite(numbers(want))  # a rewrite may avoid an overflow
        elif (np.isnan(numbers(want)) & ~np.isnan(numbers(got))).any():
            self._nan_doubt = f"{self._first.describe(number)} has NaNs where the rewrite has numbers"
        if wrong.any():
            unsteady = self._hang_on_rounding(arguments, number, want, got, wrong)
            if (wrong & ~unsteady).any():
                return wrong & ~unsteady
            noise = _f64_noise(want, self._first.native(arguments)[number])
            if mismatches(want, got, max(tolerance, _EXTREME_TOLERANCE), noise).mean() > _MOST_UNSTEADY:
                if number in self._uninformed:
                    self._uninformed[number] = "decided by rounding"
                return np.zeros_like(wrong)
        if is_ordinary or self._uninformed.get(number) == "zero":
            self._note_information(number, numbers(want))
        return np.zeros_like(wrong)

    def _hang_on_rounding(self, arguments: list[Any], number: int, want: Any, got: Any, wrong: Any) -> Any:
        """The elements of a result that the first module itself changes, given noise in its last digits."""
        unsteady, has_jumped = np.zeros_like(wrong), False
        # Noise moves what cancels to zero by much of its own size, which excuses no large error there.
        least = _LEAST_JUMP * np.abs(numbers(got) - numbers(want))
        for run in range(_JITTERED_RUNS):
            seeds = np.full(self._first.module.num_partitions, math.sin(run))
            moved = self._first.jittered([*arguments, seeds])[number]
            is_far = np.abs(numbers(moved) - numbers(want)) >= least
            is_lost = np.isfinite(numbers(want)) & ~np.isfinite(numbers(moved))
            unsteady |= (is_far & (moved != want)) | is_lost
            has_jumped |= mismatches(want, moved, _EXTREME_TOLERANCE).any()
            is_steady = run >= _RUNS_TO_SEE_ANY and not has_jumped
            if is_steady or not (wrong & ~unsteady).any():
                break
        return unsteady

    def _note_information(self, number: int, values: Any) -> None:
        finite = np.isfinite(values)
        if not values.size:
            self._uninformed.pop(number, None)
        # A mask may be half infinite by design, but NaNs mean that the inputs were wrong for it.
        elif number in self._uninformed and np.isnan(values).mean() <= 0.1 and finite.mean() >= 0.25:
            if values[finite].any():
                del self._uninformed[number]
            else:
                self._uninformed[number] = "zero"

    def _vacuous(self) -> str | None:
        """A flag, a scalar or a constant may well be zero. An array of computed numbers should not be."""
        everything = len(self._uninformed) == len(self._first.results)
        for number, what in self._uninformed.items():
            result = self._first.results[number]
            matters = what != "zero" or (is_float(result.shape.dtype) and result.shape.element_count > 1)
            if everything or (matters and self._origins.arguments([result])):
                return (
                    f"{self._first.describe(number)} was {what} on all data tried, so agreeing proves nothing"
                )
        return "the module returns no arrays" if everything else None

    def _other_quantization(self) -> str | None:
        """A new round trip through fp8, or another scale for one: other rounding may have hidden it."""
        types = quantized_types(self._first.module, self._second.module)
        if not types or self._given_tolerance:
            return None
        first = Executable(widened(self._first.module, types))
        second = Executable(self._constants.restored(quantized=types))
        for draw, trial in itertools.product(range(_QUANTIZED_DRAWS), TRIALS):
            arguments = self._inputs.draw(trial, self._seed + draw)
            results = zip(first(arguments), second(arguments), self._first.native(arguments), strict=True)
            for number, (want, got, rounded) in enumerate(results):
                if mismatches(want, got, _EXTREME_TOLERANCE, _f64_noise(want, rounded)).any():
                    what = f"is rounded to {' and '.join(types)} in another way"
                    return f"{self._first.describe(number)} {what}. {_ADVICE}"
        return None


def _f64_noise(exact: Any, rounded: Any) -> float:
    errors = np.abs(numbers(rounded) - numbers(exact))
    return _F64_SHARE_OF_NOISE * float(errors[np.isfinite(errors)].max(initial=0))


def _signature_differences(first: Runnable, second: Runnable) -> Iterator[str]:
    for what, old in first.signature.items():
        new = second.signature[what]
        if len(old) != len(new):
            yield f"the number of {what} changed from {len(old)} to {len(new)}"
        yield from (f"the {what} changed: {a} became {b}" for a, b in zip(old, new, strict=False) if a != b)
