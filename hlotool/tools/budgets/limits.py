"""Limits on an estimate, and what is over them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import HloError, opcodes
from hlotool.tools.analyze.fit import ops_that_overflow
from hlotool.tools.budgets.baseline import Baseline
from hlotool.units import bytes_text, read_bytes, read_seconds, read_share, seconds_text

_NAMES_A_SCATTER = re.compile(r"(reduce|psum)[-_]scatter")
_FIGURES: dict[str, tuple[str, Callable[[float, int], str]]] = {
    "step_seconds": ("step time", seconds_text),
    "peak_hbm_bytes": ("peak memory", bytes_text),
    "exposed_collective_seconds": ("exposed communication", seconds_text),
}


@dataclass(frozen=True)
class BudgetCheck:
    """True if there is no breach."""

    estimate: Estimate
    breaches: tuple[str, ...]
    warnings: tuple[str, ...]
    """What the user should know even if the step passes."""

    def __bool__(self) -> bool:
        return not self.breaches

    def __str__(self) -> str:
        verdict = [f"over budget: {breach}" for breach in self.breaches] or ["within budget"]
        return "\n".join([*(f"warning: {warning}" for warning in self.warnings), *verdict])


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Each limit is a number of seconds or bytes, a share up to 1, or text: "3.5ms", "16GiB", "5%"."""

    max_step_time: float | str | None = None
    max_peak_memory: float | str | None = None
    max_exposed_communication: float | str | None = None
    """A time, or a share of the step such as "10%"."""
    min_mfu: float | str | None = None
    require_fit: bool = False
    require_collectives: Iterable[str] | str = ()
    forbid_collectives: Iterable[str] | str = ()
    baseline: str | os.PathLike[str] | None = None
    max_slowdown: float | str | None = None
    max_memory_growth: float | str | None = None
    allow_unmodelled: bool = False
    """Whether a time may pass although part of the module couldn't be costed."""

    def __post_init__(self) -> None:
        """A mistyped limit is refused before the module is timed."""
        for name in ("require_collectives", "forbid_collectives"):
            object.__setattr__(self, name, _kinds(getattr(self, name)))
        self._limits(step_seconds=1)
        _share(self.min_mfu)
        if (self.baseline is None) == bool(self._growths):
            raise HloError(
                "a baseline and a limit on slowdown or memory growth need each other",
                hint="Give both: a stored report or dump, and a share such as 5%.",
            )

    def __bool__(self) -> bool:
        asked = self.require_fit, self.require_collectives, self.forbid_collectives
        return any((self._limits(1), self._growths, self.min_mfu is not None, *asked))

    def check(self, result: Estimate) -> BudgetCheck:
        baseline = None if self.baseline is None else Baseline.read(Path(self.baseline), result)
        misfits, present = list(_misfits(result)), _collectives(result)
        breaches = (
            *self._excesses(result, baseline),
            *self._left_out(result),
            *(misfits if self.require_fit else ()),
            *self._collective_breaches(present),
        )
        warnings = (
            *(() if self.require_fit else misfits),
            *self._doubts(result, present),
            *(baseline.warnings if baseline else ()),
        )
        return BudgetCheck(result, breaches, warnings)

    def _limits(self, step_seconds: float) -> dict[str, float]:
        def time_or_share(text: str) -> float:
            return read_share(text) * step_seconds if "%" in text else read_seconds(text)

        return _given(
            step_seconds=_limit(self.max_step_time, read_seconds, "3.5ms"),
            peak_hbm_bytes=_limit(self.max_peak_memory, read_bytes, "16GiB"),
            exposed_collective_seconds=_limit(self.max_exposed_communication, time_or_share, "200us or 10%"),
        )

    @cached_property
    def _growths(self) -> dict[str, float]:
        return _given(step_seconds=_share(self.max_slowdown), peak_hbm_bytes=_share(self.max_memory_growth))

    def _excesses(self, result: Estimate, baseline: Baseline | None) -> Iterator[str]:
        for figure, limit in self._limits(result.step_seconds).items():
            what, text = _FIGURES[figure]
            if (found := getattr(result, figure)) > limit:
                yield f"{what} is {text(found, 5)}, over the budget of {text(limit, 5)}"
        if (least := _share(self.min_mfu)) is not None and result.mfu < least:
            yield f"MFU is {100 * result.mfu:.5g}%, under the budget of {100 * least:.5g}%"
        for figure, share in self._growths.items():
            what, text = _FIGURES[figure]
            found, before = getattr(result, figure), getattr(baseline, figure)
            if found > before * (1 + share + 1e-9):  # the order of a sum must not fail a limit of 0%
                more = f"{100 * (found / before - 1):,.4g}% more" if before else "more"
                yield (
                    f"{what} is {text(found, 5)}, {more} than the baseline's {text(before, 5)}, "
                    f"where {100 * share:g}% is allowed"
                )

    def _left_out(self, result: Estimate) -> Iterator[str]:
        is_timed = {*self._limits(1), *self._growths} - {"peak_hbm_bytes"} or self.min_mfu is not None
        if result.unmodelled and is_timed and not self.allow_unmodelled:
            first = result.unmodelled[0]
            yield (
                f"the times leave out {len(result.unmodelled)} instruction(s), so they can't be held to a "
                f"budget. The first is {first.name}: {first.reason.rstrip('.')}. Give what is missing, or "
                "allow unmodelled instructions"
            )

    def _collective_breaches(self, present: dict[str, list[str]]) -> Iterator[str]:
        for kind in self.require_collectives:
            if kind not in present:
                others = ", ".join(sorted(present)) or "none"
                yield f"there is no {kind}, which is required (collectives present: {others})"
        for kind in self.forbid_collectives:
            if names := present.get(kind):
                shown = [*names[:4], "..."] if len(names) > 4 else names
                yield f"{kind} is forbidden, but there is {', '.join(shown)}"

    def _doubts(self, result: Estimate, present: dict[str, list[str]]) -> Iterator[str]:
        if result.fits_hbm and result.fit == "close":
            most, usable = bytes_text(result.peak_hbm_bytes_range[1]), bytes_text(result.usable_hbm_bytes)
            yield f"the step may not fit: it needs up to {most} of HBM, and a device has {usable}"
        whole = set(present.get("all-reduce", ())).intersection(present.get("reduce-scatter", ()))
        if whole and "reduce-scatter" in self.require_collectives:
            yield f"reduce-scatters such as {min(whole)} run as all-reduces on this machine"


