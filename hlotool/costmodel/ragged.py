"""A `ragged-dot`, which a TPU runs as a grouped matmul kernel.

The rows are cut into tiles, and a tile is multiplied once with each group that has rows in it. Routed
groups all but never end on a tile's edge, so G groups add G - 1 such visits, unless their sizes are known.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hlotool.analysis.arguments import Contents
from hlotool.analysis.routed_rows import filled_rows
from hlotool.analysis.run_time import RunTime
from hlotool.analysis.values import Value
from hlotool.costmodel.kernels import KernelOptions
from hlotool.costmodel.kernels.grouped import Grouped, assumed_offsets, known_offsets, tile_visits
from hlotool.costmodel.layouts import stored_bytes
from hlotool.costmodel.mxu import Matmul
from hlotool.costmodel.region import Node
from hlotool.costmodel.vpu import VectorWork
from hlotool.hlo.attributes import frontend_attributes

_TILE_SIDE = 512  # unless the program sets `ragged_dot_tiling`
_MASK_OPS = 8  # for each element of a tile; chosen to match tokamax's measured weight gradients


def group_ends(dot: Node, contents: Contents, known: KernelOptions) -> tuple[list[int], tuple[str, ...]]:
    """The offsets of the groups on the busiest device, if more is known than that they fill all rows."""
    lhs, rhs, sizes = (operand.instruction for operand in dot.operands[:3])
    rows, groups = _rows(dot), dot.operands[2].shape.element_count
    if dot.operands[2].shape.rank != 1 or not rows * groups:
        return [], ()
    shape = Grouped(groups, groups, rows, 0, False, None, 0)
    run_time = RunTime(dot.instruction.computation.module, contents)
    outcomes = run_time.of([Value(sizes)])
    busiest = max((table or () for (table,) in outcomes.kinds), key=sum)
    if found := known_offsets(busiest, shape, known.sizes):
        return found[0], found[1] or outcomes.assumptions
    filled = filled_rows([x for x in (lhs, rhs) if x.shape.rank == 2], sizes, rows, groups, run_time.flow)
    return assumed_offsets(shape, filled, known.group_imbalance) if 0 < filled < rows else ([], ())


def _rows(dot: Node) -> int:
    return dot.operands[0].shape.dims[dot.instruction.ints("lhs_ragged_dims")[0]]


def grouped(whole: Matmul, dot: Node, vector: VectorWork, ends: Sequence[int]) -> Matmul:
    """`whole` is the dot as if it had one group. The work of masking rows is added to `vector`."""
    along, rows = whole.letters[0][dot.instruction.ints("lhs_ragged_dims")[0]], _rows(dot)
    groups = dot.operands[2].shape.dims[-1]
    if along == "b" or not groups * whole.flops:
        return whole
    asked = frontend_attributes(dot.instruction).get("ragged_dot_tiling", "").partition(",")[0]
    tile = min(int(asked) if asked.isdecimal() and int(asked) else _TILE_SIDE, rows)
    used = max(ends[-1], 1) if ends else rows
    visits = (
        max(len(tile_visits(ends, tile, empty_too=False)), 1) if ends else min(rows / tile + groups - 1, rows)
    )
    padding = visits * tile / rows
    matmul = replace(whole, padding=visits * tile / used, staging_bytes=_staging_bytes(whole, dot))
    if along == "m":
        count = visits * whole.m / rows
        return replace(matmul, batch=whole.batch * count, m=tile, reads=(padding, count / groups))
    # Where rows are summed over, each step first blanks those of other groups in both of its tiles.
    vector.ops += _MASK_OPS * padding * whole.flops / _TILE_SIDE
    return replace(matmul, batch=whole.batch * groups, k=whole.k * padding / groups, reads=(padding, padding))


def _staging_bytes(matmul: Matmul, dot: Node) -> float:
    """Measured times show passes through HBM around the kernel, each a write and a read.

    One transposes an operand that isn't m by k, or k by n. One narrows a result that was summed in f32.
    """
    operands = zip(dot.operands, matmul.letters, "kn", strict=False)
    staged = [operand.shape for operand, letters, last in operands if not letters.endswith(last)]
    if dot.shape.dtype not in ("f32", "s32"):
        staged.append(dot.shape.with_dtype("f32"))
    return 2 * sum(map(stored_bytes, staged))
