"""Compiler flags as people write them, and as the `// hlotool:` comment keeps them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

from hlotool.hlo.errors import HloError

GivenFlags = Mapping[str, object] | Sequence[str] | str | None

# How a shell, a Dockerfile or a YAML file sets the variable.
_ASSIGNMENT = re.compile(r"(?:export\s+|ENV\s+)?LIBTPU_INIT_ARGS\s*[=:]\s*")
_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_FLAG = re.compile(r"-{0,2}(\w+)\s*=\s*(.*)|--(\w+)(?:\s+(\S+))?", re.DOTALL)


def read_flags(given: GivenFlags) -> dict[str, str]:
    """Names without dashes, and values as text. A string may hold many flags; the last of a name wins."""
    if isinstance(given, Mapping):
        return {str(name).strip().lstrip("-"): _text(value) for name, value in given.items()}
    flags = {}
    for text in [given] if isinstance(given, str) else given or ():
        for word in _words(str(text)):
            found = _FLAG.fullmatch(word)
            if not found:
                raise HloError(
                    f"{word[:200]!r} is not NAME=VALUE",
                    hint="Give a compiler flag, such as xla_enable_async_all_gather=true, or the whole "
                    "text of LIBTPU_INIT_ARGS in quotes.",
                )
            if found[1]:
                flags[found[1]] = found[2].strip(_QUOTES)
            elif found[3].startswith("noxla_"):
                flags[found[3].removeprefix("no")] = "false"
            else:
                flags[found[3]] = found[4] or "true"
    return flags


def flags_in_environment(value: str | None) -> dict[str, str]:
    """Those of a script's LIBTPU_INIT_ARGS. What isn't a flag is for libtpu to refuse, not for us."""
    return read_flags([word for word in _words(value or "") if word[0] == "-" and _FLAG.fullmatch(word)])


def to_hint(flags: Mapping[str, str]) -> str:
    """One word, as the comment needs."""
    return ",".join(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in flags.items())


def from_hint(hint: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in hint.split(",") if pair)
    return {unquote(name): unquote(value) for name, _, value in pairs}


def command_line(flags: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(f"--{name}={_text(value)}" for name, value in flags.items())


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _words(text: str) -> list[str]:
    text = _ASSIGNMENT.sub("", re.sub(r"\\(?=\s|$)", " ", text)).strip().strip(_QUOTES)
    words = (word.strip().strip(_QUOTES) for word in re.split(r"\s(?=[\"']?--|-[a-z]|\w+=)", text))
    return [word for word in words if word]
