"""MLIR's generic text form, which has one operation a line, as a tree."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache

_OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"(?:stable_mosaic\.)?([\w.]+)"\(([^)]*)\)')
_ARGUMENT = re.compile(r"(%\w+): (.*?)(?=, %|\):$)")
_SHAPED = re.compile(r"(vector|memref)<((?:[\d?]+x)*)([!\w.]+)")
_SPACE = re.compile(r"memory_space<(\w+)")
_SCALAR_TYPE = re.compile(r"(bf|f|ui|si|i)(\d+)(\w*)")
_HLO_PREFIX = {"bf": "bf", "f": "f", "ui": "u", "si": "s", "i": "s"}


@dataclass(slots=True)
class Block:
    arguments: dict[str, str] = field(default_factory=dict)  # name: type
    operations: list[Operation] = field(default_factory=list)


@dataclass(slots=True)
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # attributes and types
    regions: list[Block]

    def attribute(self, pattern: str) -> str | None:
        match = re.search(pattern, self.text)
        return match[1] if match else None

    def integers(self, name: str) -> list[int]:
        """An attribute that is an array of integers, in the present form or the older one."""
        listed = self.attribute(rf"\b{name} = (?:array<\w+|\[)([^>\]]*)") or ""
        return [int(number) for number in re.findall(r"-?\b\d+", listed)]

    @property
    def result_type(self) -> Type | None:
        return first_type(self.text.rpartition(") -> ")[2])

    @property
    def operand_types(self) -> list[Type]:
        """Only those that are vectors or memory."""
        signature = self.text.rpartition(" : (")[2].rpartition(") -> ")[0]
        return [_shaped(kind, sizes, element, "") for kind, sizes, element in _SHAPED.findall(signature)]


@dataclass(frozen=True, slots=True)
class Type:
    is_vector: bool
    dims: tuple[int, ...]  # -1 where dynamic
    dtype: str  # its HLO name
    bits: int
    space: str

    @property
    def elements(self) -> int:
        return math.prod(self.dims)


@lru_cache(maxsize=4096)
def first_type(text: str) -> Type | None:
    """The first vector or memref type in `text`."""
    match = _SHAPED.search(text)
    if not match:
        return None
    space = _SPACE.search(text)
    return _shaped(match[1], match[2], match[3], space[1] if space else "")


def _shaped(kind: str, sizes: str, element: str, space: str) -> Type:
    dims = tuple(-1 if size == "?" else int(size) for size in sizes.split("x")[:-1])
    scalar = _SCALAR_TYPE.fullmatch(element)
    if scalar is None:
        return Type(kind == "vector", dims, element, 32, space)
    dtype = "pred" if element == "i1" else _HLO_PREFIX[scalar[1]] + scalar[2] + scalar[3].lower()
    return Type(kind == "vector", dims, dtype, int(scalar[2]), space)


def parse_operations(text: str) -> Operation:
    """The outermost operation."""
    top = Operation("", [], [], "", [Block()])
    unclosed = [top]
    for indented in text.splitlines():
        line = indented.lstrip()
        if match := _OPERATION.match(line):
            first, count, name, operands = match.groups()
            results = [f"{first}#{n}" for n in range(int(count))] if count else [first] if first else []
            operation = Operation(
                name, results, operands.split(", ") if operands else [], line[match.end() :], []
            )
            unclosed[-1].regions[-1].operations.append(operation)
            if line.endswith("({"):
                operation.regions.append(Block())
                unclosed.append(operation)
        elif line.startswith("^"):
            unclosed[-1].regions[-1].arguments = dict(_ARGUMENT.findall(line))
        elif line == "}, {":
            unclosed[-1].regions.append(Block())
        elif line.startswith("})"):
            unclosed.pop().text += line
    return top.regions[0].operations[0]
