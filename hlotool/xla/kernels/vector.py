"""What each vector operation of Mosaic costs, in elements."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from hlotool.hlo.kernel import Matmul, Work
from hlotool.xla.kernels.operations import (
    Operation,
    Type,
    attribute,
    integers,
    name_of,
    parameters,
    shaped_types,
    value_of,
)

LANES = 128
_REGISTER = {-1: LANES, -2: 8}
_KEEPS_REPEATS = ("constant", "broadcast", "splat", "shape_cast")


@dataclass(slots=True)
class Tally:
    """The work of a region, while it is being read."""

    repeats: dict[object, frozenset[int]]
    """The axes, from the last, along which a value repeats. Mosaic computes one register along those."""
    matmuls: Counter[Matmul] = field(default_factory=Counter)
    vector_ops: int = 0
    transcendentals: int = 0
    cross_lane_elements: int = 0

    def add(self, operation: Operation, result: Type) -> None:
        name = name_of(operation).rpartition(".")[2]
        if axes := self._repeated_axes(name, operation, result):
            self.repeats[operation.results[0]] = axes
            sizes = enumerate(result.dims, -len(result.dims))
            dims = (min(size, _REGISTER.get(axis, 1)) if axis in axes else size for axis, size in sizes)
            result = replace(result, dims=tuple(dims))
        _RULES.get(name, _elementwise)(self, operation, result)

    def _repeated_axes(self, name: str, operation: Operation, result: Type) -> frozenset[int]:
        rank = len(result.dims)
        every = frozenset(range(-rank, 0))
        if name == "iota":
            along = integers(operation, "dimensions") or [value_of(operation, "dimension", rank - 1)]
            return every - {axis - rank for axis in along}
        if name not in _KEEPS_REPEATS and _RULES.get(name) not in (None, _transcendental, _divide):
            return frozenset()
        for operand in operation.operands:
            for source in shaped_types([operand]):
                if name == "shape_cast" and source.dims[-2:] != result.dims[-2:]:
                    return frozenset()
                varying = {axis for axis, size in enumerate(source.dims, -len(source.dims)) if size > 1}
                every -= varying - self.repeats.get(operand, frozenset())
        return every

    def work(self) -> Work:
        matmuls = tuple(replace(matmul, count=count) for matmul, count in self.matmuls.items())
        return Work(matmuls, self.vector_ops, self.transcendentals, self.cross_lane_elements)


def _slots(vector: Type) -> int:
    """A row takes whole registers, however few of their lanes it fills."""
    if len(vector.dims) < 2:
        return vector.elements
    return math.prod(vector.dims[:-1]) * -(-vector.dims[-1] // LANES) * LANES


def _free(tally: Tally, operation: Operation, result: Type) -> None:
    """Loads and stores have issue slots of their own, and the rest only renames registers."""


def _elementwise(tally: Tally, operation: Operation, result: Type) -> None:
    tally.vector_ops += _slots(result)


def _transcendental(tally: Tally, operation: Operation, result: Type) -> None:
    tally.transcendentals += _slots(result)


def _divide(tally: Tally, operation: Operation, result: Type) -> None:
    """A reciprocal and a multiplication."""
    tally.transcendentals += _slots(result)
    tally.vector_ops += _slots(result)


def _cross_lane(tally: Tally, operation: Operation, result: Type) -> None:
    tally.cross_lane_elements += result.elements


def _transpose(tally: Tally, operation: Operation, result: Type) -> None:
    if integers(operation, "permutation")[-1:] != [len(result.dims) - 1]:
        tally.cross_lane_elements += result.elements


def _reduce(tally: Tally, operation: Operation, result: Type) -> None:
    """Registers are first combined elementwise; only the last of each row is reduced across its lanes."""
    source = shaped_types(operation.operands)[0]
    tally.vector_ops += _slots(source)
    reduced = integers(operation, "reduction_dims") or [
        value_of(operation, "axis", value_of(operation, "dim", 0))
    ]
    if len(source.dims) - 1 in reduced:
        tally.cross_lane_elements += LANES * math.prod(
            size for axis, size in enumerate(source.dims) if axis not in reduced
        )


def _matmul(tally: Tally, operation: Operation, result: Type) -> None:
    lhs, rhs = shaped_types(operation.operands)[:2]
    if numbers := parameters(attribute(operation, "dimension_numbers")):
        lists = [[int(n) for n in re.findall(r"\d+", part)] for part in re.findall(r"\[[^\]]*\]", numbers)]
        contracted, batched = lists[0], lists[5] if len(lists) > 5 else []
    else:
        contracted, batched = [0 if value_of(operation, "transpose_lhs", False) else 1], []
    k = math.prod(lhs.dims[axis] for axis in contracted)
    batch = math.prod(lhs.dims[axis] for axis in batched)
    if not k * batch:
        return
    precision = "highest" if parameters(attribute(operation, "precision")) == "fp32" else None
    m, n = lhs.elements // (k * batch), rhs.elements // (k * batch)
    tally.matmuls[Matmul(m, k, n, lhs.dtype, rhs.dtype, precision)] += batch
    if len(lhs.dims) - 1 not in contracted:  # the MXU transposes only its right operand for free
        tally.cross_lane_elements += lhs.elements


_Rule = Callable[[Tally, Operation, Type], None]
_NAMES: dict[_Rule, str] = {
    _free: "constant load vector_load strided_load shape_cast reshape broadcast splat repeat concatenate "
    "bitcast extract extract_strided_slice assume_multiple",
    _transcendental: "exp exp2 expm1 log log2 log1p tanh sqrt rsqrt reciprocal sin cos tan erf powf atan2",
    _divide: "divf",
    _cross_lane: "rotate dynamic_rotate gather dynamic_gather sort scan",
    _transpose: "transpose",
    _reduce: "multi_reduction reduce_index all_reduce",
    _matmul: "matmul",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
