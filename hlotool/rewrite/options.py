"""Reads `key=value,key=value` as the keywords of a pass, by the types that it declares."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from hlotool.hlo import HloError
from hlotool.units import read_bytes

_UNDECLARED = (bool, type(None), int, float, str)


def _integer(text: str) -> int:
    return read_bytes(text) if text[-1:].isalpha() else int(text)


# Tried in this order, since anything reads as a string.
_READERS: dict[type, tuple[Callable[[str], object], str]] = {
    bool: (lambda text: {"true": True, "false": False}[text.lower()], "true or false"),
    type(None): (lambda text: {"none": None}[text.lower()], "none"),
    int: (_integer, "a whole number, or a size such as 16GiB"),
    float: (float, "a number"),
    str: (lambda text: text.strip("'\""), "text"),
}


def parse_options(text: str, target: Callable[..., object], name: str) -> dict[str, Any]:
    if not text.strip():
        return {}
    declared, keywords = _declared(target), {}
    for pair in text.split(","):
        key, equals, value = (part.strip() for part in pair.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise HloError(
                f"the option {pair.strip()!r} of {name} has no value", hint="Write it as key=value."
            )
        if key not in declared:
            raise HloError(
                f"{name} has no option {key}", hint=f"Its options: {', '.join(declared) or 'none'}."
            )
        keywords[key] = _value(value, declared[key], f"the option {key} of {name}")
    return keywords


def _declared(target: Callable[..., object]) -> dict[str, object]:
    """A class's fields, or a function's parameters after the module and the context."""
    parameters = list(inspect.signature(target).parameters.values())
    if not isinstance(target, type):
        parameters = [p for p in parameters if p.kind == p.KEYWORD_ONLY or p.default is not p.empty]
    try:
        hints = typing.get_type_hints(target)
    except (NameError, TypeError):
        hints = {}
    return {p.name: hints.get(p.name) for p in parameters if p.name != "context"}


def _value(text: str, annotation: object, what: str) -> object:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    choices = {
        str(c): c for kind in kinds if typing.get_origin(kind) is Literal for c in typing.get_args(kind)
    }
    if text in choices:
        return choices[text]
    readable = [kind for kind in _READERS if kind in kinds]
    for kind in readable if readable or choices else _UNDECLARED:
        try:
            return _READERS[kind][0](text)
        except (KeyError, ValueError):
            continue
    wanted = [*choices, *(_READERS[kind][1] for kind in reversed(readable))]
    raise HloError(f"{what} can't be {text!r}", hint=f"Give {'; or '.join(wanted)}.")
