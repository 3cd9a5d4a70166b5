"""Rebuilds the mask tables of Splash Attention, which a dump usually prints as `{...}`.

There are three layouts. JAX's are [head, query block, key block], with the axis that the kernel runs along
shrunk to the longest run of blocks that aren't skipped. Tokamax's are flat: either a list of the blocks
that aren't skipped, or an entry for every block.
"""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hlotool.costmodel.kernels.call import Call, Inputs
from hlotool.costmodel.kernels.masks import PARTIAL, SKIPPED, Blocking, Mask

_NAME = re.compile(r"splash_m[hq]a_(fwd|dq|dkv)")
_Block = tuple[int, int]
CAUSAL = Mask()


@dataclass(frozen=True)
class _Splash:
    call: Call
    blocking: Blocking
    by_column: bool  # dkv holds a key block and runs along the queries
    tables: int
    dims: tuple[int, ...]  # of each table
    stored_patterns: int  # partial blocks passed as an operand; 0 if the body computes the mask

    @property
    def queries(self) -> list[int]:
        """The dimensions of q, whatever their order."""
        return sorted(self.call.arrays[self.call.kernel.prefetched].dims)

    @property
    def is_list(self) -> bool:
        return len(self.dims) == 1 and self.tables > 2

    @property
    def is_fused_backward(self) -> bool:
        """It writes a part of dq for each key block, so its grid can't shrink."""
        rank = len(self.call.arrays[self.call.kernel.prefetched].dims)
        return any(len(result.dims) > rank for result in self.call.arrays[self.call.inputs :])

    @property
    def extent(self) -> int | None:
        """The size of the tables that depends on the mask."""
        if len(self.dims) == 3:
            return self.dims[1 if self.by_column else 2]
        return self.dims[0] if self.is_list else None

    def extent_of(self, mask: Mask) -> int:
        blocks = self.blocking.blocks(mask)
        if self.is_list:
            return len(blocks)
        return max(Counter(block[self.by_column] for block in blocks).values(), default=0)

    def patterns_of(self, mask: Mask) -> int:
        blocks = self.blocking.blocks(mask)
        return len({self.blocking.pattern(*block) for block, kind in blocks.items() if kind == PARTIAL})

    def windows(self) -> Iterator[Mask]:
        step = math.gcd(self.blocking.query_block, self.blocking.key_block)
        return (Mask(left=width - 1) for width in range(step, self.blocking.keys, step))


def attention_inputs(call: Call, peers: Iterable[Call], window: int | None) -> Inputs | None:
    splash = _recognise(call)
    if splash is None:
        return None
    known = dict(call.tables)
    if splash.is_list and 0 in known:  # where each row starts and ends may be computed from the rows
        known = {**dict(enumerate(_bounds(known[0]), splash.tables - 3)), **known}
    if all(number in known for number in range(splash.tables)):
        return Inputs(known, _grid(splash, splash.dims[0]))
    mask, why = _choose_mask(splash, peers, window)
    tables = (_jax_tables if len(splash.dims) == 3 else _flat_tables)(splash, mask)
    notes = [f"Splash Attention's mask is not in the dump: it is taken to be {mask}{why}."]
    if splash.blocking.keys > splash.blocking.queries and mask.right is not None:
        notes.append(
            "Attention has fewer queries than keys: they are taken to be spread evenly over the sequence."
        )
    return Inputs({**dict(enumerate(tables)), **known}, _grid(splash, len(tables[0])), tuple(notes))


def attention_blocks(
    call: Call, peers: Iterable[Call], window: int | None
) -> tuple[Blocking, Mask, bool] | None:
    """Its blocks, its likeliest mask, and whether it holds a key block while the queries go by."""
    if splash := _recognise(call):
        return splash.blocking, _choose_mask(splash, peers, window)[0], splash.by_column
    name = _NAME.search(call.kernel.name)
    # Tokamax passes no tables for a full mask.
    blocking = _blocking(call) if name and not call.kernel.prefetched and call.inputs > 2 else None
    return (blocking, Mask(right=None), name[1] == "dkv") if name and blocking else None


def _blocking(call: Call) -> Blocking | None:
    queries, keys = (_sequence(call, call.kernel.prefetched + offset) for offset in (0, 1))
    return Blocking(queries[0], keys[0], queries[1], keys[1]) if queries and keys else None


def _grid(splash: _Splash, listed: int) -> tuple[int, ...]:
    return tuple(listed if size is None else size for size in splash.call.grid)


def _recognise(call: Call) -> _Splash | None:
    kernel, name = call.kernel, _NAME.search(call.kernel.name)
    if name is None or not 0 < kernel.prefetched < call.inputs - 2:
        return None
    dims = kernel.buffers[0].dims
    tables = sum(buffer.dims == dims for buffer in kernel.buffers[: kernel.prefetched])
    blocking = _blocking(call)
    if len(dims) not in (1, 3) or blocking is None:
        return None
    block = sorted((1, blocking.query_block, blocking.key_block))
    stored = [
        call.arrays[number].dims[0]
        for number in range(kernel.prefetched + 3, call.inputs)
        if tables in (3, 6) or (tables == 2 and len(dims) == 1)
        if sorted(kernel.buffers[number].dims) == block and kernel.buffers[number].dtype in ("s8", "s32")
    ]
    return _Splash(call, blocking, name[1] == "dkv", tables, dims, stored[-1] if stored else 0)


