"""Runs two modules on the same random data, in this process, and compares what they return.

Rounding would hide a wrong gradient inside `w - 0.01 * g`, and no fixed tolerance suits both a sum of
two terms and a deep network. So there are two checks:

1. The mathematics. Both modules are run in f64, and must agree in every element to nine digits.
2. The rounding. Both are run in their own types, and the second may stray from the f64 result only a few
   times as far as the first does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from hlotool.hlo import Instruction, Module
from hlotool.hlo.attributes import constant_values
from hlotool.hlo.shape import is_float
from hlotool.tools.verify.inputs import LAST_RESORTS, TRIALS, Inputs
from hlotool.tools.verify.jitter import jittered
from hlotool.tools.verify.obstacles import obstacle
from hlotool.tools.verify.origins import Origins
from hlotool.tools.verify.verdict import Equivalence
from hlotool.tools.verify.widen import widened
from hlotool.xla.dtypes import epsilon, numpy_dtype
from hlotool.xla.execute import Executable
from hlotool.xla.markers import replace_markers
from hlotool.xla.portable import drop_control_edges, portable

_F64_TOLERANCE = 1e-9
# f64 rounds 5e8 times finer than f32. A result that is all cancellation gets this share of its f32 error.
_F64_SHARE_OF_NOISE = 1e-6
_ROUNDING_GROWTH = 8  # times the first module's error
_ROUNDING_FLOOR = 4  # times the gap between neighbouring numbers of the result's type
_JITTERED_RUNS, _RUNS_TO_SEE_ANY = 32, 3
_LEAST_JUMP = 0.01  # of the difference that it is to explain
_MOST_UNSTEADY = 0.1  # of a result's elements. With more, what agreed says too little


class _Side:
    """One module, compiled in each precision when that is first needed."""

    def __init__(self, original: Module, keep_structure: bool = False) -> None:
        self._original = original.copy()
        drop_control_edges(self._original)
        replace_markers(self._original)
        self._keep_structure = keep_structure
        self.module = portable(self._original)
        self.results = self.module.entry.root.operands
        self.signature = {
            "devices": [str(self.module.num_partitions)],
            "arguments": [parameter.shape.bare for parameter in self.module.entry.parameters],
            "results": [result.shape.bare for result in self.results],
        }

    @cached_property
    def wide(self) -> Executable:
        return Executable(widened(self.module))

    @cached_property
    def jittered(self) -> Executable:
        return Executable(jittered(widened(self.module)))

    @cached_property
    def native(self) -> Executable:
        return Executable(
            portable(self._original, keep_structure=True) if self._keep_structure else self.module
        )

    def describe(self, number: int) -> str:
        return f"result {number} ({self.results[number].name}, {self.results[number].shape.bare})"


def compare(
    before: Module, after: Module, seed: int = 0, tolerance: float | None = None, keep_structure: bool = False
) -> Equivalence:
    """With `keep_structure`, XLA gets the asynchronous collectives of `after` as they are."""
    if reason := obstacle(before) or obstacle(after):
        return Equivalence("not verified", reason)
    first, second = _Side(before), _Side(after, keep_structure)
    if reason := next(_signature_differences(first, second), None):
        return Equivalence("different", reason)
    with np.errstate(all="ignore"):
        return _Comparison(first, second, tolerance).run(seed)


class _Comparison:
    def __init__(self, first: _Side, second: _Side, tolerance: float | None) -> None:
        self._first, self._second = first, second
        self._origins = Origins(first.module)
        self._given_tolerance = tolerance or 0.0
        self._tolerance = tolerance or max(_F64_TOLERANCE, _rounding_of_new_constants(first, second))
        self._uninformed = dict.fromkeys(range(len(first.results)), "NaN or infinite")
        self._errors: list[tuple[list[Any], list[Any], list[float]]] = []

    def run(self, seed: int) -> Equivalence:
        inputs = Inputs(self._first.module)
        for count, trial in enumerate(TRIALS + LAST_RESORTS, start=1):
            if reason := self._try(inputs.draw(trial, seed)):
                return Equivalence("different", reason)
            if count >= len(TRIALS) and not self._vacuous():
                break
        if reason := self._rounding_difference():
            return Equivalence("different", reason)
        if reason := self._vacuous():
            return Equivalence("not verified", reason)
        results, devices = len(self._first.results), self._first.module.num_partitions
        return Equivalence(
            "equal",
            f"{_counted(results, 'result')} on {_counted(devices, 'device')} agreed to {self._tolerance:.0e} "
            f"in f64, and within rounding in the module's own types, on {count} sets of random data",
        )

    def _try(self, arguments: list[Any]) -> str | None:
        expected, found = self._first.wide(arguments), self._second.wide(arguments)
        rounded: list[Any] = []
        for number, (want, got) in enumerate(zip(expected, found, strict=True)):
            if _mismatches(want, got, self._tolerance).any():
                rounded = rounded or self._first.native(arguments)
                noise = _F64_SHARE_OF_NOISE * _largest(_numbers(rounded[number]) - _numbers(want))
                if (wrong := _mismatches(want, got, self._tolerance, noise)).any():
                    unsteady = self._hang_on_rounding(arguments, number, want, got, wrong)
                    if (wrong := wrong & ~unsteady).any():
                        return f"{self._first.describe(number)} {_describe_mismatch(want, got, wrong)}"
                    if unsteady.mean() > _MOST_UNSTEADY:
                        if number in self._uninformed:
                            self._uninformed[number] = "decided by rounding"
                        continue
            self._note_information(number, want)
        errors = list(map(_relative_error, expected, self._second.native(arguments)))
        self._errors.append((arguments, expected, errors))
        return None

    def _hang_on_rounding(self, arguments: list[Any], number: int, want: Any, got: Any, wrong: Any) -> Any:
        """The elements of a result that the first module itself changes, given noise in its last digits."""
        unsteady = np.zeros_like(wrong)
        # Noise moves what cancels to zero by much of its own size, which excuses no large error there.
        least = _LEAST_JUMP * np.abs(_numbers(got) - _numbers(want))
        for seed in range(_JITTERED_RUNS):
            seeds = np.full(self._first.module.num_partitions, float(seed))
            moved = self._first.jittered([*arguments, seeds])[number]
            is_far = np.abs(_numbers(moved) - _numbers(want)) >= least
            unsteady |= is_far & _mismatches(want, moved, self._tolerance)
            is_steady = seed >= _RUNS_TO_SEE_ANY and not unsteady.any()
            if is_steady or not (wrong & ~unsteady).any():
                break
        return unsteady

    def _note_information(self, number: int, values: Any) -> None:
        values = _numbers(values)
        finite = np.isfinite(values)
        # A mask may be half infinite by design, but NaNs mean that the inputs were wrong for it.
        if number not in self._uninformed or np.isnan(values).mean() > 0.1 or finite.mean() < 0.25:
            if not values.size:
                self._uninformed.pop(number, None)
        elif values[finite].any():
            del self._uninformed[number]
        else:
            self._uninformed[number] = "zero"

    def _vacuous(self) -> str | None:
        """A flag, a scalar or a constant may well be zero. An array of computed numbers should not be."""
        everything = len(self._uninformed) == len(self._first.results)
        for number, what in self._uninformed.items():
            result = self._first.results[number]
            matters = what != "zero" or (is_float(result.shape.dtype) and result.shape.element_count > 1)
            if everything or (matters and self._origins.of([result], lambda value: value.operands)):
                return (
                    f"{self._first.describe(number)} was {what} on all data tried, so agreeing proves nothing"
                )
        return "the module returns no arrays" if everything else None

    def _rounding_difference(self) -> str | None:
        """Floats are judged on their best trial: rounding can tip a top-k or a relu on any one."""
        noise: list[list[float]] = []
        for number, result in enumerate(self._first.results):
            errors = [errors[number] for _, _, errors in self._errors if not math.isnan(errors[number])]
            floor = self._allowed_rounding(result)
            error = (min if _is_inexact(result) else max)(errors, default=0)
            if error <= floor:
                continue
            noise = noise or [
                list(map(_relative_error, expected, self._first.native(arguments)))
                for arguments, expected, _ in self._errors
            ]
            own = float(np.nanmax([trial[number] for trial in noise]))
            if error > floor + _ROUNDING_GROWTH * own:
                return (
                    f"{self._first.describe(number)} is the same in f64, but in the module's own types its "
                    f"relative error grew from {own:.1e} to {error:.1e}"
                )
        return None

    def _allowed_rounding(self, result: Instruction) -> float:
        if _is_inexact(result):
            return _ROUNDING_FLOOR * epsilon(result.shape.dtype) + self._tolerance
        # Rounding may tip an argmax. But integers made from integers show it if they were sent as floats.
        parameters = self._first.module.entry.parameters
        sources = self._origins.of([result], lambda value: value.operands)
        return math.inf if any(_is_inexact(parameters[n]) for n in sources) else self._given_tolerance


def _is_inexact(value: Instruction) -> bool:
    return is_float(value.shape.dtype) or value.shape.dtype.startswith("c")


def _signature_differences(first: _Side, second: _Side) -> Iterator[str]:
    for what, old in first.signature.items():
        new = second.signature[what]
        if len(old) != len(new):
            yield f"the number of {what} changed from {len(old)} to {len(new)}"
        yield from (f"the {what} changed: {a} became {b}" for a, b in zip(old, new, strict=False) if a != b)


def _rounding_of_new_constants(first: _Side, second: _Side) -> float:
    """A pass that turns `x / 3` into `x * 0.333` has rounded, and running in f64 doesn't undo that."""
    known = {value for value, _ in _float_constants(first.module)}
    new = {(value, dtype) for value, dtype in _float_constants(second.module) if value not in known}
    # A constant with digits to spare, such as 0.25 or 3, is exact.
    rounded = [dtype for value, dtype in new if (math.frexp(value)[0] * 16) % 1]
    return max((epsilon(dtype) * (0.5 if dtype in ("bf16", "f16") else 8) for dtype in rounded), default=0)


