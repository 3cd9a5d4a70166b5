"""The one reader and printer of sizes, times and shares. Readers raise ValueError, saying what to write."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping

_BYTES = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
_DECIMAL_BYTES = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "KB": 10**3}
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_COUNTS = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3, "": 1}
_FLOPS = {f"{prefix}FLOP": 1000**power for power, prefix in reversed(list(enumerate(["", *"kMGTPE"])))}
_QUANTITY = re.compile(r"((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(e[-+]?\d+)?\s*(\D*)")


def read_bytes(text: str) -> int:
    """MiB and its like are powers of 1,024, and MB and its like powers of 1,000."""
    return round(_read(text, _BYTES | _DECIMAL_BYTES, "a size", "96MiB or 16GB"))


def read_seconds(text: str) -> float:
    return _read(text, _SECONDS | {"\u00b5s": 1e-6}, "a time", "3.5ms or 120us")


def read_share(text: str) -> float:
    return _read(text, {"%": 0.01}, "a share", "10%")


def read_count(text: str) -> float:
    return _read(text, _COUNTS, "a count", "4096, 300B or 15T")


def _read(text: str, units: Mapping[str, float], what: str, example: str) -> float:
    sizes = {unit.casefold(): size for unit, size in units.items()}
    if match := _QUANTITY.fullmatch(text.strip().casefold()):
        number, unit = float(match[1].replace(",", "") + (match[2] or "")), match[3]
        if number == 0 and not unit:  # only zero is the same in every unit
            return 0
        if unit in sizes and math.isfinite(number * sizes[unit]):
            return number * sizes[unit]
    raise ValueError(f"Write {what} with its unit, as in {example}.")


def seconds_text(seconds: float, digits: int | None = None) -> str:
    """Three figures, so that a column lines up, or up to `digits` of them."""
    # What would round up to 1,000 takes the next unit.
    unit = _unit(seconds / (1 - 0.5 / 10 ** (digits or 3)), _SECONDS)
    return f"{_figures(seconds / _SECONDS[unit], digits)} {unit}" if seconds else "0 s"


def bytes_text(size: float, digits: int | None = None) -> str:
    unit = _unit(size, _BYTES)
    return f"{size:.0f} B" if unit == "B" else f"{_figures(size / _BYTES[unit], digits)} {unit}"


def bytes_apart(size: float, limit: float, text: Callable[[float], str] = bytes_text) -> tuple[str, str]:
    """Both as `text` has them, or with more figures where that would make them look equal."""
    pairs = [(text(size), text(limit)), *((bytes_text(size, n), bytes_text(limit, n)) for n in range(4, 13))]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def flops_text(flops: float) -> str:
    unit = _unit(flops, _FLOPS)
    return f"{flops:.0f} FLOP" if unit == "FLOP" else f"{_figures(flops / _FLOPS[unit])} {unit}"


def brief_bytes(size: float) -> str:
    """For a sentence: 64 MiB, 1.5 GiB."""
    return _brief(size, _BYTES)


def brief_flops(flops: float) -> str:
    return _brief(flops, _FLOPS)


def brief_count(count: float) -> str:
    return _brief(count, _COUNTS).replace(" ", "")


def count_text(count: float) -> str:
    """Whole from 100 up, and three figures below."""
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def dollars_text(dollars: float) -> str:
    """With no sign. To the cent, or below a dollar to three figures."""
    return f"{dollars:,.2f}" if dollars >= 1 else f"{dollars:#.3g}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _brief(value: float, units: Mapping[str, float]) -> str:
    unit = _unit(value, units)
    return f"{round(value / units[unit], 1 if units[unit] > 1 else 0):g} {unit}"


def _unit(value: float, units: Mapping[str, float]) -> str:
    """The largest that `value` fills."""
    return next((unit for unit, size in units.items() if abs(value) >= size), list(units)[-1])


def _figures(value: float, digits: int | None = None) -> str:
    if digits:
        return f"{value:,.{digits}g}"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"
