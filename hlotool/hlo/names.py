"""Which names XLA's parser takes."""

import re

_TYPE = re.compile(
    r"pred|token|opaque|bf16|[su](?:1|2|4|8|16|32|64)|f(?:16|32|64)|c(?:64|128)|f\d+e\d+m\d+\w*"
)
_STRAY_CHARACTER = re.compile(r"[^\w.\-]", re.ASCII)
_FAIR_START = re.compile(r"[A-Za-z]|_(?!_)|__xla_")


def legal_name(wanted: str) -> str:
    """`wanted`, or a name close to it. XLA keeps the names of types, and those that start with `__`."""
    name = _STRAY_CHARACTER.sub("_", wanted)
    if _TYPE.fullmatch(name):
        return f"{name}_"
    return name if _FAIR_START.match(name) else f"a{name}"
