"""The plan of a computation's fusions: groups of instructions, and who reads whose results.

Nothing is edited until the plan is final. A cheap instruction may be a member of several groups, but only
one of them owns it, which means that it writes the value out for others to read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hlotool.analysis.effects import ordered_by_hand
from hlotool.hlo import Computation, Instruction
from hlotool.passes.fusion.rules import Read, Weight

MOST_INPUTS = 96
_MOST_VISITS = 600  # in one search for a path, which keeps the whole plan near linear

Rank = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Group:
    members: list[Instruction]
    """Operands first."""
    owned: list[Instruction]
    weight: Weight | None
    """Of its heaviest member. None for a single instruction that can't be fused."""
    rank: Rank
    """Above that of every group that it reads."""
    size: int = 0
    matmul: Instruction | None = None
    updates: tuple[Instruction, ...] = ()
    reads: dict[Instruction, Read] = field(default_factory=dict)

    @property
    def main(self) -> Instruction:
        """The member that gives the fusion its name and its place in the user's code."""
        return self.matmul or next((m for m in self.members if m.opcode == "reduce"), self.members[-1])

    @property
    def is_fusion(self) -> bool:
        return any(member.opcode != "constant" for member in self.members[:-1])


class FusionPlan:
    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.place = {instruction: n for n, instruction in enumerate(computation.instructions)}
        self.groups: dict[Group, None] = {}
        self.owner: dict[Instruction, Group] = {}
        self.readers: dict[Instruction, dict[Group, None]] = {i: {} for i in self.place}
        self.pinned = ordered_by_hand(computation)
        self.loops_before: dict[Instruction, int] = {}
        """The most loops on a path to each instruction."""
        for i in self.place:
            upstream = max((self.loops_before.get(x, 0) for x in i.operands), default=0)
            self.loops_before[i] = upstream + (i.opcode == "while")
        self._moves = 0

    def outputs(self, group: Group, *, without: Group | None = None) -> tuple[Instruction, ...]:
        def is_needed(member: Instruction) -> bool:
            readers = self.readers[member]
            return len(readers) > (without in readers) or member.is_root

        return tuple(filter(is_needed, group.owned))

    def consumers(self, group: Group) -> Iterator[Group]:
        """A group that reads several of its results comes once for each."""
        for member in group.owned:
            yield from self.readers[member]

    def add(self, group: Group) -> None:
        self.groups[group] = None
        self.owner.update(dict.fromkeys(group.owned, group))
        for value in group.reads:
            self.readers[value][group] = None

    def remove(self, group: Group) -> None:
        del self.groups[group]
        for value in group.reads:
            del self.readers[value][group]

    def joined(self, producer: Group, consumer: Group, *, as_copy: bool) -> Group:
        """What they would be as one. With `as_copy`, the producer's results stay somebody else's."""
        members = dict.fromkeys([*producer.members, *consumer.members])
        through = reading(producer, consumer)
        reads = {value: how for value, how in consumer.reads.items() if value not in members}
        for value, how in producer.reads.items():
            if value not in members:
                reads[value] = max(how, through, reads.get(value, how))
        return Group(
            sorted(members, key=self.place.__getitem__),
            consumer.owned
            if as_copy
            else [*self.outputs(producer, without=consumer), *self.outputs(consumer)],
            max(producer.weight or Weight.FREE, consumer.weight or Weight.FREE),
            consumer.rank,
            max(consumer.size, producer.size if through == Read.ALIGNED else 0),
            consumer.matmul or producer.matmul,
            producer.updates + consumer.updates,
            reads,
        )

    def between(self, first: Group, last: Group) -> list[Group] | None:
        """What follows from `first` and is ranked before `last`.

        None if any of it leads on to `last`, or if there is too much of it to tell.
        """
        found: dict[Group, None] = {}
        pending, visits = [first], 0
        while pending:
            group = pending.pop()
            for consumer in self.consumers(group):
                visits += 1
                if visits > _MOST_VISITS or (consumer is last and group is not first):
                    return None
                if consumer.rank < last.rank and consumer not in found:
                    found[consumer] = None
                    pending.append(consumer)
        return list(found)

    def rank_after(self, group: Group, followers: Iterable[Group]) -> None:
        self._moves -= 1  # so that they come before any that were put after `group` earlier
        for n, follower in enumerate(sorted(followers, key=lambda other: other.rank)):
            follower.rank = (*group.rank, self._moves, n)


def reading(producer: Group, consumer: Group) -> Read:
    return max((consumer.reads.get(value, Read.ALIGNED) for value in producer.owned), default=Read.ALIGNED)
