"""Who sends to whom, and which block each device holds at each step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hlotool.hlo import Instruction
from hlotool.hlo.groups import Groups
from hlotool.passes.decompose.scope import Index, Scope


@dataclass(frozen=True, eq=False)
class Ring:
    groups: Groups
    """As the collective lists them: a device's place here says which shard is its own."""
    orders: Groups
    """Each group in the order in which its ring visits it."""
    _pairs: dict[tuple[int, ...], Groups] = field(default_factory=dict, repr=False)
    """Kept, because the cost model remembers routes by the identity of their pairs."""

    @property
    def size(self) -> int:
        return len(self.groups[0])

    @cached_property
    def positions(self) -> tuple[int, ...]:
        return _places(self.orders)

    @cached_property
    def shards(self) -> Groups:
        """For each group, the shard that starts at each position."""
        own = _places(self.groups)
        return tuple(tuple(own[device] for device in order) for order in self.orders)

    def pairs(self, directions: tuple[int, ...]) -> Groups:
        """Each device receives from the next position in each direction."""
        if directions not in self._pairs:
            self._pairs[directions] = tuple(
                (device, order[(position - direction) % self.size])
                for direction in directions
                for order in self.orders
                for position, device in enumerate(order)
            )
        return self._pairs[directions]


@dataclass(frozen=True, eq=False)
class Route:
    """The rings of a site, one for each of its collectives.

    Two rings along different axes of a mesh are Cannon's algorithm, for any rectangle. The dimension
    is cut into as many blocks as both sizes divide. A device starts at the block that its two
    positions add up to, so each ring holds every block once, and both bring a device the same one.
    """

    rings: tuple[Ring, ...]

    @cached_property
    def blocks(self) -> int:
        return math.lcm(*(ring.size for ring in self.rings))

    @cached_property
    def held(self) -> tuple[int, ...]:
        """How many blocks make up a shard, in each ring."""
        return tuple(self.blocks // ring.size for ring in self.rings)

    @property
    def is_skewed(self) -> bool:
        return self.rings[0] is not self.rings[-1]

    @cached_property
    def starts(self) -> tuple[int, ...]:
        if not self.is_skewed:
            return self.rings[0].positions
        (a, b), (per_a, per_b) = self.rings, self.held
        return tuple(
            (i * per_a + j * per_b) % self.blocks for i, j in zip(a.positions, b.positions, strict=True)
        )

    def skew(self, side: int, ahead: int) -> tuple[Groups, tuple[int, ...]]:
        """How each device gets the block that is `ahead` of its start, if it doesn't own it.

        These are the pairs to send over, and which of its own blocks each device sends.
        """
        if not self.is_skewed:
            return (), ()
        pairs, sent = [], {}
        for group in self.rings[side].groups:
            for device in group:
                owner, block = divmod((self.starts[device] + ahead) % self.blocks, self.held[side])
                pairs.append((group[owner], device))
                sent[group[owner]] = block
        return tuple(pairs), tuple(sent[device] for device in range(len(sent)))

    def locate(self, scope: Scope) -> Place:
        ring, start = self.rings[0], scope.lookup(self.starts, scope.device())
        if self.is_skewed:
            return Place(self.blocks, start, tuple(range(self.blocks)), 0)
        distinct = {shards: row for row, shards in enumerate(dict.fromkeys(ring.shards))}
        rows = {
            d: distinct[shards] for order, shards in zip(ring.orders, ring.shards, strict=True) for d in order
        }
        base = scope.lookup(tuple(rows[device] * ring.size for device in range(len(rows))), scope.device())
        return Place(self.blocks, start, tuple(shard for shards in distinct for shard in shards), base)


@dataclass(frozen=True)
class Place:
    """Where the running device is on its ring."""

    blocks: int
    start: Index
    table: tuple[int, ...]
    """The block at each position, for each distinct ring; this device's begins at `base`."""
    base: Index

    @property
    def values(self) -> list[Instruction]:
        return [index for index in (self.start, self.base) if isinstance(index, Instruction)]

    def block(self, scope: Scope, direction: int, step: int) -> Index:
        start, base = (i if isinstance(i, int) else scope.see(i) for i in (self.start, self.base))
        # Going back one is going on all but one, which keeps the remainder from being negative.
        position = scope.plus(start, scope.times(scope.counter or 0, direction % self.blocks))
        position = scope.plus(position, direction * step % self.blocks)
        if position is not start:
            position = scope.modulo(position, self.blocks)
        return scope.lookup(self.table, scope.plus(base, position))


def form_a_grid(rows: Groups, columns: Groups) -> bool:
    """Whether the devices of each row all have one place in their columns, and the other way round."""
    return _is_level(rows, _places(columns)) and _is_level(columns, _places(rows))


def _is_level(groups: Groups, places: Sequence[int]) -> bool:
    return all(len({places[device] for device in group}) == 1 for group in groups)


def _places(groups: Groups) -> tuple[int, ...]:
    """Each device's index in its group."""
    found = {device: place for group in groups for place, device in enumerate(group)}
    return tuple(found[device] for device in range(len(found)))
