"""Cuts a whole value into chunks, and puts chunks or partial results together again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.passes.overdecompose.flow import is_remade
from hlotool.passes.overdecompose.split import Split


def cut(value: Instruction, split: Split, chunks: int) -> list[Instruction]:
    b = Builder(value.computation, like=value)
    if value.shape.is_tuple:
        columns = [cut(b.element(value, index), split, chunks) for index in range(len(value.shape.elements))]
        return [b.op("tuple", *row) for row in zip(*columns, strict=True)]
    d = split.dimension
    bounds, shapes = split.bounds(value.shape.dims[d], chunks), split.shapes(value.shape, chunks)
    if is_remade(value, split):
        columns = [_apart(operand, chunks) for operand in value.operands]
        return [
            _remake(b, value, [column[chunk] for column in columns], d, bounds[chunk][0], shapes[chunk])
            for chunk in range(chunks)
        ]
    if split.blocks == 1:
        return [b.slice(name, d, *bound) for name, bound in zip(_apart(value, chunks), bounds, strict=True)]
    return [
        b.reshape(b.slice(_in_blocks(b, name, split), d + 1, *bound), shape.dims)
        for name, bound, shape in zip(_apart(value, chunks), bounds, shapes, strict=True)
    ]


def join(b: Builder, parts: Sequence[Instruction], split: Split, shape: Shape) -> Instruction:
    if shape.is_tuple:
        columns = [[b.element(part, index) for part in parts] for index in range(len(shape.elements))]
        joined = [
            join(b, column, split, element) for column, element in zip(columns, shape.elements, strict=True)
        ]
        return b.op("tuple", *joined)
    if split.blocks == 1:
        return b.op("concatenate", *parts, shape=shape, dimensions=[split.dimension])
    blocks = [_in_blocks(b, part, split) for part in parts]
    return b.op("reshape", b.op("concatenate", *blocks, dimensions=[split.dimension + 1]), shape=shape)


def combine(b: Builder, partials: Sequence[Instruction], opcode: str, shape: Shape) -> Instruction:
    total = reduce(lambda so_far, partial: b.op(opcode, so_far, partial), partials)
    return total if total.shape.dtype == shape.dtype else b.op("convert", total, shape=shape)


def copy_for_chunk(b: Builder, op: Instruction, operands: Sequence[Instruction], shape: Shape) -> Instruction:
    return b.clone(op, operands, shape=shape, **({"sharding": None} if op.attr("sharding") else {}))


def _remake(
    b: Builder, value: Instruction, operands: list[Instruction], dimension: int, start: int, shape: Shape
) -> Instruction:
    copy = copy_for_chunk(b, value, operands, shape)
    counts_rows = value.opcode == "iota" and value.integer("iota_dimension") == dimension
    return b.op("add", copy, b.full(shape, start)) if counts_rows and start else copy


def _in_blocks(b: Builder, value: Instruction, split: Split) -> Instruction:
    dims, d = value.shape.dims, split.dimension
    return b.reshape(value, (*dims[:d], split.blocks, dims[d] // split.blocks, *dims[d + 1 :]))


def _apart(value: Instruction, chunks: int) -> list[Instruction]:
    """A name for each chunk to read it by. XLA fuses loops that read one array, and they would then wait
    for each other. Each barrier holds the last, since equal ones could be merged."""
    if not value.shape.dims or value.opcode in ("broadcast", "constant", "iota"):
        return [value] * chunks
    b, names = Builder(value.computation, like=value), [value]
    while len(names) < chunks:
        names.append(b.op("opt-barrier", names[-1], name="apart"))
    return names
