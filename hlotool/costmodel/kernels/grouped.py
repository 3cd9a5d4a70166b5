"""Makes up the tables of a grouped matmul (megablox's and tokamax's `gmm` and `tgmm`), which are data.

It is recognised by those tables: G + 1 offsets of the groups, the group and the row tile of each of up to
T + G - 1 visits, and the first local group. The number of visits is a grid size, or one more table in front.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from hlotool.costmodel.kernels.call import Call, Inputs
from hlotool.hlo.errors import HloError


def grouped_inputs(call: Call, imbalance: float, sizes: Sequence[int] | None) -> Inputs | None:
    first = _first_table(call)
    if first is None:
        return None
    groups, most_visits = call.arrays[first].dims[0] - 1, call.arrays[first + 1].dims[0]
    rows, tiles = call.arrays[first + 4].dims[0], most_visits - groups + 1
    stacks = [number for number in range(first + 4, len(call.arrays)) if len(call.arrays[number].dims) == 3]
    if not stacks or min(tiles, groups, rows) < 1:
        return None
    weights = max(reversed(stacks), key=lambda number: math.prod(call.arrays[number].dims))
    local, k, n = call.arrays[weights].dims
    local, tile = min(local, groups), -(-rows // tiles)
    offsets, notes = _offsets(call.tables.get(first), sizes, groups, rows)
    if offsets is None:
        offsets, notes = _routed(groups, local, rows, tile, imbalance)
    # tgmm, whose result is the stack of matrices, also visits an empty group, to write its zeros.
    visits = _visits(offsets[: local + 1], tile, empty_too=weights >= call.inputs)
    tables = [offsets, [group for group, _ in visits], [min(row, tiles - 1) for _, row in visits], [0]]
    matrices = sum(call.arrays[number].dims == (local, k, n) for number in stacks if number < call.inputs)
    return Inputs(
        dict(enumerate([[len(visits)]] * first + tables)),
        tuple(len(visits) if size is None else size for size in call.grid),
        notes,
        useful_flops=2 * offsets[local] * k * n * (matrices if weights < call.inputs else 1),
    )


def _first_table(call: Call) -> int | None:
    """The number of the buffer that holds the offsets."""
    tables = list(
        itertools.takewhile(lambda buffer: buffer.space == "smem", call.kernel.buffers[: call.inputs])
    )
    first = len(tables) - 4
    if first not in (0, 1) or call.inputs < len(tables) + 2:
        return None
    offsets, group_ids, tile_ids, start = (table.dims for table in tables[first:])
    flat = all(len(table.dims) == 1 and table.dtype == "s32" for table in tables)
    has_count = tables[0].dims == (1,) if first else None in call.kernel.grid
    fits = (
        group_ids == tile_ids and start == (1,) and offsets > (1,) and len(call.arrays[first + 4].dims) == 2
    )
    return first if flat and has_count and fits else None


def _offsets(
    constant: Sequence[int] | None, sizes: Sequence[int] | None, groups: int, rows: int
) -> tuple[list[int] | None, tuple[str, ...]]:
    if sizes is None:
        return (None if constant is None else [min(max(offset, 0), rows) for offset in constant]), ()
    if len(sizes) != groups or min(sizes) < 0 or sum(sizes) > rows:
        raise HloError(
            f"the group sizes given ({len(sizes)}, with {sum(sizes):,} rows) don't fit a grouped matmul "
            f"of {groups} groups and {rows:,} rows"
        )
    return [0, *itertools.accumulate(sizes)], ("Grouped matmuls have the group sizes that were given.",)


def _routed(
    groups: int, local: int, rows: int, tile: int, imbalance: float
) -> tuple[list[int], tuple[str, ...]]:
    """The busiest groups have `imbalance` times the mean: this device's, or one where it has them all."""
    busy = local if local < groups else 1
    each = min(imbalance * rows / groups, rows / busy)
    sizes = [each] * busy + [(rows - each * busy) / max(groups - busy, 1)] * (groups - busy)
    offsets = [0, *(round(offset) for offset in itertools.accumulate(sizes))]
    # Routed tokens all but never fill a whole number of tiles, even when they are balanced.
    if tile > 1:
        offsets[1:local] = [
            offset + (offset % tile == 0 and offset < offsets[local]) for offset in offsets[1:local]
        ]
    shape = "balanced" if imbalance == 1 else f"uneven, the largest {imbalance:g} times the mean"
    return offsets, (
        f"The groups of a grouped matmul are taken to be {shape}, and to meet inside tiles, which run twice.",
    )


def _visits(offsets: Sequence[int], tile: int, *, empty_too: bool) -> list[tuple[int, int]]:
    visits: list[tuple[int, int]] = []
    for group, (start, stop) in enumerate(itertools.pairwise(offsets)):
        tiles = range(start // tile, -(-stop // tile)) if stop > start else [start // tile] * empty_too
        visits += ((group, row) for row in tiles)
    return visits
