"""The baseline, and how an estimate of something else becomes a row beside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from hlotool.costmodel.confidence import difference_error
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module
from hlotool.machine.options import ModelOptions
from hlotool.tools.analyze import estimate
from hlotool.tools.analyze.fit import over_vmem_limit
from hlotool.tools.whatif.result import Alternative
from hlotool.units import brief_bytes, bytes_apart

_SECONDS_PER_HOUR = 3600
_SAME = 0.005


class Study:
    def __init__(
        self,
        module: Module,
        options: ModelOptions,
        prices: Mapping[str, float],
        progress: Callable[[str], None],
    ) -> None:
        """`prices` are dollars a chip-hour, by the chip's name."""
        self.module = module
        self.progress = progress
        self.base = estimate(module, **options)
        self.machine = self.base.machine
        self.options = options
        self.is_compiled = module.is_scheduled
        self._prices = prices
        self.baseline = self.row("baseline", "as it is", self.base)

    def estimate(self, module: Module | None = None, **changes: Unpack[ModelOptions]) -> Estimate:
        return estimate(module or self.module, **(self.options | changes))

    def row(
        self, axis: str, name: str, result: Estimate, *, control: Estimate | None = None, **fields: Any
    ) -> Alternative:
        """`control` is the baseline after whatever had to be redone to try the option."""
        # Memory doesn't depend on the machine, and is slow to work out.
        peak = (self.base if result.module is self.base.module else result).peak_hbm_bytes
        misfit = self._misfit(result, peak)
        row = Alternative(axis=axis, name=name, fits=not misfit, misfit=misfit, peak_hbm_bytes=peak, **fields)
        if control and abs(control.step_seconds - self.base.step_seconds) > _SAME * self.base.step_seconds:
            row = replace(row, like_for_like_change=result.step_seconds / control.step_seconds - 1)
        return self.timed(row, result.step_seconds, result, result.machine.chips)

    def timed(self, row: Alternative, seconds: float, result: Estimate, chips: int) -> Alternative:
        chip, base = result.machine.chip, self.base.step_seconds
        price = self._prices.get(chip.name, chip.dollars_per_hour or None)
        scale = seconds / result.step_seconds if result.step_seconds else 1
        errors = {cause: scale * error for cause, error in result.errors.items()}
        error = difference_error(self.base.errors, errors, base)
        return replace(
            row,
            step_seconds=seconds,
            change=seconds / base - 1 if base else 0.0,
            chips=chips,
            dollars_per_step=None if price is None else price * chips * seconds / _SECONDS_PER_HOUR,
            within_error=row.axis != "baseline" and abs(seconds - base) <= error,
        )

    def _misfit(self, result: Estimate, peak: int) -> str | None:
        machine = result.machine
        if peak > machine.usable_hbm_bytes:
            return "HBM: {} of {}".format(*bytes_apart(peak, machine.usable_hbm_bytes, brief_bytes))
        as_compiled = machine.chip == self.machine.chip and machine.vmem_limit_is_assumed
        if self.base.stage == "compiled" and as_compiled:
            return None  # it did compile, whatever its limit was
        over = max(over_vmem_limit(result), key=lambda pair: pair[0].cost.vmem_bytes, default=None)
        return over and f"VMEM: {brief_bytes(over[0].cost.vmem_bytes)} of {brief_bytes(over[1])}"
