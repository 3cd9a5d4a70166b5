"""The second step of a plan: merges groups in order of the time saved.

A group can join one of its consumers, still writing out what others need (a matmul's epilogue or prologue,
a reduction, a multi-output fusion); be computed again inside each consumer; or join a sibling that reads
the same array.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hlotool.analysis.asynchronous import start_of
from hlotool.hlo import Instruction, opcodes
from hlotool.passes.fusion import rules
from hlotool.passes.fusion.groups import MOST_INPUTS, FusionPlan, Group, reading
from hlotool.passes.fusion.prices import Prices
from hlotool.passes.fusion.rules import Read, Weight
from hlotool.units import bytes_text

if TYPE_CHECKING:
    from hlotool.costmodel.cost import OpCost

_MOST_PARTNERS = 8  # that one group is tried with
_LONG_LOOP = 48  # instructions. Growing one is judged by its traffic alone, and it is never computed twice
_TIE_SECONDS_PER_BYTE = 1e-14  # of two merges that save the same time, the one that saves traffic


@dataclass(frozen=True)
class Limits:
    most_members: int
    multi_output: bool
    heaviest_copy: Weight
    force: bool
    is_short_of_vmem: bool = False
    """Whether every step must be checked against the VMEM limit, which is slow and rarely needed."""
    refuses: Callable[[Group, Group, bool], bool] | None = None
    """A further rule. It is given a producer, a consumer, and whether the producer would be copied."""


@dataclass(frozen=True)
class _Move:
    gain: float
    old: tuple[Group, ...]
    new: tuple[Group, ...]
    followers: tuple[Group, ...] = ()
    """What reads the new group's results, and so far came before it."""


class _Refusal(Exception):
    pass


