"""What passes between a search and the processes that run the user's code. Imports no JAX."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from hlotool.hlo.errors import HloError
from hlotool.hlo.groups import Groups
from hlotool.xla.planning.reads import Reads
from hlotool.xla.program import Program

Label = bool | int | float | str | None
"""Stands for a value of a choice. Plain values stand for themselves."""

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class Source:
    """A script, or a pickled function. The text is read once, so an edit can't split a search."""

    script: str | None
    text: bytes
    args: tuple[str, ...] = ()
    # Pickled `{choice: {label: value}}`, for the caller's values that aren't plain.
    objects: bytes = b""


@dataclass(frozen=True)
class Menu:
    """The script's AXES and CHOICES. An axis without a list may have any size."""

    axes: dict[str, tuple[int, ...] | None]
    choices: dict[str, tuple[Label, ...]]
    keywords: tuple[str, ...] | None  # that `build` takes; None for any
    required: tuple[str, ...]


@dataclass(frozen=True)
class Traced:
    """A step, or why there is none."""

    reads: Reads
    refusal: str | None = None
    program: Program | None = None
    digest: str = ""  # the same for programs that differ only in source locations
    tokens: float = 0
    notes: tuple[str, ...] = ()
    counted: str = ""  # the input whose size was taken for the tokens
    jitted: tuple[str, ...] = ()  # all that a command jitted
    axis_names: tuple[str, ...] | None = None  # of the mesh that a command made
    argument_bytes: int = 0
    least_seconds: float = 0  # with no program, this is why: it can't win


@dataclass
class Outline:
    """The least that one device does in a step."""

    flops: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by the operands' bits
    sent_bytes: dict[tuple[str, Groups], float] = field(default_factory=lambda: defaultdict(float))


class Screen(Protocol):
    """Tells the tracer whether a step is worth lowering."""

    def least_seconds(self, outline: Outline) -> float: ...

    def is_beaten(self, tokens: float, seconds: float) -> bool: ...


def read_axes(axes: Any) -> dict[str, tuple[int, ...] | None]:
    error = HloError(
        f"{axes!r} doesn't list mesh axes",
        hint='Write ["fsdp", "tensor"], or with the sizes to try, {"fsdp": None, "tensor": [1, 2, 4]}.',
    )
    if not isinstance(axes, list | tuple | Mapping) or not all(isinstance(n, str) and n for n in axes):
        raise error
    found: dict[str, tuple[int, ...] | None] = dict.fromkeys(axes)
    for name, sizes in axes.items() if isinstance(axes, Mapping) else ():
        if sizes is not None:
            listed = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
            if not listed or not all(type(size) is int and size > 0 for size in listed):
                raise error
            found[name] = tuple(dict.fromkeys(listed))
    if len(found) < len(axes):
        raise error
    return found


def read_choices(choices: Any) -> dict[str, dict[Label, Any]]:
    """Each choice's values, by their labels."""
    if isinstance(choices, Mapping) and all(
        isinstance(name, str) and isinstance(values, list | tuple | range | Mapping) and values
        for name, values in choices.items()
    ):
        return {name: _labelled(values) for name, values in choices.items()}
    raise HloError(
        f"{choices!r} doesn't list choices",
        hint='Give each keyword of `build` its values, as in {"batch": [128, 256]}.',
    )


def is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _labelled(values: Any) -> dict[Label, Any]:
    if isinstance(values, Mapping):
        return {name if is_plain(name) else str(name): value for name, value in values.items()}
    labelled: dict[Label, Any] = {}
    for number, value in enumerate(values, 1):
        if is_plain(value):
            labelled[value] = value
        else:
            name = getattr(value, "__name__", None) or _ADDRESS.sub("", str(value))
            labelled[f"{name}#{number}" if name in labelled else name] = value
    return labelled