def _misfits(result: Estimate) -> Iterator[str]:
    if not result.fits_hbm:
        peak, usable = bytes_text(result.peak_hbm_bytes, 5), bytes_text(result.usable_hbm_bytes, 5)
        yield f"the step doesn't fit: it needs {peak} of HBM, and a {result.chip} device has {usable}"
    if over := ops_that_overflow(result):
        op, limit = max(over, key=lambda pair: pair[0].cost.vmem_bytes)
        needed, allowed = bytes_text(op.cost.vmem_bytes, 5), bytes_text(limit, 5)
        yield f"the step doesn't fit: {op.name} needs {needed} of VMEM, and the limit is {allowed}"


def _collectives(result: Estimate) -> dict[str, list[str]]:
    """The report's ops by kind. A reduce-scatter that runs as an all-reduce keeps its name, and is both."""
    present: dict[str, list[str]] = {}
    for op in result.ops:
        if op.cost.transfer and (kind := op.cost.transfer.kind) in opcodes.COLLECTIVE:
            present.setdefault(kind, []).append(op.name)
            if kind == "all-reduce" and _NAMES_A_SCATTER.match(op.name):
                present.setdefault("reduce-scatter", []).append(op.name)
    return present


def _given(**limits: float | None) -> dict[str, float]:
    return {figure: limit for figure, limit in limits.items() if limit is not None}


def _limit(value: float | str | None, read: Callable[[str], float], example: str) -> float | None:
    if value is None:
        return None
    with suppress(ValueError, TypeError):
        limit = read(value) if isinstance(value, str) else value
        if not isinstance(limit, bool) and 0 <= limit < math.inf:
            return limit
    raise HloError(f"{value!r} is not a budget", hint=f"Give a number and a unit, as in {example}.")


def _share(value: float | str | None) -> float | None:
    share = _limit(value, read_share, "5%")
    if share and share > 1 and not isinstance(value, str):
        raise HloError(f"{value!r} is not a share", hint='Give text such as "5%", or a number such as 0.05.')
    return share


def _kinds(given: Iterable[str] | str) -> tuple[str, ...]:
    lists = [given] if isinstance(given, str) else given
    kinds = tuple(kind.strip() for text in lists for kind in text.split(","))
    for kind in kinds:
        if kind not in opcodes.COLLECTIVE:
            known = ", ".join(sorted(opcodes.COLLECTIVE))
            raise HloError(f"{kind!r} is not a collective", hint=f"Give one of {known}.")
    return kinds