class Merger:
    def __init__(self, plan: FusionPlan, prices: Prices, limits: Limits) -> None:
        self._plan, self._prices, self._limits = plan, prices, limits
        self._machine = prices.model.machine
        self._costs: dict[tuple[Group, tuple[Instruction, ...]], OpCost] = {}
        self._queue: list[tuple[float, int, Group]] = []
        self._tickets: dict[Group, int] = {}
        self._counter = itertools.count()
        self.refusals: dict[Group, str] = {}

    def cost_of(self, group: Group) -> OpCost:
        key = group, self._plan.outputs(group)
        if key not in self._costs:
            prices, members = self._prices, group.members
            cost = prices.fused(members, key[1]) if group.is_fusion else prices.alone(members[-1])
            if group not in self._plan.groups:
                return cost
            self._costs[key] = cost
        return self._costs[key]

    def run(self) -> None:
        stale = dict.fromkeys(self._plan.groups)
        while stale:
            for group in stale:
                self._offer(group)
            stale = {}
            while self._queue:
                _, ticket, group = heapq.heappop(self._queue)
                move = self._best_move(group) if self._tickets[group] == ticket else None
                if move and self._queue and move.gain < -self._queue[0][0]:
                    self._enqueue(group, move)  # its neighbours have changed since it was queued
                elif move:
                    stale.update(dict.fromkeys(self._apply(move)))

    def _offer(self, group: Group) -> None:
        if move := self._best_move(group):
            self._enqueue(group, move)

    def _enqueue(self, group: Group, move: _Move) -> None:
        self._tickets[group] = ticket = next(self._counter)
        heapq.heappush(self._queue, (-move.gain, ticket, group))

    def _apply(self, move: _Move) -> list[Group]:
        """Returns the neighbours to look at again once the queue is empty."""
        plan = self._plan
        sources = [value for group in move.old for value in group.reads]
        for group in move.old:
            plan.remove(group)
        for group in move.new:
            plan.add(group)
        plan.rank_after(move.new[0], move.followers)
        neighbours = dict.fromkeys(plan.owner[value] for value in sources)
        self._drop_unread(neighbours)
        later = []
        for group in (*move.new, *neighbours):
            if len(_first(plan.consumers(group), 3)) < 3 or group in move.new:
                self._offer(group)
            else:
                later.append(group)  # or a value with many readers would be weighed again for each
        return later

    def _drop_unread(self, groups: Iterable[Group]) -> None:
        pending = list(groups)
        while pending:
            group = pending.pop()
            if group.weight is not None and group in self._plan.groups and not self._plan.outputs(group):
                self._plan.remove(group)
                pending += [self._plan.owner[value] for value in group.reads]

    def _best_move(self, group: Group) -> _Move | None:
        if group.weight is None or group not in self._plan.groups:
            return None
        self.refusals.pop(group, None)
        consumers = _first(self._plan.consumers(group), _MOST_PARTNERS + 1)
        moves = [move for move in [self._copies(group, consumers)] if move]
        partners = [consumer for consumer in consumers if consumer.weight is not None]
        for partner in dict.fromkeys([*partners, *self._siblings(group)]):
            try:
                moves.append(self._merge(*sorted((group, partner), key=lambda each: each.rank)))
            except _Refusal as refusal:
                if partner in partners:
                    self.refusals.setdefault(group, f"not fused into %{partner.owned[-1].name}: {refusal}")
        return max(moves, key=lambda move: move.gain, default=None)

    def _siblings(self, group: Group) -> Iterator[Group]:
        if group.matmul or not self._limits.multi_output:
            return
        large = [
            v for v, how in group.reads.items() if how == Read.ALIGNED and v.shape.element_count == group.size
        ]
        for value in large[:_MOST_PARTNERS]:
            for other in _first(self._plan.readers[value], _MOST_PARTNERS):
                is_loop = other is not group and other.weight is not None and not other.matmul
                if is_loop and other.size == group.size and other.reads[value] == Read.ALIGNED:
                    yield other

    def _merge(self, first: Group, last: Group) -> _Move:
        plan = self._plan
        is_shared = bool(plan.outputs(first, without=last))
        _check_pair(first, last, self._limits, as_copy=False)
        if is_shared:
            _check_multi_output(first, last, self._limits)
        if not self._limits.force and self._holds_memory_through_a_loop(first, last):
            raise _Refusal("it would wait for a loop, and keep its much larger operands in memory until then")
        followers = plan.between(first, last) if is_shared else []
        if followers is None:
            raise _Refusal("another path may lead there too, which would make a cycle")
        merged = plan.joined(first, last, as_copy=False)
        gain = self._saved([first, last], merged)
        if gain > 0 and (is_shared or first.matmul) and (wait := self._new_wait(first, last)):
            gain -= wait
            if gain <= 0 and not self._limits.force:
                raise _Refusal("it would have to wait for a collective that it can now overlap")
        if gain <= 0 and not self._limits.force:
            raise _Refusal("the model says that it wouldn't be faster")
        return _Move(gain, (first, last), (merged,), tuple(followers))

    def _copies(self, producer: Group, consumers: list[Group]) -> _Move | None:
        """Into all its consumers, or else into those that gain by not reading it."""
        outputs = self._plan.outputs(producer)
        if (producer.weight or 0) > self._limits.heaviest_copy or len(outputs) != 1:
            return None
        if len(consumers) + outputs[0].is_root < 2 or len(producer.members) > _LONG_LOOP:
            return None
        moves = []
        for consumer in consumers:
            try:
                _check_pair(producer, consumer, self._limits, as_copy=True)
                copy = self._plan.joined(producer, consumer, as_copy=True)
                moves.append(_Move(self._saved([consumer], copy), (consumer,), (copy,)))
            except _Refusal:
                continue
        if len(moves) == len(consumers) <= _MOST_PARTNERS and not outputs[0].is_root:
            moves.append(_Move(_score(self.cost_of(producer)), (producer,), ()))
            if sum(move.gain for move in moves) > 0:
                return _together(moves)
            moves.pop()
        paying = [move for move in moves if move.gain > 0]
        return _together(paying) if paying else None

    def _saved(self, old: list[Group], new: Group) -> float:
        if len(new.members) > _LONG_LOOP and not new.matmul and not self._limits.is_short_of_vmem:
            saved = sum(map(self._traffic, old)) - self._traffic(new)
            return saved / self._machine.hbm_rate + (len(old) - 1) * self._machine.chip.op_seconds
        after, limit = self.cost_of(new), self._machine.vmem_limit
        if after.vmem_bytes > limit:
            raise _Refusal(
                f"it would need {bytes_text(after.vmem_bytes)} of VMEM, and the limit is {bytes_text(limit)}"
            )
        return sum(_score(self.cost_of(group)) for group in old) - _score(after)

    def _traffic(self, group: Group) -> int:
        """At most a loop's worth of each array: it may take only a slice."""
        shapes = [value.shape for value in (*group.reads, *self._plan.outputs(group))]
        return sum(s.size_bytes * min(group.size, s.element_count) // max(s.element_count, 1) for s in shapes)

    def _holds_memory_through_a_loop(self, first: Group, last: Group) -> bool:
        """As the logits would stay through the backward pass, for the gradient of a tied embedding."""
        if not first.matmul:
            return False
        before, after = (max(map(self._plan.loops_before.__getitem__, g.owned)) for g in (first, last))
        held = sum(value.shape.size_bytes for value in first.reads if value.opcode != "parameter")
        return before < after and held > 2 * first.matmul.shape.size_bytes

    def _new_wait(self, first: Group, last: Group) -> float:
        """How much of `first` could no longer run during a collective that only `last` needs."""
        longest = 0.0
        for value in last.reads:
            while value.opcode == "get-tuple-element":
                value = value.operands[0]
            if opcodes.synchronous(value.opcode) not in opcodes.COLLECTIVE:
                continue
            source = self._plan.owner[value]
            if first not in self._plan.readers[value] and self._plan.between(source, first) is not None:
                start = start_of(value) or value
                longest = max(longest, self._prices.model.op(start).seconds)
        return min(longest, self.cost_of(first).seconds)


def _check_pair(producer: Group, consumer: Group, limits: Limits, *, as_copy: bool) -> None:
    if consumer.weight is None or producer.weight is None:
        raise _Refusal("it can't be part of a fusion")
    if producer.matmul and consumer.matmul:
        raise _Refusal("a fusion holds one matmul")
    how = reading(producer, consumer)
    if how == Read.IN_PLACE or any(update in consumer.reads for update in producer.updates):
        raise _Refusal("a buffer that is updated in place must be in memory")
    if producer.weight > rules.HEAVIEST_PRODUCER[how]:
        manner = "many times over" if how == Read.REPEATED else "out of order"
        raise _Refusal(f"it is dear to compute, and would be read {manner}")
    if len(producer.members) + len(consumer.members) > limits.most_members:
        raise _Refusal(f"a fusion holds at most {limits.most_members} instructions")
    if len(producer.reads) + len(consumer.reads) > MOST_INPUTS:
        raise _Refusal(f"a fusion reads at most {MOST_INPUTS} values")
    sums = [v.shape.element_count for v in producer.owned if v in consumer.reads]
    is_reduced = producer.weight == Weight.ANCHOR and min(sums, default=producer.size) < producer.size
    if is_reduced and (consumer.weight == Weight.ANCHOR or consumer.size > min(sums)):
        raise _Refusal("a reduction must finish before another loop can read it")
    for update in producer.updates + consumer.updates:
        if any(rules.disturbs(member, update) for member in producer.members + consumer.members):
            raise _Refusal("it reads a buffer that the fusion updates in place")
    if limits.refuses and limits.refuses(producer, consumer, as_copy):
        raise _Refusal("the TPU compiler wouldn't fuse it")


def _check_multi_output(producer: Group, consumer: Group, limits: Limits) -> None:
    if not limits.multi_output:
        raise _Refusal("others read it too, and multi-output fusion is off")
    if reading(producer, consumer) != Read.ALIGNED:
        raise _Refusal("others read it too, and this fusion doesn't go through it in order")
    if any(value.shape.is_tuple for value in producer.owned + consumer.owned):
        raise _Refusal("a reduction of several arrays must be its fusion's only result")


def _score(cost: OpCost) -> float:
    return cost.seconds + cost.hbm_bytes * _TIE_SECONDS_PER_BYTE


def _together(moves: list[_Move]) -> _Move:
    old, new = (
        (group for move in moves for group in move.old),
        (group for move in moves for group in move.new),
    )
    return _Move(sum(move.gain for move in moves), tuple(old), tuple(new))


def _first(groups: Iterable[Group], count: int) -> list[Group]:
    found: dict[Group, None] = {}
    for group in groups:
        found[group] = None
        if len(found) == count:
            break
    return list(found)