def _float_constants(module: Module) -> Iterator[tuple[float, str]]:
    for constant in module.find("constant"):
        if (dtype := constant.shape.dtype) in ("bf16", "f16", "f32"):
            values = np.array(constant_values(constant) or [], np.float64).astype(numpy_dtype(dtype))
            yield from ((abs(float(value)), dtype) for value in np.unique(values) if np.isfinite(value))


def _numbers(array: Any) -> Any:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64, copy=False)


def _largest(array: Any) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _mismatches(want: Any, got: Any, tolerance: float, noise: float = 0) -> Any:
    if want.dtype.kind not in "fc":
        return want != got
    # The median, since one mask value of -1e30 must not excuse all the other elements.
    sizes = np.abs(want[np.isfinite(want) & (want != 0)])
    typical = np.median(sizes) if sizes.size else 0
    close = np.isfinite(want) & (np.abs(got - want) <= tolerance * (np.abs(want) + typical) + noise)
    return ~(close | (got == want) | np.isnan(want))


def _relative_error(exact: Any, rounded: Any) -> float:
    """NaN where there is nothing to measure against."""
    finite = np.isfinite(exact := _numbers(exact))
    error = np.linalg.norm(_numbers(rounded)[finite] - exact[finite])
    size = np.linalg.norm(exact[finite])
    if not 0 < size < math.inf:
        return math.nan
    return float(error / size) if np.isfinite(error) else math.inf


def _describe_mismatch(want: Any, got: Any, wrong: Any) -> str:
    gaps = np.nan_to_num(np.abs(_numbers(got) - _numbers(want)), nan=math.inf)
    worst = np.unravel_index(np.argmax(np.where(wrong, gaps, -1)), want.shape)
    device, *index = map(int, worst)
    return (
        f"differs in {int(wrong.sum()):,} of {wrong.size:,} elements, most on device {device} at {index}: "
        f"{want[worst]!s} became {got[worst]!s}"
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
