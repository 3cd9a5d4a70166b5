"""What is known of the contents of a program's integer arguments: recorded in its dump, or given."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hlotool.analysis.integers import integer_range
from hlotool.analysis.values import Value
from hlotool.hlo import HloError, Module, Shape
from hlotool.hlo.groups import transposed_iota
from hlotool.hlo.integer_text import hinted_values
from hlotool.hlo.sources import op_name
from hlotool.hlo.tokens import Input, likeliest_tokens

_TILED = re.compile(r"devices=\[([\d,]+)\](?:<=\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))")
_ONE_SHARDING = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*\}")
_LISTED = 12


@dataclass(frozen=True)
class Argument:
    value: Value
    shape: Shape
    name: str

    @property
    def is_integer(self) -> bool:
        return holds_integers(self.shape)

    @property
    def sharding(self) -> str:
        text = self.value.instruction.attr("sharding") or ""
        listed = _ONE_SHARDING.findall(text[1:-1]) if self.value.path and text.startswith("{{") else ()
        return "".join(listed[self.value.path[0] :][:1]) if listed else text

    def shards(self) -> tuple[list[int], list[int]]:
        """How many shards each dimension has, and for each device the number of its own, row by row."""
        match = _TILED.search(self.sharding)
        if not match:
            return [1] * self.shape.rank, []
        tiles, sizes, order, listed = (
            [int(n) for n in (part or "").split(",") if n] for part in match.groups()
        )
        devices = listed or transposed_iota(sizes, order or range(len(sizes)))
        copies = math.prod(tiles[self.shape.rank :])
        places = sorted(range(len(devices)), key=devices.__getitem__)
        return tiles[: self.shape.rank], [place // copies for place in places]


@dataclass(frozen=True)
class Contents:
    """By the argument's number, row by row: all of the array, one device's part, or one integer for all."""

    arguments: int = 0  # in the module that they are for. A piece of it has others
    values: Mapping[int, Sequence[int]] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)

    def sentence(self, numbers: frozenset[int]) -> tuple[str, ...]:
        names = ", ".join(self.names[number] for number in sorted(numbers))
        said = f"Work that depends on {names} is counted for the values recorded or given: see --value."
        return (said,) if names else ()


def holds_integers(shape: Shape) -> bool:
    return shape.dtype.startswith(("s", "u", "pred"))


def arguments_of(module: Module) -> list[Argument]:
    """Each has JAX's name for it, or else the parameter's. JAX passes very many as one tuple."""
    parameters = module.entry.parameters
    if len(parameters) == 1 and parameters[0].shape.is_tuple:
        return [
            Argument(Value(parameters[0], (n,)), s, str(n))
            for n, s in enumerate(parameters[0].shape.elements)
        ]
    return [
        Argument(Value(p), p.shape, op_name(p).replace("\\", "") or re.sub(r"\.\d+$", "", p.name))
        for p in parameters
    ]


def token_input(module: Module) -> Input | None:
    """Of one device's program. Only a sharding tells how large the whole of an input is."""
    inputs = []
    for each in arguments_of(module):
        if each.is_integer and each.shape.rank and (each.sharding or module.num_partitions == 1):
            dims = [size * count for size, count in zip(each.shape.dims, each.shards()[0], strict=False)]
            replicas = [module.replica_count] * (module.replica_count > 1)
            dtype = re.sub(r"^[su]", lambda sign: "int" if sign[0] == "s" else "uint", each.shape.dtype)
            inputs.append(Input(each.name, dtype, (*replicas, *dims)))
    found = likeliest_tokens(inputs)
    return found if found and any(found.signs_of_tokens) else None


def numbers_named(arguments: Sequence[Argument], name: str) -> list[int]:
    return [
        number
        for number, argument in enumerate(arguments)
        if name.lstrip("%") in (str(number), argument.name, argument.value.instruction.name)
        if argument.is_integer and (not argument.value.path or name == str(number))
    ]


def integer_names(module: Module) -> str:
    names = [f"{a.name} ({a.shape.dtype}{list(a.shape.dims)})" for a in arguments_of(module) if a.is_integer]
    return ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "") or "none"


def contents_of(module: Module, given: Mapping[str, Sequence[int]]) -> Contents:
    """What the dump records, and over that what is `given` by name or number. Other names are passed over."""
    if not given and "values" not in module.hints:
        return Contents()
    arguments = arguments_of(module)
    try:
        recorded = hinted_values(module.hints.get("values", ""))
    except ValueError:
        raise HloError(
            "the values in its `// hlotool:` comment can't be read",
            source=module.source,
            hint="Dump it again, or delete `values=` from that line.",
        ) from None
    values: dict[int, Sequence[int]] = {n: v for n, v in recorded.items() if 0 <= n < len(arguments)}
    for name, numbers in given.items():
        for number in numbers_named(arguments, name):
            _check(arguments[number], numbers)
            values[number] = numbers
    return Contents(len(arguments), values, {number: arguments[number].name for number in values})


def _check(argument: Argument, numbers: Sequence[int]) -> None:
    count, (low, high) = argument.shape.element_count, integer_range(argument.shape.dtype)
    if len(numbers) not in (1, count, count * math.prod(argument.shards()[0])):
        raise HloError(
            f"{argument.name} holds {count:,} integers, but {len(numbers):,} were given",
            hint="Give them all, or one for all. 2048x64 is 2048 that many times.",
        )
    if not low <= min(numbers) <= max(numbers) <= high:
        raise HloError(f"{argument.name} is {argument.shape.dtype}, which holds only {low} to {high}")
