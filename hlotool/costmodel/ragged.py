"""A `ragged-dot`, which a TPU runs as a grouped matmul kernel.

The rows are cut into tiles, and a tile is multiplied once with each group that has rows in it. Routed
groups all but never end on a tile's edge, so G groups add G - 1 such visits, whatever their sizes.
"""

from __future__ import annotations

from dataclasses import replace

from hlotool.costmodel.layouts import stored_bytes
from hlotool.costmodel.mxu import Matmul
from hlotool.costmodel.region import Node
from hlotool.costmodel.vpu import VectorWork
from hlotool.hlo.attributes import frontend_attributes

_TILE_SIDE = 512  # unless the program sets `ragged_dot_tiling`
_MASK_OPS = 8  # for each element of a tile; chosen to match tokamax's measured weight gradients


def grouped(whole: Matmul, dot: Node, vector: VectorWork) -> Matmul:
    """`whole` is the dot as if it had one group. The work of masking rows is added to `vector`."""
    ragged = dot.instruction.ints("lhs_ragged_dims")[0]
    along, rows = whole.letters[0][ragged], dot.operands[0].shape.dims[ragged]
    groups = dot.operands[2].shape.dims[-1]
    if along == "b" or not groups * whole.flops:
        return whole
    asked = frontend_attributes(dot.instruction).get("ragged_dot_tiling", "").partition(",")[0]
    tile = min(int(asked) if asked.isdecimal() and int(asked) else _TILE_SIDE, rows)
    visits = min(rows / tile + groups - 1, rows)
    padding = visits * tile / rows
    matmul = replace(whole, padding=padding, staging_bytes=_staging_bytes(whole, dot))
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
