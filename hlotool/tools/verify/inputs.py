"""Random arguments: first those under which a module computes numbers, then those that strain it."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hlotool.hlo import Instruction, Module, Shape, opcodes
from hlotool.hlo.attributes import constant_values
from hlotool.tools.verify.origins import Origins
from hlotool.xla.dtypes import integer_limits, largest, numpy_dtype

_NEED_POSITIVE = ("log", "log-plus-one", "power", "rsqrt", "sqrt")
_HAVE_THRESHOLDS = ("abs", "clamp", "compare", "conditional", "maximum", "minimum", "remainder", "sign")
_MOVES = opcodes.MOVES | opcodes.COLLECTIVE | {"convert"}
_KEEP_SIGN = _MOVES | {"add", "divide", "multiply", "reduce"}
_KEEP_INDEX = _MOVES | {"add", "clamp", "maximum", "minimum", "select", "subtract"}
_SMALL_INTEGERS = 16
_MOST_EDGE_TRIALS = 48


class Trial(NamedTuple):
    """A way to draw arguments. No one way suits every program."""

    name: str = "random data"
    shrink: float = 0.5  # a matrix of side n has entries of size n ** -shrink
    powers: tuple[int, int] = (0, 0)  # each float is scaled by a power of ten from this range
    signs: str = "suitable"  # or "positive", or "any"
    integers: str = "local"  # in a "global", "local" or "tiny" table, "around" it, of "any size" or "full"
    switches: int | None = None  # for flags and counters that pick a branch: chance could miss one
    edge: int | None = None  # half the elements are edge values, and a lone scalar is this one of them
    has_nan: bool = False


TRIALS = (Trial(), Trial(shrink=0.25, integers="global", switches=0), Trial(integers="tiny", switches=1))
_EXTREMES = (
    Trial("numbers of either sign", signs="any", integers="around"),
    Trial("integers of the full range", integers="full"),
    Trial("small numbers", powers=(-4, -4)),
    Trial("numbers of many sizes", powers=(-9, 0), integers="any size"),
    Trial("large numbers", powers=(1, 6), integers="any size"),
)
# Tried only for results that the others leave without information.
LAST_RESORTS = (
    Trial(shrink=1, signs="positive"),
    Trial(shrink=0, signs="positive", integers="tiny"),
    Trial(shrink=0),
)


class Inputs:
    """For a `portable` module, and for the thresholds of its rewrite too. Each device gets its own data."""

    def __init__(self, module: Module, *rewrites: Module) -> None:
        origins = Origins(module)
        self._devices = module.num_partitions
        self._shapes = [parameter.shape for parameter in module.entry.parameters]
        self._positive = origins.arguments([i.operands[0] for i in module.find(*_NEED_POSITIVE)], _same_sign)
        self._table_sizes: dict[int, int] = {}
        for indices, size in _lookups(module):
            for number in origins.arguments([indices], _same_index):
                self._table_sizes[number] = min(size, self._table_sizes.get(number, size))
        selectors = [branch.operands[0] for branch in module.find("conditional")]
        conditions = [loop.callee("condition").root for loop in module.find("while")]
        # Devices that disagree on a branch or a trip count would wait for each other for ever.
        choices = selectors + conditions if _communicates_under_control(module) else []
        self._shared = origins.arguments(choices, _until_summed)
        scalars = {n for n, shape in enumerate(self._shapes) if shape.element_count == 1}
        self._switches = {
            n for n in origins.arguments(selectors) & scalars if self._shapes[n].dtype[0] in "psu"
        }
        # A loop of a billion trips never ends, and XLA doesn't check the sizes of ragged groups.
        sizes = [size for i in module.find("ragged-dot", "ragged-all-to-all") for size in i.operands[2:]]
        self._bounds = origins.arguments(conditions) | origins.arguments(sizes, _same_index)
        self._thresholds = sorted({value for m in (module, *rewrites) for value in _thresholds(m)}, key=abs)
        self._has_tested_scalar = any(
            (Origins(m).arguments(_tested(m), _same_index) & scalars) - self._bounds
            for m in (module, *rewrites)
        )
        self._tests_for_nan = any(_tests_for_nan(i) for c in module.control_computations() for i in c)

    def extremes(self) -> list[Trial]:
        """An array holds all the edge values at once, but a scalar needs a trial for each."""
        count = min(5 + 3 * len(self._thresholds), _MOST_EDGE_TRIALS) if self._has_tested_scalar else 1
        edges = [Trial("zeros, limits and the module's own thresholds", edge=n) for n in range(count)]
        return [
            *_EXTREMES,
            *edges,
            *([Trial("data with a NaN", has_nan=True)] if self._tests_for_nan else []),
        ]

    def draw(self, trial: Trial, seed: int) -> list[Any]:
        random = np.random.default_rng([seed, zlib.crc32(repr(trial).encode())])
        arrays = []
        for number, shape in enumerate(self._shapes):
            size = (1 if number in self._shared else self._devices, *shape.dims)
            way = TRIALS[0] if number in self._bounds and trial not in TRIALS + LAST_RESORTS else trial
            if shape.dtype == "pred":
                values = random.random(size) < 0.5
            elif shape.dtype[0] in "su":
                values = self._integers(random, way, number, shape, size)
            else:
                values = self._floats(random, way, number, shape, size)
            if number in self._switches and trial.switches is not None:
                values[0] = trial.switches
            if way.edge is not None and shape.dtype != "pred" and values.size:
                edges = self._edges(shape)
                values = np.where(random.random(size) < 0.5, random.choice(edges, size), values)
                values.flat[0] = edges[way.edge % len(edges)]
            arrays.append(np.broadcast_to(values, (self._devices, *shape.dims)))
        return arrays

    def _integers(self, random: Any, trial: Trial, number: int, shape: Shape, size: tuple[int, ...]) -> Any:
        dtype = numpy_dtype(shape.dtype)
        limits = integer_limits(shape.dtype)
        table = max(self._table_sizes.get(number, _SMALL_INTEGERS), 1)
        whole = table * self._devices
        ranges = {"global": (0, whole), "local": (0, table), "tiny": (0, min(table, 4))}
        low, high = (ranges | {"around": (-2 * whole, 2 * whole)}).get(trial.integers, (-math.inf, math.inf))
        if low == 0 and high > 1 and not shape.dims:
            low = 1  # a lone integer is a step count more often than not, and optimizers divide by that
        widest = np.int64 if limits.min else np.uint64
        values = random.integers(max(low, limits.min), min(high, limits.max + 1), size, dtype=widest)
        if trial.integers == "any size":
            values >>= random.integers(limits.bits, size=size, dtype=widest)
        return values.astype(dtype)

    def _floats(self, random: Any, trial: Trial, number: int, shape: Shape, size: tuple[int, ...]) -> Any:
        values = random.standard_normal(size, dtype=np.float32)
        if trial.signs == "positive" or (trial.signs == "suitable" and number in self._positive):
            values = np.abs(values) + np.float32(0.1)
        values *= max(1, *shape.dims[-2:]) ** -trial.shrink if shape.rank > 1 else 1
        if any(trial.powers):
            values = values * 10 ** random.uniform(*trial.powers, size)
            values = values.clip(-largest(shape.dtype), largest(shape.dtype))
        if trial.has_nan and values.size > 1:
            values.flat[random.integers(values.size)] = math.nan
        if shape.dtype.startswith("c"):
            values = values + 1j * random.standard_normal(size) * np.abs(values)
        return values.astype(numpy_dtype(shape.dtype))

    def _edges(self, shape: Shape) -> Any:
        dtype = numpy_dtype(shape.dtype)
        if shape.dtype[0] not in "su":
            near = [x * factor for x in self._thresholds for factor in (1, 2, -2)]
            return np.array([x for x in (0, -1, 1, *near) if abs(x) <= largest(shape.dtype)]).astype(dtype)
        limits = integer_limits(shape.dtype)
        near = [int(x) + step for x in self._thresholds for step in (0, -1, 1)]
        edges = dict.fromkeys((0, -1, 1, limits.min, limits.max, *near))
        return np.array([x for x in edges if limits.min <= x <= limits.max], dtype)


def _tested(module: Module) -> list[Instruction]:
    return [operand for i in module.find(*_HAVE_THRESHOLDS) for operand in i.operands]


def _thresholds(module: Module) -> Iterable[float]:
    """The constants against which it tests or clips values."""
    for value in Origins(module).of(_tested(module), _same_index):
        if value.opcode == "constant" and value.shape.element_count == 1:
            for x in constant_values(value) or ():
                if math.isfinite(x):
                    yield x


def _tests_for_nan(op: Instruction) -> bool:
    return op.opcode == "is-finite" or (op.opcode == "compare" and op.operands[0] is op.operands[1])


def _same_sign(value: Instruction) -> Iterable[Instruction]:
    if value.opcode in opcodes.SLICES:
        return value.operands[:1]
    is_square = value.opcode == "multiply" and value.operands[0] is value.operands[1]
    return value.operands if value.opcode in _KEEP_SIGN and not is_square else ()


def _same_index(value: Instruction) -> Iterable[Instruction]:
    if value.opcode in opcodes.SLICES:
        return value.operands[:1]
    return value.operands if value.opcode in _KEEP_INDEX else ()


def _until_summed(value: Instruction) -> Iterable[Instruction]:
    return () if value.opcode in opcodes.SAME_FOR_GROUP else value.operands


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
