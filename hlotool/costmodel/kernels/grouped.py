"""Makes up the tables of a grouped matmul (`gmm` and `tgmm` of megablox and tokamax), which are data.

It is recognised by those tables, which come before a matrix of rows and a stack of matrices. They are either
- G + 1 offsets of the groups, the group and the row tile of each of up to T + G - 1 visits, and the first
  local group, with the number of visits as a grid size or as one more table in front; or
- the G sizes and the first local group, from which the kernel works out the rest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlotool.analysis.routed_rows import filled_rows
from hlotool.analysis.values import ValueFlow
from hlotool.costmodel.kernels.call import Call, Inputs
from hlotool.costmodel.layouts import SUBLANES
from hlotool.hlo import HloError, Instruction


@dataclass(frozen=True)
class Grouped:
    groups: int
    local: int  # the groups whose matrices this device has
    rows: int
    flops_per_row: int
    is_transposed: bool  # tgmm, whose result is the stack
    tiles: int | None  # None if the kernel is given only the sizes
    first: int  # the buffer that holds the offsets or the sizes

    @property
    def last(self) -> int:
        """The buffer that holds the first local group."""
        return self.first + (3 if self.tiles else 1)

    @property
    def tile(self) -> int:
        return -(-self.rows // self.tiles) if self.tiles else SUBLANES


def routed_rows(call: Call, instruction: Instruction, flow: ValueFlow) -> int | None:
    """The rows that balanced routing fills, if it is a grouped matmul with room for more."""
    grouped = recognise_grouped(call)
    if grouped is None or grouped.local < grouped.groups:
        return None
    operands = instruction.operands[-call.inputs :]
    matrices = [operand for operand in operands[grouped.last + 1 :] if operand.shape.rank == 2]
    filled = filled_rows(matrices, operands[grouped.first], grouped.rows, grouped.groups, flow)
    return filled if 0 < filled < grouped.rows else None


def local_offsets(
    call: Call, grouped: Grouped, imbalance: float, sizes: Sequence[int] | None
) -> tuple[list[int], tuple[str, ...]]:
    """Where the groups start and end, from this device's first on, and what that assumes."""
    known = known_offsets(call.tables.get(grouped.first), grouped, sizes)
    if known is None:
        return assumed_offsets(grouped, call.filled_rows, imbalance)
    first = min(max(call.tables.get(grouped.last, [0])[0], 0), grouped.groups - grouped.local)
    return known[0][first:] + known[0][-1:] * first, known[1]


def grouped_inputs(call: Call, imbalance: float, sizes: Sequence[int] | None) -> Inputs | None:
    grouped = recognise_grouped(call)
    if grouped is None:
        return None
    offsets, notes = local_offsets(call, grouped, imbalance, sizes)
    flops = (offsets[grouped.local] - offsets[0]) * grouped.flops_per_row
    if grouped.tiles is None:
        tables = [[stop - start for start, stop in itertools.pairwise(offsets)], [0]]
        return Inputs(dict(enumerate(tables)), tuple(size or 1 for size in call.grid), notes, flops)
    # tgmm also visits an empty group, to write its zeros.
    visits = tile_visits(offsets[: grouped.local + 1], grouped.tile, empty_too=grouped.is_transposed)
    tables = [
        offsets,
        [group for group, _ in visits],
        [min(row, grouped.tiles - 1) for _, row in visits],
        [0],
    ]
    if grouped.first:
        tables.insert(0, [len(visits)])
    grid = tuple(len(visits) if size is None else size for size in call.grid)
    return Inputs(dict(enumerate(tables)), grid, notes, flops)


