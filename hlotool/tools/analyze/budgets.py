"""Limits on an estimate, for tests and CI: step time, memory, exposed communication and collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import HloError, Module, opcodes
from hlotool.tools.analyze import estimate
from hlotool.units import bytes_text, read_bytes, read_seconds, read_share, seconds_text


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
        def time_or_share(text: str) -> float:
            return read_share(text) * step_seconds if "%" in text else read_seconds(text)

        return (
            _limit(self.max_step_time, read_seconds, "3.5ms"),
            _limit(self.max_peak_memory, read_bytes, "16GiB"),
            _limit(self.max_exposed_communication, time_or_share, "200us or 10%"),
        )

    def _excesses(self, result: Estimate) -> Iterator[str]:
        step, memory, exposed = self._limits(result.step_seconds)
        for what, limit, attribute, text in (
            ("step time", step, "step_seconds", seconds_text),
            ("peak memory", memory, "peak_hbm_bytes", bytes_text),
            ("exposed communication", exposed, "exposed_collective_seconds", seconds_text),
        ):
            if limit is not None and (found := getattr(result, attribute)) > limit:
                yield f"{what} is {text(found, 5)}, over the budget of {text(limit, 5)}"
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
                shown = [*names[:4], "..."] if len(names) > 4 else names
                yield f"{kind} is forbidden, but there is {', '.join(shown)}"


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


def _limit(value: float | str | None, read: Callable[[str], float], example: str) -> float | None:
    if value is None:
        return None
    with suppress(ValueError):
        limit = read(value) if isinstance(value, str) else value
        if not isinstance(limit, bool) and 0 <= limit < math.inf:
            return limit
    raise HloError(f"{value!r} is not a budget", hint=f"Give a number and a unit, as in {example}.")


def _kinds(given: Iterable[str] | str) -> tuple[str, ...]:
    lists = [given] if isinstance(given, str) else given
    kinds = tuple(kind.strip() for text in lists for kind in text.split(","))
    for kind in kinds:
        if kind not in opcodes.COLLECTIVE:
            known = ", ".join(sorted(opcodes.COLLECTIVE))
            raise HloError(f"{kind!r} is not a collective", hint=f"Give one of {known}.")
    return kinds
