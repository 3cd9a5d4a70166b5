"""How a value is divided into chunks, and how one instruction runs chunk by chunk."""

from __future__ import annotations

from typing import NamedTuple

from hlotool.hlo import Shape


class Split(NamedTuple):
    """A dimension read as `[blocks, units, rest]`. A chunk takes its share of the units in every block.

    With one block, chunks are contiguous. More blocks arise where the batch is not the major
    factor of its dimension: after an all-gather along it there is one block for each device.
    """

    dimension: int
    blocks: int
    units: int

    def along(self, dimension: int) -> Split:
        return Split(dimension, self.blocks, self.units)

    def in_blocks(self, blocks: int) -> Split:
        return Split(self.dimension, blocks, self.units)

    def bounds(self, size: int, chunks: int) -> list[tuple[int, int]]:
        """Each chunk's start and limit within one block of a dimension of this size."""
        rest = size // (self.blocks * self.units)
        cuts = [-(-self.units * chunk // chunks) * rest for chunk in range(chunks + 1)]
        return [(cuts[chunk], cuts[chunk + 1]) for chunk in range(chunks)]

    def shapes(self, whole: Shape, chunks: int) -> list[Shape]:
        if whole.is_tuple:
            columns = [self.shapes(element, chunks) for element in whole.elements]
            return [Shape.tuple_of(row) for row in zip(*columns, strict=True)]
        bounds = self.bounds(whole.dims[self.dimension], chunks)
        return [whole.with_dim(self.dimension, self.blocks * (limit - start)) for start, limit in bounds]


class Chunking(NamedTuple):
    """The split of each operand (None: every chunk reads it whole) and of the result.

    A result of None means that the chunks give partial results, which await a combiner.
    """

    operands: tuple[Split | None, ...]
    result: Split | None


RESULT = -1
"""Stands for an instruction's result where an operand's position is expected."""


def dims_of(shape: Shape) -> tuple[int, ...]:
    """An array's dimensions, or those that the arrays of a tuple share."""
    return shape.elements[0].dims if shape.elements else shape.dims