def _sequence(call: Call, number: int) -> tuple[int, int] | None:
    """The sequence's length and block size: of the last two dimensions, the one that is stepped through."""
    buffer, dims = call.kernel.buffers[number], call.arrays[number].dims
    if buffer.index_map is None or not 2 <= len(dims) == len(buffer.dims) == len(buffer.index_map.yields):
        return None
    axis = -1 if isinstance(buffer.index_map.yields[-1], str) else -2
    return (dims[axis], buffer.dims[axis]) if min(dims[axis], buffer.dims[axis]) > 0 else None


def _choose_mask(splash: _Splash, peers: Iterable[Call], window: int | None) -> tuple[Mask, str]:
    """The best evidence first. Returns the mask and the end of a sentence that gives the reason."""
    hints = splash.call.kernel.mask_hints
    if not splash.stored_patterns:
        if not hints.ordered:
            return Mask(right=None), ", since the kernel applies none"
        if hints.divisors:
            return Mask(chunk=max(hints.divisors)), ", as the kernel computes it"
        if hints.subtracted:
            return Mask(max(hints.subtracted), max(hints.added, default=0)), ", as the kernel computes it"
    elif window is not None and splash.patterns_of(CAUSAL) != splash.stored_patterns:
        return Mask(left=window - 1), ", as given"
    if mask := _window_from_extent(splash):
        return mask, ", the widest that fits the size of its tables"
    if splash.stored_patterns in (0, splash.patterns_of(CAUSAL)):
        return CAUSAL, ""
    for other in filter(None, map(_recognise, peers)):
        alike = other.stored_patterns and other.queries == splash.queries
        if alike and (mask := _window_from_extent(other)) and splash.is_fused_backward:
            return mask, ", as in the forward kernel"
    if splash.is_fused_backward and not splash.is_list:
        for mask in itertools.islice(splash.windows(), 8):
            if splash.patterns_of(mask) == splash.stored_patterns:
                return mask, ", the narrowest that has as many different partial blocks"
    return CAUSAL, ""


def _window_from_extent(splash: _Splash) -> Mask | None:
    extent = splash.extent
    if extent is None or extent >= splash.extent_of(CAUSAL):
        return None
    windows = list(splash.windows())
    fitting = bisect.bisect_right(windows, extent, key=splash.extent_of)
    return windows[fitting - 1] if fitting else Mask(left=0)


def _in_order(splash: _Splash, blocks: Iterable[_Block]) -> list[_Block]:
    """As (held, stepped through), in the order in which the kernel meets them."""
    return sorted((column, row) if splash.by_column else (row, column) for row, column in blocks)


def _kinds(splash: _Splash, mask: Mask) -> dict[_Block, int]:
    blocks = splash.blocking.blocks(mask)
    return {block: blocks[block[::-1] if splash.by_column else block] for block in _in_order(splash, blocks)}


def _upcoming(values: list[int | None]) -> list[int]:
    """Fills each gap with the next value, so that a skipped step prefetches for the next real one."""
    following = next((value for value in values if value is not None), 0)
    filled = []
    for value in reversed(values):
        following = following if value is None else value
        filled.append(following)
    return filled[::-1]


def _patterns(splash: _Splash, kinds: dict[_Block, int], visited: list[_Block]) -> list[int]:
    """For each step, which of the stored partial blocks it needs."""
    numbers: dict[int, int] = {}

    def pattern(held: int, stepped: int) -> int:
        offset = splash.blocking.pattern(*((stepped, held) if splash.by_column else (held, stepped)))
        return numbers.setdefault(offset, len(numbers))

    return _upcoming([pattern(*block) if kinds.get(block) == PARTIAL else None for block in visited])


def _every_block(splash: _Splash) -> list[_Block]:
    return _in_order(splash, itertools.product(range(splash.blocking.rows), range(splash.blocking.columns)))


def _flat_tables(splash: _Splash, mask: Mask) -> list[list[int]]:
    kinds = _kinds(splash, mask)
    visited = list(kinds)[: splash.dims[0]] if splash.is_list else _every_block(splash)
    patterns = [_patterns(splash, kinds, visited)] if splash.stored_patterns else []
    block_mask = [kinds.get(block, SKIPPED) for block in visited]
    if not splash.is_list:
        return [*patterns, block_mask]
    held = [block[0] for block in visited]
    return [held, [block[1] for block in visited], *patterns, *_bounds(held), block_mask]


def _bounds(held: Sequence[int]) -> tuple[list[int], list[int]]:
    """Which steps are the first with their held block, and which the last."""
    starts = [int(now != before) for before, now in itertools.pairwise([-1, *held])]
    return starts, [*starts[1:], 1]


def _jax_tables(splash: _Splash, mask: Mask) -> list[list[int]]:
    kinds, every = _kinds(splash, mask), _every_block(splash)
    heads, width = splash.dims[0], splash.extent or 1
    lines = [list(line) for _, line in itertools.groupby(every, key=lambda block: block[0])]
    shrunk = width < len(lines[0]) or not splash.is_fused_backward
    visited: list[_Block] = []
    for line in lines:
        kept = [block for block in line if block in kinds][:width] if shrunk else line
        padding = [(line[0][0], -1)] * (width - len(kept))
        visited += padding + kept if splash.by_column else kept + padding
    data_next = _upcoming([block[1] if block in kinds else None for block in visited])
    tables = [data_next, [kinds.get(block, SKIPPED) for block in visited], _patterns(splash, kinds, visited)]
    if shrunk:  # its padding points at block 0, and doesn't look ahead
        tables = [[0 if b[1] < 0 else value for value, b in zip(t, visited, strict=True)] for t in tables]
    if splash.by_column:
        tables = [[value for offset in range(width) for value in table[offset::width]] for table in tables]
    return [table * heads for table in tables[: splash.tables]]
