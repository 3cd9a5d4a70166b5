"""Replaces each instruction of a region with one copy for each chunk.

Any set of chunkings gives a correct program: an operand that arrives in another form than its user's
chunking wants is made whole, and cut again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from hlotool.hlo import Builder, Instruction, attributes, opcodes
from hlotool.passes.overdecompose import pieces
from hlotool.passes.overdecompose.flow import Dataflow
from hlotool.passes.overdecompose.rules import IDENTITIES, combiner
from hlotool.passes.overdecompose.split import Chunking, Split
from hlotool.passes.overdecompose.stagger import stagger
from hlotool.passes.sums import sum_dtype
from hlotool.rewrite import renew_channel


def rewrite(flow: Dataflow, chunkings: Mapping[Instruction, Chunking], chunks: int) -> None:
    stagger(flow.computation, _Rewriter(flow, chunkings, chunks).run())


class _Rewriter:
    def __init__(self, flow: Dataflow, chunkings: Mapping[Instruction, Chunking], chunks: int) -> None:
        self.flow, self.chunkings, self.chunks = flow, chunkings, chunks
        self.computation = flow.computation
        self.parts: dict[tuple[Instruction, Split], list[Instruction]] = {}
        self.wholes: dict[Instruction, Instruction] = {}
        self.collectives: dict[Instruction, int] = {}
        self.fences = {element.operands[0] for element in flow.fenced if element in chunkings}
        self.replaced = set(chunkings)
        for barrier in self.fences:
            self.replaced.update((barrier.operands[0], barrier, *barrier.users))

    def run(self) -> dict[Instruction, int]:
        """Returns the new collectives, each with the number of its chunk."""
        for op in self.flow.instructions:
            if op in self.fences:
                self._split_fence(op)
            elif op in self.chunkings and op not in self.flow.fenced:
                self._split(op, self.chunkings[op])
            elif op not in self.replaced and not self.replaced.isdisjoint(op.operands):
                op.set_operands([self._whole(operand) for operand in op.operands])
        self.computation.root = self._whole(self.computation.root)
        remade = {value for value, _ in self.parts if value.opcode in ("broadcast", "iota")}
        for op in reversed(self.flow.instructions):
            if op in self.replaced or (op in remade and not op.users and not op.is_root):
                self.computation.remove(op)
        return self.collectives

    def _whole(self, value: Instruction) -> Instruction:
        if value in self.replaced and value not in self.wholes:
            split = self.chunkings[value].result
            assert split is not None  # partial results are combined as they are made
            builder = Builder(self.computation, like=value)
            self.wholes[value] = pieces.join(builder, self.parts[value, split], split, value.shape)
        return self.wholes.get(value, value)

    def _parts(self, value: Instruction, split: Split | None) -> list[Instruction]:
        if split is None:
            return [self._whole(value)] * self.chunks
        if (value, split) not in self.parts:
            self.parts[value, split] = pieces.cut(self._whole(value), split, self.chunks)
        return self.parts[value, split]

    def _split(self, op: Instruction, chunking: Chunking) -> None:
        b = Builder(self.computation, like=op)
        columns = [
            self._parts(value, split) for value, split in zip(op.operands, chunking.operands, strict=True)
        ]
        rows = [list(row) for row in zip(*columns, strict=True)]
        if chunking.result is None:
            self.wholes[op] = _PARTIALS[op.opcode](b, op, rows)
            return
        shapes = chunking.result.shapes(op.shape, self.chunks)
        parts = [pieces.copy_for_chunk(b, op, row, shape) for row, shape in zip(rows, shapes, strict=True)]
        self.parts[op, chunking.result] = parts
        for chunk, part in enumerate(parts):
            if op.opcode in _RESIZES and chunking.operands[0]:
                _RESIZES[op.opcode](part, chunking.operands[0].dimension)
            if op.opcode in opcodes.COLLECTIVE:
                self.collectives[part] = chunk
                renew_channel(part)

    def _split_fence(self, barrier: Instruction) -> None:
        """Gives each chunk a barrier of its own, since a shared one would make the chunks wait for
        one another. The first also holds the values that stay whole."""
        b = Builder(self.computation, like=barrier)
        splits = {
            op: split for op in barrier.users if op in self.chunkings and (split := self.chunkings[op].result)
        }
        others = [op for op in barrier.users if op not in splits]
        read = {op.integer("index") for op in barrier.users}
        unread = [value for index, value in enumerate(barrier.operands[0].operands) if index not in read]
        wholes = [self._whole(value) for value in (*(self.flow.fenced[op] for op in others), *unread)]
        columns = [self._parts(self.flow.fenced[op], split) for op, split in splits.items()]
        barriers = [
            b.op("opt-barrier", b.op("tuple", *row, *(() if chunk else wholes)), name=barrier.name)
            for chunk, row in enumerate(zip(*columns, strict=True))
        ]
        for index, (op, split) in enumerate(splits.items()):
            self.parts[op, split] = [b.element(fence, index) for fence in barriers]
        for index, op in enumerate(others, len(splits)):
            self.wholes[op] = b.element(barriers[0], index)


# Attributes that spell out the size of a dimension


def _resize_slice(part: Instruction, dimension: int) -> None:
    bounds = attributes.slice_bounds(part)
    bounds[dimension] = (0, part.shape.dims[dimension], 1)
    part.set_attrs(slice=bounds)


def _resize_dynamic_slice(part: Instruction, dimension: int) -> None:
    part.set_attrs(dynamic_slice_sizes=part.shape.dims)


def _resize_gather(part: Instruction, dimension: int) -> None:
    sizes = list(part.ints("slice_sizes"))
    sizes[dimension] = min(sizes[dimension], part.operands[0].shape.dims[dimension])
    part.set_attrs(slice_sizes=sizes)


_RESIZES: dict[str, Callable[[Instruction, int], None]] = {
    "slice": _resize_slice,
    "dynamic-slice": _resize_dynamic_slice,
    "gather": _resize_gather,
}


# Work that sums over the batch: from each chunk's operands to the whole result

_Rows = list[list[Instruction]]


def _sum_matmuls(b: Builder, op: Instruction, rows: _Rows) -> Instruction:
    # The whole matmul accumulates in f32 and rounds once, so the chunks must not round on their own.
    # One that names its algorithm has chosen its types.
    shape = op.shape if op.attr("algorithm") else op.shape.with_dtype(sum_dtype(op.shape.dtype))
    if op.opcode == "dot" and shape.dtype != op.shape.dtype and {x.shape.dtype for x in rows[0]} == {"bf16"}:
        # XLA on CPU fails on some dots from bf16 to f32. On a TPU the converts fuse, and one pass is exact.
        rows = [[b.convert(x, "f32") for x in row] for row in rows]
        op.attrs.pop("operand_precision", None)
    return pieces.combine(b, [pieces.copy_for_chunk(b, op, row, shape) for row in rows], "add", op.shape)


def _combine_reductions(b: Builder, op: Instruction, rows: _Rows) -> Instruction:
    opcode = combiner(op)
    assert opcode is not None  # the rule lists a reduced axis only if there is a combiner
    identity = IDENTITIES[opcode]
    if identity is not None and attributes.constant_values(op.operands[1]) != [identity]:
        neutral = b.constant(identity, op.operands[1].shape.dtype)  # the initial value counts once
        rows = [rows[0], *([values, neutral] for values, _ in rows[1:])]
    return pieces.combine(b, [pieces.copy_for_chunk(b, op, row, op.shape) for row in rows], opcode, op.shape)


def _chain_scatters(b: Builder, op: Instruction, rows: _Rows) -> Instruction:
    """Each chunk updates the table that the last one left, so that the table itself counts once."""
    table = rows[0][0]
    for _, indices, updates in rows:
        table = pieces.copy_for_chunk(b, op, [table, indices, updates], op.shape)
    return table


_PARTIALS: dict[str, Callable[[Builder, Instruction, _Rows], Instruction]] = {
    "dot": _sum_matmuls,
    "convolution": _sum_matmuls,
    "ragged-dot": _sum_matmuls,
    "reduce": _combine_reductions,
    "scatter": _chain_scatters,
}
