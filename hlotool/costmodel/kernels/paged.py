"""Fills in the sequence lengths of paged attention, which are data.

It is recognised by its first two tables, a length and a row of pages for each of S sequences, and by a
cache that it copies from by itself. A ragged kernel also has S + 1 offsets of the sequences' queries, and
either their number or where the decoding, the prefilling and all sequences end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlotool.costmodel.kernels.call import Call, Inputs, plain_inputs
from hlotool.costmodel.kernels.regions import walk
from hlotool.hlo import HloError
from hlotool.hlo.kernel import Copy


@dataclass(frozen=True)
class Paged:
    sequences: int
    row: int  # the most pages that one sequence can have
    pool: int  # the pages of the cache
    page: int  # the tokens in a page
    queries: int
    offsets: int | None  # the table with the queries' offsets, in a ragged kernel
    block: int  # the pages that it works on at once


def paged_inputs(call: Call, given: Sequence[int] | None) -> Inputs | None:
    paged = recognise_paged(call)
    if paged is None:
        return None
    tables = dict(call.tables)
    notes: list[str] = []
    count = paged.sequences if paged.offsets is None else _fill_in_queries(call, paged, tables, notes)
    longest = paged.row * paged.page
    if given is not None:
        if len(given) not in (1, count, paged.sequences) or not 0 <= min(given) <= max(given) <= longest:
            raise HloError(
                f"the lengths given ({len(given):,}, from {min(given):,} to {max(given):,}) don't fit paged "
                f"attention over {count:,} sequences of up to {longest:,} tokens"
            )
        tables[0] = list(given) * (count if len(given) == 1 else 1)
        notes.append("Paged attention has the sequence lengths that were given.")
    elif not any(tables.get(0, ())):
        full = min(longest, max(paged.pool // max(count, 1), 1) * paged.page)
        tables[0] = [full] * count
        notes.append(
            f"The sequence lengths aren't known, so paged attention is taken to read a full cache: {count:,} "
            f"sequences of {full:,} tokens. --value lengths=N gives others."
        )
    return Inputs(tables, plain_inputs(call).grid, tuple(notes))


def _fill_in_queries(call: Call, paged: Paged, tables: dict[int, Sequence[int]], notes: list[str]) -> int:
    """Returns the number of sequences in use."""
    assert paged.offsets is not None
    sizes = {n: call.arrays[n].dims for n in range(paged.offsets + 1, call.kernel.prefetched)}
    counts = [number for number, dims in sizes.items() if dims == (1,)]
    counter = next(iter(counts or (number for number, dims in sizes.items() if dims == (3,))), -1)
    offsets, stated = tables.get(paged.offsets, ()), tables.get(counter, (0,))[-1]
    used = offsets.index(max(offsets)) if any(offsets) else min(paged.sequences, paged.queries)
    count = min(stated if stated > 0 else used, paged.sequences)
    if not any(offsets):
        offsets = [min(n, count) * paged.queries // count for n in range(paged.sequences + 1)]
        tables[paged.offsets] = offsets
        notes.append(f"Ragged attention's {paged.queries:,} queries are spread over {count:,} sequences.")
    if stated <= 0 and counter >= 0:
        decoding = next((n for n in range(count) if offsets[n + 1] - offsets[n] != 1), count)
        tables[counter] = [count] if counts else [decoding, decoding, count]
    return count


def recognise_paged(call: Call) -> Paged | None:
    kernel = call.kernel
    tables = [array.dims for array in call.arrays[: kernel.prefetched]]
    if len(tables) < 2 or len(tables[0]) != 1 or not 0 < tables[0][0] <= math.prod(tables[1]):
        return None
    sequences, (row, odd) = tables[0][0], divmod(math.prod(tables[1]), tables[0][0])
    copies = [
        copy
        for copy in walk(kernel.body)
        if isinstance(copy, Copy) and kernel.prefetched < copy.source < call.inputs
        if kernel.buffers[copy.source].space == "hbm" and len(call.arrays[copy.source].dims) >= 4
    ]
    if odd or not copies:
        return None
    copy = max(copies, key=lambda copy: call.arrays[copy.source].stored_bytes)
    offsets = next((n for n, dims in enumerate(tables[2:], 2) if dims == (sequences + 1,)), None)
    # A cache for decoding alone has its heads first.
    pool, page = call.arrays[copy.source].dims[offsets is None :][:2]
    queries = max(call.arrays[kernel.prefetched].dims[: 1 + (len(call.arrays[kernel.prefetched].dims) > 4)])
    if not pool * page * queries:
        return None
    held = kernel.buffers[copy.target].dims  # two blocks: one is copied while the other is read
    block = held[1] if held[2:3] == (page,) else max(held[1] // page, 1)
    return Paged(sequences, row, pool, page, queries, offsets, block)
