"""Random arguments under which a module computes numbers, not NaNs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hlotool.hlo import Instruction, Module, Shape
from hlotool.hlo.shape import dtype_bits
from hlotool.tools.verify.origins import Origins
from hlotool.xla.dtypes import numpy_dtype

_NEED_POSITIVE = ("log", "log-plus-one", "power", "rsqrt", "sqrt")
_MOVES = "all-gather all-to-all broadcast collective-permute concatenate convert reshape slice transpose"
_KEEP_SIGN = frozenset(f"{_MOVES} add all-reduce divide multiply reduce reduce-scatter".split())
_KEEP_INDEX = frozenset(f"{_MOVES} add clamp maximum minimum pad select subtract".split())
_READ_THE_FIRST = ("dynamic-slice", "gather")
_UNBOUNDED_INTEGERS = 16


class Trial(NamedTuple):
    """A way to draw arguments. No one way suits every program."""

    shrink: float  # a matrix of side n has entries of size n ** -shrink
    all_positive: bool
    integers: str  # the tables that they index: "global", "local" or "tiny"
    switches: int | None = None  # for flags and counters that pick a branch: chance could miss one


TRIALS = (Trial(0.5, False, "local"), Trial(0.25, False, "global", 0), Trial(0.5, False, "tiny", 1))
# Tried only for results that the others leave without information.
LAST_RESORTS = (Trial(1.0, True, "local"), Trial(0.0, True, "tiny"), Trial(0.0, False, "local"))


class Inputs:
    """For a `portable` module. Each device gets its own data."""

    def __init__(self, module: Module) -> None:
        origins = Origins(module)
        self._devices = module.num_partitions
        self._shapes = [parameter.shape for parameter in module.entry.parameters]
        self._positive = origins.of([i.operands[0] for i in module.find(*_NEED_POSITIVE)], _same_sign)
        self._table_sizes: dict[int, int] = {}
        for indices, size in _lookups(module):
            for number in origins.of([indices], _same_index):
                self._table_sizes[number] = min(size, self._table_sizes.get(number, size))
        # Devices that disagree on a branch or a trip count would wait for each other for ever.
        selectors = [branch.operands[0] for branch in module.find("conditional")]
        choices = selectors + [loop.callee("condition").root for loop in module.find("while")]
        self._shared = origins.of(choices, _until_summed) if _communicates_under_control(module) else set()
        deciding = origins.of(selectors, lambda value: value.operands)
        self._switches = {
            n for n in deciding if self._shapes[n].rank == 0 and self._shapes[n].dtype[0] in "psu"
        }

    def draw(self, trial: Trial, seed: int) -> list[Any]:
        random = np.random.default_rng([seed, (TRIALS + LAST_RESORTS).index(trial)])
        arrays = []
        for number, shape in enumerate(self._shapes):
            size = (1 if number in self._shared else self._devices, *shape.dims)
            values = self._values(random, trial, number, shape, size).astype(numpy_dtype(shape.dtype))
            if number in self._switches and trial.switches is not None:
                values[0] = trial.switches
            arrays.append(np.broadcast_to(values, (self._devices, *shape.dims)))
        return arrays

    def _values(self, random: Any, trial: Trial, number: int, shape: Shape, size: tuple[int, ...]) -> Any:
        if shape.dtype == "pred":
            return random.random(size) < 0.5
        if shape.dtype[0] in "su":
            table = self._table_sizes.get(number, _UNBOUNDED_INTEGERS)
            limit = {"global": table * self._devices, "local": table, "tiny": min(table, 4)}[trial.integers]
            limit = min(limit, 1 << (dtype_bits(shape.dtype) - (shape.dtype[0] == "s")))
            # A lone integer is a step count more often than not, and optimizers divide by that.
            return random.integers(0 if shape.dims or limit < 2 else 1, max(limit, 1), size)
        values = random.standard_normal(size, dtype=np.float32)
        if trial.all_positive or number in self._positive:
            values = np.abs(values) + np.float32(0.1)
        if shape.dtype.startswith("c"):
            values = values + 1j * random.standard_normal(size)
        return values * (max(1, *shape.dims[-2:]) ** -trial.shrink if shape.rank > 1 else 1)


def _same_sign(value: Instruction) -> Iterable[Instruction]:
    if value.opcode in _READ_THE_FIRST:
        return value.operands[:1]
    is_square = value.opcode == "multiply" and value.operands[0] is value.operands[1]
    return value.operands if value.opcode in _KEEP_SIGN and not is_square else ()


def _same_index(value: Instruction) -> Iterable[Instruction]:
    if value.opcode in _READ_THE_FIRST:
        return value.operands[:1]
    return value.operands if value.opcode in _KEEP_INDEX else ()


def _until_summed(value: Instruction) -> Iterable[Instruction]:
    return () if value.opcode in ("all-reduce", "all-gather") else value.operands


def _communicates_under_control(module: Module) -> bool:
    inner = tuple(callee for i in module.find("while", "conditional") for callee in i.callees)
    return bool(inner) and any(i.attr("channel_id") for c in module.callees_first(inner) for i in c)


def _lookups(module: Module) -> Iterable[tuple[Instruction, int]]:
    """Each array of indices, with the size of what it indexes."""
    for lookup in module.find("gather", "scatter"):
        indexed = lookup.ints("start_index_map") or lookup.ints("scatter_dims_to_operand_dims")
        if indexed:
            indices = lookup.operands[len(lookup.operands) // 2]
            yield indices, min(lookup.operands[0].shape.dims[d] for d in indexed)
    for lookup in module.find("dynamic-slice", "dynamic-update-slice"):
        dims = lookup.operands[0].shape.dims
        offsets = lookup.operands[len(lookup.operands) - len(dims) :]
        yield from ((offset, size) for offset, size in zip(offsets, dims, strict=False) if size > 1)
