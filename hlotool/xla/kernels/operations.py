"""Names, attributes and types of Mosaic's operations, from MLIR's bindings."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jaxlib.mlir._mlir_libs._mlir import ir  # jaxlib.mlir.ir would import NumPy, a fifth of the start

Operation = Any  # an ir.OpView

_SCALAR_TYPE = re.compile(r"(bf|f|ui|si|i)(\d+)(\w*)")
_HLO_PREFIX = {"bf": "bf", "f": "f", "ui": "u", "si": "s", "i": "s"}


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


def name_of(operation: Operation) -> str:
    return str(operation.operation.name).removeprefix("stable_mosaic.")


def attribute(operation: Operation, name: str) -> Any:
    """None if there is none."""
    attributes = operation.attributes
    return attributes[name] if name in attributes else None  # noqa: SIM401


def value_of(operation: Operation, name: str, default: Any) -> Any:
    """An attribute that is one integer, boolean or string."""
    found = attribute(operation, name)
    return default if found is None else found.value


def integers(operation: Operation, name: str) -> list[int]:
    """An attribute that is an array of integers, dense or of attributes."""
    return [int(number) for number in attribute(operation, name) or ()]


def parameters(tpu_attribute: Any) -> str:
    """What stands in the brackets of `#tpu.name<...>`. The bindings hold these only as text."""
    return str(tpu_attribute).partition("<")[2].removesuffix(">")


def shaped_types(values: Any) -> list[Type]:
    """The types of those values that are vectors or memory."""
    return [found for value in values if (found := _shaped(value.type))]


@lru_cache(maxsize=256)
def _shaped(type_: Any) -> Type | None:
    is_vector = isinstance(type_, ir.VectorType)
    if not (is_vector or isinstance(type_, ir.MemRefType)):
        return None
    dims = tuple(max(size, -1) for size in type_.shape)
    space = "" if is_vector else parameters(type_.memory_space).partition(",")[0]
    element = str(type_.element_type).partition("<")[0]
    scalar = _SCALAR_TYPE.fullmatch(element)
    if scalar is None:
        return Type(is_vector, dims, element, 32, space)
    dtype = "pred" if element == "i1" else _HLO_PREFIX[scalar[1]] + scalar[2] + scalar[3].lower()
    return Type(is_vector, dims, dtype, int(scalar[2]), space)
