"""The model's options. Each is one field, from which every command's flag and function's keyword follow."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict, TypeVar, cast, get_type_hints

from hlotool.hlo.integer_text import read_integers
from hlotool.machine.chip import CHIP_NAMES, Chip
from hlotool.machine.flag_text import GivenFlags, read_flags
from hlotool.units import read_seconds

COLLECTIVE_MODES = ("as-compiled", "blocking", "fused", "sparsecore", "coprocessor")

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    metavar: str
    help: str
    read: Callable[[str], Any] = str
    """The flag's text to the keyword's value. It raises ValueError for text that it can't read."""
    default: Any = None
    is_mapping: bool = False
    """Then the flag is the keyword's singular, and is given once for each NAME=VALUE. `read` gets VALUE."""
    read_all: Callable[[Sequence[str]], Any] | None = None
    """For a mapping that has a syntax of its own. It gets the text of each time that the flag is given."""
    is_list: bool = False
    """Then the flag may be repeated, and `read` gets its texts joined by commas."""


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(text)
    return int(text)


def _cost(text: str) -> float | dict[str, float]:
    if ":" not in text:
        return read_seconds(text)
    return {key.strip(): float(figure) for key, figure in (part.split(":") for part in text.split(","))}


class MachineOptions(TypedDict, total=False):
    chip: Annotated[
        str | os.PathLike[str] | Chip | None,
        Option("NAME|FILE", f"{', '.join(CHIP_NAMES)}, a slice such as v6e-256, or a chip file."),
    ]
    topology: Annotated[str | Sequence[int] | None, Option("4x4x4", "The chips of one slice.")]
    slices: Annotated[int | None, Option("N", "Slices, joined by DCN.", int)]
    mesh: Annotated[
        str | Sequence[int] | None, Option("2,64", "The JAX mesh's shape, where the dump doesn't show it.")
    ]
    vmem_limit: Annotated[str | int | None, Option("64MiB", "The scoped VMEM limit.")]
    collectives: Annotated[
        str, Option(f"[{'|'.join(COLLECTIVE_MODES)}]", "Who drives the collectives.", default="as-compiled")
    ]
    flags: Annotated[
        GivenFlags,
        Option(
            "NAME=VALUE",
            "A flag of the TPU compiler, or all of LIBTPU_INIT_ARGS in quotes. May be repeated.",
            is_mapping=True,
            read_all=read_flags,
        ),
    ]


class ModelOptions(MachineOptions, total=False):
    """The machine, and what the user knows of the program that its dump doesn't say."""

    trip_counts: Annotated[
        Mapping[str, int] | None,
        Option(
            "LOOP=N", "The length of a loop that the dump doesn't show: while.3=32.", _count, is_mapping=True
        ),
    ]
    custom_calls: Annotated[
        Mapping[str, float | Mapping[str, float]] | None,
        Option(
            "NAME=COST",
            "A custom call's cost, by name or target: NAME=120us, or NAME=flops:4e9,hbm_bytes:1e6.",
            _cost,
            is_mapping=True,
        ),
    ]
    values: Annotated[
        Mapping[str, int | Sequence[int]] | None,
        Option(
            "NAME=INTEGERS",
            "What an integer argument holds, or all kernels' lengths or group_sizes: lens=512,2048x63.",
            read_integers,
            is_mapping=True,
        ),
    ]
    group_imbalance: Annotated[
        float, Option("RATIO", "A grouped matmul's largest group over its mean one.", float, default=1.0)
    ]
    attention_window: Annotated[
        int | None, Option("KEYS", "How many keys a query sees, where the dump leaves the mask out.", int)
    ]


@functools.cache
def options_of(kind: type) -> dict[str, Option]:
    """The fields of `MachineOptions` or `ModelOptions`, by keyword."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(kind, include_extras=True).items()}


def machine_part(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in options_of(MachineOptions)}


def takes(kind: type) -> Callable[[_Function], _Function]:
    """Makes a function's `**options` the fields of `kind`: `help()` lists them, and others are refused."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *leading, rest = signature.parameters.values()
        own = {parameter.name: parameter for parameter in leading}
        parameters = own | {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            for name, option in options_of(kind).items()
            if name not in own
        }

        @functools.wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            if unknown := sorted(keywords.keys() - parameters.keys()):
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {unknown[0]!r}")
            return function(*args, **keywords)

        vars(checked)["__signature__"] = signature.replace(parameters=[*parameters.values(), rest])
        return cast(_Function, checked)

    return decorate
