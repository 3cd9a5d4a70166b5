"""The scalar unit's integer operations, as Python expressions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

_UNSIGNED_0, _UNSIGNED_1 = "({0} & 4294967295)", "({1} & 4294967295)"
_ORDER = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _wrapped(expression: str) -> str:
    return f"(({expression}) + 2147483648 & 4294967295) - 2147483648"


EXPRESSIONS = {
    "addi": "{0} + {1}",
    "subi": "{0} - {1}",
    "muli": _wrapped("{0} * {1}"),
    "divsi": "int({0} / {1}) if {1} else 0",
    "floordivsi": "{0} // {1} if {1} else 0",
    "ceildivsi": "-(-{0} // {1}) if {1} else 0",
    "divui": f"{_UNSIGNED_0} // {_UNSIGNED_1} if {{1}} else 0",
    "remsi": "{0} - int({0} / {1}) * {1} if {1} else 0",
    "remui": f"{_UNSIGNED_0} % {_UNSIGNED_1} if {{1}} else 0",
    "andi": "{0} & {1}",
    "ori": "{0} | {1}",
    "xori": "{0} ^ {1}",
    "shli": _wrapped("{0} << ({1} & 31)"),
    "shrsi": "{0} >> ({1} & 31)",
    "shrui": f"{_UNSIGNED_0} >> ({{1}} & 31)",
    "absi": "abs({0})",
    "minsi": "min({0}, {1})",
    "maxsi": "max({0}, {1})",
    "minui": f"min({_UNSIGNED_0}, {_UNSIGNED_1})",
    "maxui": f"max({_UNSIGNED_0}, {_UNSIGNED_1})",
    "select": "{1} if {0} else {2}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    **{f"s{name}": f"{{0}} {sign} {{1}}" for name, sign in _ORDER.items()},
    **{f"u{name}": f"{_UNSIGNED_0} {sign} {_UNSIGNED_1}" for name, sign in _ORDER.items()},
}

#: The right operand that leaves the left one as it is. All but `subi` and `divsi` commute.
IDENTITIES = {"addi": 0, "subi": 0, "muli": 1, "divsi": 1, "ori": 0, "xori": 0}


@cache
def function(op: str) -> Callable[..., int]:
    """For folding constants."""
    compiled: Callable[..., int] = eval(f"lambda a, b=0, c=0: int({EXPRESSIONS[op].format('a', 'b', 'c')})")
    return compiled