def recognise_grouped(call: Call) -> Grouped | None:
    buffers = call.kernel.buffers[: call.inputs]
    tables = list(
        itertools.takewhile(lambda b: (b.space, b.dtype, len(b.dims)) == ("smem", "s32", 1), buffers)
    )
    shapes = [array.dims for array in call.arrays[len(tables) :]]
    stacks = [number for number, dims in enumerate(shapes, len(tables)) if len(dims) == 3]
    if not stacks or call.inputs < len(tables) + 2 or len(shapes[0]) != 2:
        return None
    tiles: int | None
    match [table.dims[0] for table in tables], None in call.grid:
        case ([1, offsets, visits, same, 1], False) | ([offsets, visits, same, 1], True) if visits == same:
            groups, tiles, first = offsets - 1, visits - offsets + 2, len(tables) - 4
        case ([groups, 1], False) if "gmm" in call.kernel.name:  # too plain a pattern to go by alone
            tiles, first = None, 0
        case _:
            return None
    weights = max(reversed(stacks), key=lambda number: math.prod(call.arrays[number].dims))
    local, k, n = call.arrays[weights].dims
    if min(groups, local, shapes[0][0], 1 if tiles is None else tiles) < 1:
        return None
    is_transposed = weights >= call.inputs
    matrices = 1 if is_transposed else shapes[: call.inputs - len(tables)].count((local, k, n))
    return Grouped(
        groups, min(local, groups), shapes[0][0], 2 * k * n * matrices, is_transposed, tiles, first
    )


def known_offsets(
    constant: Sequence[int] | None, grouped: Grouped, sizes: Sequence[int] | None
) -> tuple[list[int], tuple[str, ...]] | None:
    """From the `sizes` that the user gives, or else from the table that the run has."""
    if sizes is None:
        if not constant or not any(constant):
            return None
        offsets = constant if grouped.tiles else [0, *itertools.accumulate(constant)]
        return [min(max(offset, 0), grouped.rows) for offset in offsets], ()
    sizes = list(sizes) * (grouped.groups if len(sizes) == 1 else 1)
    if len(sizes) != grouped.groups or min(sizes) < 0 or sum(sizes) > grouped.rows:
        raise HloError(
            f"the group sizes given ({len(sizes)}, with {sum(sizes):,} rows) don't fit a grouped matmul "
            f"of {grouped.groups} groups and {grouped.rows:,} rows"
        )
    return [0, *itertools.accumulate(sizes)], ("Grouped matmuls have the group sizes that were given.",)


def assumed_offsets(
    grouped: Grouped, filled: int | None, imbalance: float
) -> tuple[list[int], tuple[str, ...]]:
    """The busiest groups have `imbalance` times the mean: this device's, or one where it has them all."""
    groups, local, rows, tile = grouped.groups, grouped.local, grouped.rows, grouped.tile
    busy = local if local < groups else 1
    if filled:  # its groups are all that it has sizes for, but only some of the router's
        rows, busy = min(round(imbalance * filled), rows), groups
    each = min(imbalance * rows / groups, rows / busy)
    sizes = [each] * busy + [(rows - each * busy) / max(groups - busy, 1)] * (groups - busy)
    offsets = [0, *(round(offset) for offset in itertools.accumulate(sizes))]
    # Routed tokens all but never fill a whole number of tiles, even when they are balanced.
    for group in range(1, local):
        if tile > 1 and offsets[group] % tile == 0 and offsets[group] < offsets[local]:
            offsets[group] += 1
    shape = "balanced" if imbalance == 1 else f"uneven, the largest {imbalance:g} times the mean"
    note = f"A grouped matmul's groups are taken to be {shape}, and to meet inside tiles, which run twice."
    note += " --value group_sizes=N,... gives the real ones."
    if not filled:
        return offsets, (note,)
    return offsets, (
        note,
        f"Routing fills {rows:,} of a grouped matmul's {grouped.rows:,} rows. It skips the rest.",
    )


def tile_visits(offsets: Sequence[int], tile: int, *, empty_too: bool) -> list[tuple[int, int]]:
    visits: list[tuple[int, int]] = []
    for group, (start, stop) in enumerate(itertools.pairwise(offsets)):
        if stop > start:
            visits += ((group, row) for row in range(start // tile, -(-stop // tile)))
        elif empty_too:
            visits.append((group, start // tile))
    return visits
