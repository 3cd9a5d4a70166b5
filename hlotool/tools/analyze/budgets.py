"""Limits on an estimate, for tests and CI: step time, memory, exposed communication and collectives."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import HloError, Module, opcodes
from hlotool.tools.analyze import estimate

_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*(\S*)\s*")
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_BYTES = {"TiB": 2.0**40, "GiB": 2.0**30, "MiB": 2.0**20, "KiB": 2.0**10, "B": 1.0}
_DECIMAL_BYTES = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "KB": 1e3}


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Times are seconds or text such as "3.5ms"; memory is bytes or text such as "16GiB"."""

    max_step_time: float | str | None = None
    max_peak_memory: float | str | None = None
    max_exposed_communication: float | str | None = None
    """A time, or a share of the step such as "10%"."""
    require_collectives: Iterable[str] | str = ()
    forbid_collectives: Iterable[str] | str = ()
    allow_unmodelled: bool = False
    """Whether a time may pass although part of the module couldn't be costed."""

    def __post_init__(self) -> None:
        for name in ("require_collectives", "forbid_collectives"):
            object.__setattr__(self, name, _kinds(getattr(self, name)))
        self._limits(step_seconds=1)  # a mistyped limit is refused before the module is timed

    def __bool__(self) -> bool:
        return any(limit is not None for limit in self._limits(1)) or any(
            (self.require_collectives, self.forbid_collectives)
        )

    def breaches(self, result: Estimate) -> list[str]:
        """A sentence for each limit that `result` is over."""
        return [*self._excesses(result), *self._collective_breaches(result)]

    def _limits(self, step_seconds: float) -> tuple[float | None, ...]:
        return (
            _quantity(self.max_step_time, _SECONDS, "3.5ms"),
            _quantity(self.max_peak_memory, _BYTES | _DECIMAL_BYTES, "16GiB"),
            _quantity(self.max_exposed_communication, _SECONDS | {"%": step_seconds / 100}, "200us or 10%"),
        )

    def _excesses(self, result: Estimate) -> Iterator[str]:
        step, memory, exposed = self._limits(result.step_seconds)
        for what, limit, attribute, units in (
            ("step time", step, "step_seconds", _SECONDS),
            ("peak memory", memory, "peak_hbm_bytes", _BYTES),
            ("exposed communication", exposed, "exposed_collective_seconds", _SECONDS),
        ):
            if limit is not None and (found := getattr(result, attribute)) > limit:
                yield f"{what} is {_spelt(found, units)}, over the budget of {_spelt(limit, units)}"
        if result.unmodelled and not self.allow_unmodelled and (step, exposed) != (None, None):
            first = result.unmodelled[0]
            yield (
                f"the times leave out {len(result.unmodelled)} instruction(s), so they can't be held to a "
                f"budget. The first is {first.name}: {first.reason.rstrip('.')}. Give what is missing, or "
                "allow unmodelled instructions"
            )

    def _collective_breaches(self, result: Estimate) -> Iterator[str]:
        present: dict[str, dict[str, None]] = {}
        for op in result.ops:
            if op.cost.transfer:
                present.setdefault(op.cost.transfer.kind, {})[op.name] = None
        for kind in self.require_collectives:
            if kind not in present:
                others = ", ".join(sorted(present.keys() & opcodes.COLLECTIVE)) or "none"
                yield f"there is no {kind}, which is required (collectives present: {others})"
        for kind in self.forbid_collectives:
            if names := list(present.get(kind, ())):
                yield f"{kind} is forbidden, but there is {', '.join(names[:4])}{', ...' * (len(names) > 4)}"


def take_budget(options: dict[str, Any]) -> Budget:
    """Removes a budget's keywords from `options`."""
    return Budget(
        **{field.name: options.pop(field.name) for field in fields(Budget) if field.name in options}
    )


def check_budget(module: Module, **options: Any) -> tuple[Estimate, list[str]]:
    """The estimate and its breaches. `options` are those of `Budget` and of `estimate`."""
    if not (budget := take_budget(options)):
        raise HloError("no budget was given", hint='Give at least one, such as max_step_time="3ms".')
    result = estimate(module, **options)
    return result, budget.breaches(result)


def _quantity(value: float | str | None, units: Mapping[str, float], example: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value)
        # Only zero is the same in every unit.
        if match and (match[2] in units or (not match[2] and float(match[1]) == 0)):
            return float(match[1]) * units.get(match[2], 0)
    elif not isinstance(value, bool) and 0 <= value < math.inf:
        return value
    raise HloError(
        f"{value!r} is not a budget", hint=f"Give a number and a unit ({', '.join(units)}), as in {example}."
    )


def _kinds(given: Iterable[str] | str) -> tuple[str, ...]:
    lists = [given] if isinstance(given, str) else given
    kinds = tuple(kind.strip() for text in lists for kind in text.split(","))
    for kind in kinds:
        if kind not in opcodes.COLLECTIVE:
            known = ", ".join(sorted(opcodes.COLLECTIVE))
            raise HloError(f"{kind!r} is not a collective", hint=f"Give one of {known}.")
    return kinds


def _spelt(value: float, units: Mapping[str, float]) -> str:
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    return f"{value / units[unit]:.5g} {unit}"
