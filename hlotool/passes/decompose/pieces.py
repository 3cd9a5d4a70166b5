"""Emits a site's work for one block, or for one half of it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.hlo.attributes import slice_bounds
from hlotool.passes.decompose.scope import Index, Scope
from hlotool.passes.decompose.sites import BlockSplit, Site
from hlotool.passes.sums import sum_dtype

Windows = dict[int, tuple[Index, int]]
"""An offset and a size for each dimension that is cut."""


def piece_dims(
    site: Site, split: BlockSplit, shape: Shape, along: int | None, halved_along: int | None
) -> list[int]:
    """Rounded up: where blocks don't divide a dimension, slices clamp and the last ones overlap."""
    parts = [1] * shape.rank
    for dimension, count in ((along, site.blocks), (halved_along, split.count)):
        if dimension is not None:
            parts[dimension] *= count
    return [-(-size // count) for size, count in zip(shape.dims, parts, strict=True)]


def piece_shape(site: Site, split: BlockSplit, value: Instruction) -> Shape:
    """Of an all-gather, or of a part of the site's work."""
    dims = piece_dims(site, split, value.shape, site.dimension(value), split.dimension_in(site, value))
    return Shape(value.shape.dtype, tuple(dims))


def operand_cuts(
    site: Site, split: BlockSplit, node: Instruction
) -> Iterable[tuple[Instruction, int | None, int | None]]:
    """Each operand, with the dimensions along which its blocks and its halves lie."""
    return zip(node.operands, site.axis[node].operands, (split.axis or site.axis)[node].operands, strict=True)


def carried_inputs(site: Site) -> list[Instruction]:
    """What a loop must carry for the site's pieces."""
    return [value.operands[0] if _is_plain_broadcast(value) else value for value in site.inputs]


class Piece:
    def __init__(self, scope: Scope, site: Site, split: BlockSplit, block: Index, half: int) -> None:
        self._scope, self._site, self._split = scope, site, split
        self.block, self.half = block, half

    def compute(
        self, received: Mapping[Instruction, Instruction], widened: Container[Instruction] = ()
    ) -> dict[Instruction, Instruction]:
        """The piece of each value, given those of the gathered ones. `widened` matmuls give f32."""
        pieces = dict(received)
        for node in self._site.axis:
            operands = [
                pieces.get(operand) or self._input(operand, self._windows(operand.shape, along, halved_along))
                for operand, along, halved_along in operand_cuts(self._site, self._split, node)
            ]
            shape = piece_shape(self._site, self._split, node)
            if node in widened:
                shape = Shape(sum_dtype(shape.dtype), shape.dims)
            pieces[node] = _resized(self._scope, node, operands, shape)
        return pieces

    def place_in(self, value: Instruction) -> Windows:
        site = self._site
        return self._windows(value.shape, site.dimension(value), self._split.dimension_in(site, value))

    def _windows(self, shape: Shape, along: int | None, halved_along: int | None) -> Windows:
        scope, sizes = self._scope, piece_dims(self._site, self._split, shape, along, halved_along)
        windows: Windows = {}
        if halved_along is not None:
            windows[halved_along] = (self.half * sizes[halved_along], sizes[halved_along])
        if along is not None:
            halves, within = (self._split.count, windows[along][0]) if along == halved_along else (1, 0)
            windows[along] = (
                scope.plus(scope.times(self.block, halves * sizes[along]), within),
                sizes[along],
            )
        return windows

    def _input(self, value: Instruction, windows: Windows) -> Instruction:
        scope = self._scope
        if not _is_plain_broadcast(value):
            return scope.read(scope.see(value), windows)
        # Broadcasting a slice keeps the large array from ever being built.
        inner = {source: windows[d] for source, d in enumerate(value.ints("dimensions")) if d in windows}
        dims = tuple(windows[d][1] if d in windows else n for d, n in enumerate(value.shape.dims))
        source = scope.read(scope.see(value.operands[0]), inner)
        return _resized(scope, value, [source], Shape(value.shape.dtype, dims))


def _is_plain_broadcast(value: Instruction) -> bool:
    if value.opcode != "broadcast":
        return False
    return tuple(value.shape.dims[d] for d in value.ints("dimensions")) == value.operands[0].shape.dims


def _resized(builder: Builder, node: Instruction, operands: list[Instruction], shape: Shape) -> Instruction:
    if node.opcode in ("copy", "convert") and operands[0].shape.dtype == shape.dtype:
        return operands[0]
    piece = builder.clone(node, operands, shape=shape, sharding=None, backend_config=None)
    if node.opcode == "dynamic-slice":
        piece.set_attrs(dynamic_slice_sizes=shape.dims)
    if node.opcode == "slice":
        bounds = zip(slice_bounds(node), operands[0].shape.dims, strict=True)
        piece.set_attrs(slice=[(start, min(end, size), step) for (start, end, step), size in bounds])
    return piece
