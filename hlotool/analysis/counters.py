"""XLA's arithmetic on a loop's scalars, done for many trips at once while they step evenly."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from hlotool.analysis.integers import ARITHMETIC, COMPARISONS, integer_range, quotient, remainder, wrapping
from hlotool.hlo import Instruction
from hlotool.hlo.attributes import constant_values

_FLOAT_DIGITS = {"bf16": 8, "f16": 11, "f32": 24, "f64": 53}
_LARGEST_F16 = 65504
_ON_FLOATS = ("add", "subtract", "multiply", "negate", "minimum", "maximum", "select", "convert", "compare")
_LINEAR = ("add", "subtract", "negate", "convert", "bitcast", "bitcast-convert")
_OPERATIONS: dict[str, Callable[..., int]] = ARITHMETIC | {
    # By zero, as XLA has it.
    "divide": lambda a, b: quotient(a, b) if b else -1,
    "remainder": lambda a, b: remainder(a, b) if b else a,
    "not": operator.invert,
    "convert": int,
    "bitcast": int,
    "bitcast-convert": int,
}


class Unknown(Exception):
    pass


class Counter(NamedTuple):
    """A whole number that is `now + n * step` after n more trips, for every n below `lasts`."""

    now: int
    step: int = 0
    lasts: float = math.inf


def literal(constant: Instruction) -> Counter:
    values = constant_values(constant) if constant.shape.element_count == 1 else None
    if not values or not float(values[0]).is_integer():
        raise Unknown
    return _held_in(constant.shape.dtype, may_round=True)(Counter(int(values[0])))


def is_integer(instruction: Instruction) -> bool:
    return instruction.shape.dtype.startswith(("s", "u", "pred"))


def operation(instruction: Instruction) -> Callable[..., Counter]:
    """What it makes of its operands, as its type holds it."""
    opcode, dtype = instruction.opcode, instruction.shape.dtype
    values = (instruction, *instruction.operands)
    if any(value.shape.is_tuple or value.shape.element_count != 1 for value in values):
        raise Unknown
    if opcode not in _ON_FLOATS and not all(map(is_integer, values)):
        raise Unknown
    if opcode == "compare" and (test := COMPARISONS.get(instruction.attr("direction") or "")):
        return lambda a, b: _compare(test, a, b)
    if opcode == "convert" and dtype == "pred":
        return lambda a: _compare(operator.ne, a, Counter(0))
    if opcode not in _OPERATIONS:
        raise Unknown
    # XLA may keep more digits than a float's type has, and doesn't wrap a float into an integer.
    hold = _held_in(dtype, may_round=all(map(is_integer, instruction.operands)))
    return lambda *operands: hold(_exactly(opcode, operands))


def _exactly(opcode: str, operands: tuple[Counter, ...]) -> Counter:
    apply = _OPERATIONS[opcode]
    nows, steps, lasts = zip(*operands, strict=True)
    if opcode in _LINEAR:
        return Counter(apply(*nows), apply(*steps), min(lasts))
    if opcode == "multiply" and not all(steps):
        return Counter(apply(*nows), nows[0] * steps[1] + nows[1] * steps[0], min(lasts))
    return Counter(apply(*nows), 0, 1 if any(steps) else min(lasts))


def _compare(test: Callable[..., int], a: Counter, b: Counter) -> Counter:
    gap, step = a.now - b.now, a.step - b.step
    until_level = max(-(gap // step), 1) if step and gap * step <= 0 else math.inf
    return Counter(int(test(gap, 0)), 0, min(a.lasts, b.lasts, until_level))


def _held_in(dtype: str, *, may_round: bool) -> Callable[[Counter], Counter]:
    """An integer type wraps what it can't hold, and a float rounds it. Without `may_round` that's unknown."""
    if dtype in _FLOAT_DIGITS:
        low, high = -(1 << _FLOAT_DIGITS[dtype]), 1 << _FLOAT_DIGITS[dtype]
    elif dtype.startswith(("s", "u", "pred")):
        low, high = integer_range(dtype)
    else:
        raise Unknown

    def hold(value: Counter) -> Counter:
        now, step, lasts = value
        if not low <= now <= high:
            now = _rounded(now, dtype) if dtype in _FLOAT_DIGITS else wrapping(dtype)(now)
            if now != value.now and not may_round:
                raise Unknown
            return Counter(now, 0, 1 if step else lasts)
        if step:
            return Counter(now, step, min(lasts, ((high if step > 0 else low) - now) // step + 1))
        return value

    return hold


def _rounded(value: int, dtype: str) -> int:
    if abs(value) > (_LARGEST_F16 if dtype == "f16" else 1 << 64):
        raise Unknown
    unit = 1 << abs(value).bit_length() - _FLOAT_DIGITS[dtype]
    return round(Fraction(value, unit)) * unit  # a tie goes to the even neighbour
