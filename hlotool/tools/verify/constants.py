"""The numbers that a rewrite's rounded constants stand for.

A pass that turns `x / 3` into `x * 0.334` has rounded, and running in f64 doesn't undo that. A tolerance
for it would hide every fault of that size. So we solve for the 1/3, and the comparison stays strict.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from hlotool.hlo import Builder, Instruction, Module
from hlotool.hlo.attributes import constant_values
from hlotool.tools.verify.differences import scale_of
from hlotool.tools.verify.origins import Origins
from hlotool.tools.verify.widen import widened
from hlotool.xla.dtypes import epsilon, numpy_dtype

_MOST_UNKNOWNS, _MOST_STEPS = 8, 6  # each costs a compile
_MOST_ROUNDINGS = 8  # in gaps between the numbers of a constant's type
_NUDGE = 1e-6  # relative, to measure a slope
_STEEPEST = 1e3  # an element that moves so many times as far as a constant is noise, or has jumped


class RoundedConstants:
    """The float constants of `after` that `before` lacks. Both are `portable`."""

    def __init__(self, before: Module, after: Module) -> None:
        self._after = after
        old = {constant.name: _sizes(constant) for constant in before.find("constant")}
        self._new = {c.name: c for c in after.find("constant") if _sizes(c) != old.get(c.name, set())}
        sizes = {size for constant in self._new.values() for size in _sizes(constant)}
        self._unknown = sizes.difference(*old.values())
        # A known value is mostly a copy, but 0.1 may also have been 1 / 10. Short ones, as 0.25, are exact.
        copies = {size for size in sizes - self._unknown if (math.frexp(size[0])[0] * 16) % 1}
        self._solved_for = [*sorted(self._unknown), *sorted(copies)][:_MOST_UNKNOWNS]
        self._values = np.array([value for value, _ in self._solved_for])
        self._exact = self._values

    def restored(self, exact: Any = None, quantized: Collection[str] = ()) -> Module:
        """`after`, widened, with the numbers found so far in place of its constants."""
        module = widened(self._after, quantized)
        exact = dict(zip(self._solved_for, self._exact if exact is None else exact, strict=True))
        for convert in module.find("convert"):
            constant = self._new.get(convert.operands[0].name)
            if constant and convert.shape.dtype == "f64" and _sizes(constant) & exact.keys():
                b, dtype = Builder(convert.computation), constant.shape.dtype
                values = [math.copysign(exact.get((abs(x), dtype), x), x) for x in _stored(constant)]
                convert.computation.replace(convert, b.reshape(b.constant(values, "f64"), convert.shape.dims))
        return module

    def solve(self, run: Callable[[Module], list[Any]], expected: list[Any]) -> bool:
        """Newton's method, for the numbers with which `run` gives `expected`. Says whether any changed."""
        floats = [n for n, want in enumerate(expected) if want.dtype.kind in "fc"]
        if not floats or not self._solved_for or len(self._unknown) > _MOST_UNKNOWNS:
            return False

        def misses(exact: Any) -> Any:
            found = run(self.restored(exact))
            parts = [((found[n] - expected[n]) / scale_of(expected[n])).ravel() for n in floats]
            return np.concatenate([part.view(np.float64) for part in parts])

        start, miss = self._exact, misses(self._exact)
        nudges = np.diag(self._values * _NUDGE)
        slopes = np.stack([(misses(start + nudge) - miss) / _NUDGE for nudge in nudges], axis=1)
        smooth = (np.abs(slopes) < _STEEPEST).all(axis=1)
        for _ in range(_MOST_STEPS):
            rows = smooth & np.isfinite(miss)
            step = np.linalg.lstsq(slopes[rows], miss[rows], rcond=1e-5)[0] * self._values
            previous = self._exact
            self._exact = np.array(list(map(_if_rounded, previous - step, self._solved_for)))
            if np.allclose(self._exact, previous, rtol=1e-14, atol=0):
                break
            miss = misses(self._exact)
        return not np.allclose(self._exact, start, rtol=1e-14, atol=0)

    def tolerances(self) -> dict[int, float]:
        """Where there are too many to solve for: their rounding, for each result that they reach."""
        if len(self._unknown) <= _MOST_UNKNOWNS:
            return {}
        origins, tolerances = Origins(self._after), {}
        tables = {constant for constant in self._new.values() if _sizes(constant) & self._unknown}
        for number, result in enumerate(self._after.entry.root.operands):
            if reaching := origins.of([result]) & tables:
                tolerances[number] = _MOST_ROUNDINGS * max(epsilon(c.shape.dtype) for c in reaching)
        return tolerances

    def doubt(self) -> str | None:
        """A few roundings of an f32 are harmless. Those of a bf16 are as large as a fault."""
        for exact, (value, dtype) in zip(self._exact, self._solved_for, strict=True):
            if dtype != "f32" and _rounded(exact, dtype) != value:
                return f"they agree only if the {dtype} {value:g} is {exact:g}, which doesn't round to it"
        return None


def _if_rounded(exact: float, size: tuple[float, str]) -> float:
    """`exact`, if the constant can be its rounding. One that the type holds needed none, and was changed."""
    value, dtype = size
    is_near = abs(exact - value) <= _MOST_ROUNDINGS * epsilon(dtype) * value
    return exact if is_near and not math.isclose(_rounded(exact, dtype), exact, rel_tol=1e-10) else value


def _rounded(value: float, dtype: str) -> float:
    return float(np.float64(value).astype(numpy_dtype(dtype)))


def _stored(constant: Instruction) -> list[float]:
    values = np.array(constant_values(constant) or [], np.float64).astype(numpy_dtype(constant.shape.dtype))
    return list(values.astype(np.float64).tolist())


def _sizes(constant: Instruction) -> set[tuple[float, str]]:
    if (dtype := constant.shape.dtype) not in ("bf16", "f16", "f32"):
        return set()
    return {(abs(value), dtype) for value in _stored(constant) if value and math.isfinite(value)}
