"""What a step's time means to whoever pays for it: tokens a second, dollars and days."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hlotool.hlo.errors import HloError
from hlotool.machine.options import Option
from hlotool.units import read_count

RUN_TOKENS_OPTION = Option("15T", "The tokens in a whole run, to give its days and dollars.")

_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 24 * _SECONDS_PER_HOUR
_KEYS = (
    "tokens_per_second",
    "tokens_per_second_per_chip",
    "dollars_per_million_tokens",
    "run_tokens",
    "run_days",
    "run_dollars",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Throughput:
    """The base of an estimate and of a plan's entry. A figure is None where what it needs isn't known."""

    tokens: float = 0
    """In a step, over all devices."""
    tokens_from: str = ""
    """The input or the option that gave them."""
    dollars_per_hour: float | None = None
    """For all the chips."""
    run_tokens: float | None = None

    def _seconds_and_chips(self) -> tuple[float, int]:
        raise NotImplementedError

    @property
    def tokens_per_second(self) -> float | None:
        seconds, _ = self._seconds_and_chips()
        return self.tokens / seconds if self.tokens and seconds else None

    @property
    def tokens_per_second_per_chip(self) -> float | None:
        return self.tokens_per_second and self.tokens_per_second / self._seconds_and_chips()[1]

    @property
    def dollars_per_million_tokens(self) -> float | None:
        return self._dollars(1e6)

    @property
    def run_days(self) -> float | None:
        """Of steps alone: no compiling, checkpoints or restarts."""
        rate = self.tokens_per_second
        return self.run_tokens / rate / _SECONDS_PER_DAY if self.run_tokens and rate else None

    @property
    def run_dollars(self) -> float | None:
        return self._dollars(self.run_tokens)

    def _dollars(self, tokens: float | None) -> float | None:
        if not (tokens and self.tokens_per_second and self.dollars_per_hour):
            return None
        return tokens * self.dollars_per_hour / _SECONDS_PER_HOUR / self.tokens_per_second

    def _throughput_dict(self) -> dict[str, object]:
        figures = {key: getattr(self, key) for key in _KEYS}
        return {"tokens": self.tokens or None, "tokens_from": self.tokens_from, **figures}


def read_tokens(formula: str | float, what: str) -> float:
    """A count, or a product or quotient of counts."""
    tokens = 1.0
    try:
        for factor in str(formula).split("*"):
            dividend, *divisors = map(read_count, factor.split("/"))
            tokens *= dividend / math.prod(divisors)
    except (ValueError, ZeroDivisionError):
        tokens = math.nan
    if not 0 < tokens < math.inf:
        raise HloError(
            f"can't read {str(formula)!r} as the tokens in a {what}",
            hint="Give a count above zero, as in 15T, or multiply and divide, as in '{devices}*4*8192'.",
        )
    return tokens
