"""Runs a kernel's scalar program over its grid, and counts what happens."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hlotool.costmodel.kernels.translate import Event, translate
from hlotool.hlo.kernel import Kernel

MOST_STEPS = 50_000  # a grid with more steps that differ is sampled
MOST_TRIPS = 2_000_000  # of the loops inside a kernel, all told
_SAMPLED_RUN = 16  # consecutive positions, so that patterns such as "every eighth head" show

_Positions = list[tuple[int, float]]  # along one axis, each with the number of positions that it stands for


class UncountableError(Exception):
    """The body was read, but its work can't be worked out. The message says why."""


@dataclass(frozen=True)
class Counts:
    events: Mapping[Event, float]
    steps: Mapping[tuple[str, int, int], float]
    """By "grid" or "pipeline", whether matrices are multiplied meanwhile, and about how many bytes move."""
    sampled: bool

    def __getitem__(self, kind: str) -> float:
        return sum(count for _, count in self.of(kind))

    def of(self, kind: str) -> Iterator[tuple[Any, float]]:
        return (
            (event.subject, count) for event, count in self.events.items() if event.kind == kind and count
        )


def run(kernel: Kernel, grid: Sequence[int], inputs: int, tables: Mapping[int, Sequence[int]]) -> Counts:
    """`tables` holds the contents of those of the first `inputs` buffers that are known."""
    return _run(
        kernel, tuple(grid), inputs, tuple((number, tuple(table)) for number, table in tables.items())
    )


@lru_cache(maxsize=64)
def _run(
    kernel: Kernel, grid: tuple[int, ...], inputs: int, contents: tuple[tuple[int, tuple[int, ...]], ...]
) -> Counts:
    tables = dict(contents)
    try:
        translation = translate(kernel, grid, set(range(inputs)) - set(tables))
        axes = [_distinct(size, special) for size, special in zip(grid, translation.special, strict=True)]
        sampled = _thin_out(axes, grid)
        namespace: dict[str, Any] = {}
        exec("\n".join(translation.program.render()), namespace)
        memory = [dict(enumerate(tables.get(number, ()))) for number in range(len(kernel.buffers))]
        counts = [0.0] * len(translation.events)
        kinds: defaultdict[tuple[str, int, int], float] = defaultdict(float)
        namespace["run"](_steps(axes), memory, counts, kinds, _Fuel())
    except (ArithmeticError, LookupError, RecursionError, SyntaxError, ValueError) as error:
        raise UncountableError(f"its scalar program can't be run ({error})") from error
    return Counts(dict(zip(translation.events, counts, strict=True)), dict(kinds), sampled)


class _Fuel:
    def __init__(self) -> None:
        self._left = MOST_TRIPS

    def __call__(self, trips: range = range(1), weight: float = 1) -> Iterable[tuple[int, float]]:
        self._left -= len(trips)
        if self._left < 0:
            raise UncountableError(f"its loops run more than {MOST_TRIPS:,} trips that differ")
        return zip(trips, itertools.repeat(weight))


def _distinct(size: int, special: set[int] | None) -> _Positions:
    """Between the positions that the kernel singles out, one step stands for all."""
    if special is None:
        return (
            [(position, 1) for position in range(size)] if size <= MOST_STEPS else _sample(size, MOST_STEPS)
        )
    edges = sorted({edge for each in {0, *special} for edge in (each, each + 1) if 0 <= edge < size} | {size})
    return [(start, stop - start) for start, stop in itertools.pairwise(edges)]


def _thin_out(axes: list[_Positions], grid: Sequence[int]) -> bool:
    """Samples the longest axes until the grid is small enough. Returns whether any is a sample."""
    while math.prod(map(len, axes)) > MOST_STEPS:
        longest = max(range(len(axes)), key=lambda axis: len(axes[axis]))
        if len(axes[longest]) <= 4 * _SAMPLED_RUN:
            break
        axes[longest] = _sample(grid[longest], len(axes[longest]) // 2)
    if math.prod(map(len, axes)) > 100 * MOST_STEPS:
        raise UncountableError("its grid has too many steps that differ")
    return any(weight == 0 for axis in axes for _, weight in axis)


def _sample(size: int, about: int) -> _Positions:
    """Both ends, and evenly spaced runs. Each run follows a step of no weight, which loads its blocks."""
    runs = max(2, about // (_SAMPLED_RUN + 1))
    weight = (size - 2) / (runs * _SAMPLED_RUN)
    positions: _Positions = [(0, 1)]
    for number in range(runs):
        start = 1 + int((number + 0.5) * (size - 2) / runs - _SAMPLED_RUN / 2)
        positions += [(start - 1, 0), *((start + offset, weight) for offset in range(_SAMPLED_RUN))]
    return [*positions, (size - 2, 0), (size - 1, 1)]


def _steps(axes: list[_Positions]) -> Iterator[tuple[tuple[int, ...], float]]:
    positions = itertools.product(*([position for position, _ in axis] for axis in axes))
    weights = itertools.product(*([weight for _, weight in axis] for axis in axes))
    return zip(positions, map(math.prod, weights), strict=True)
