"""Which devices run a computation together, where branches and trip counts can differ between devices.

A collective waits for its whole group, and a permute for every device. So a pass may put one only where
all of those arrive. That they do is shown in two ways: they agree on every condition on the way there, or
the computation already has a collective among them that no other place could answer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property

from hlotool.analysis.callers import Callers, control_callers
from hlotool.analysis.collectives import Collective, collectives_in
from hlotool.analysis.effects import main_computations
from hlotool.analysis.loops import TripCounts
from hlotool.analysis.replication import Replication
from hlotool.hlo import Computation, Instruction, Module
from hlotool.hlo.stages import device_count

ANSWERED_ELSEWHERE = "other devices may answer it from another branch or loop, so it must stay as it is"

_Labels = tuple[Hashable, ...]
"""One for each device, and equal for those that go together. Empty if all do."""


class Divergence:
    """A snapshot of the module's control flow, taken when it is first asked."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def all_arrive(self, computation: Computation) -> bool:
        return not self._together[computation]

    def can_run(self, collective: Collective, computation: Computation) -> bool:
        """Whether all that it waits for would arrive, if it stood there."""
        if collective.kind == "collective-permute":
            return self.all_arrive(computation)
        return _go_together(collective, self._together[computation])

    @cached_property
    def answered_elsewhere(self) -> set[Computation]:
        """Those with a collective that a part of its group may reach while the rest is at an equal one."""
        if not any(self._conditions.values()):
            return set()
        unsure = {
            computation: {_matched_by(c) for c in _collectives(computation) if not _go_together(c, labels)}
            for computation, labels in self._agreeing.items()
            if labels
        }
        places: Counter[Hashable] = Counter()
        ways_to = {self._module.entry: 1}
        for computation in list(self._agreeing)[1:]:
            ways_to[computation] = sum(ways_to[caller.computation] for caller in self._callers[computation])
            places.update(dict.fromkeys(unsure.get(computation, ()), ways_to[computation]))
        return {computation for computation, keys in unsure.items() if any(places[key] > 1 for key in keys)}

    @cached_property
    def _agreeing(self) -> dict[Computation, _Labels]:
        """By the conditions alone. Callers come first."""
        found: dict[Computation, _Labels] = {}
        for computation in reversed(self._module.callees_first((self._module.entry,))):
            if computation is self._module.entry or computation in self._callers:
                found[computation] = self._arriving(computation, found)
        return found

    @cached_property
    def _together(self) -> dict[Computation, _Labels]:
        found: dict[Computation, _Labels] = {}
        for computation in self._agreeing:
            labels = self._arriving(computation, found)
            if labels and computation not in self.answered_elsewhere:
                groups = {c.groups for c in _collectives(computation) if c.kind != "collective-permute"}
                labels = _merged(labels, (group for each in groups for group in each))
            found[computation] = labels
        return found

    def _arriving(self, computation: Computation, known: dict[Computation, _Labels]) -> _Labels:
        callers = self._callers.get(computation, ())
        columns = {each for c in callers for each in (known[c.computation], self._conditions[c]) if each}
        return _numbered(zip(*columns, strict=True))

    @cached_property
    def _conditions(self) -> dict[Instruction, _Labels]:
        """Following values is slow, so it is left to the loops of unknown length and the branches."""
        trips = TripCounts(self._module)
        alike: dict[Instruction, _Labels] = {op: () for callers in self._callers.values() for op in callers}
        unsure = [op for op in alike if op.opcode == "while" and trips.of(op) is None]
        unsure += [op for op in alike if op.opcode == "conditional"]
        if not unsure or device_count(self._module) == 1:
            return alike
        replication = Replication(self._module)
        return alike | {op: _numbered(replication.deciding(op)) for op in unsure}

    @cached_property
    def _callers(self) -> Callers:
        return control_callers(self._module)


def computations_free_to_change(module: Module) -> list[Computation]:
    """The `main_computations` whose collectives may be merged, split or renumbered within their groups."""
    fixed = Divergence(module).answered_elsewhere
    return [computation for computation in main_computations(module) if computation not in fixed]


def _collectives(computation: Computation) -> list[Collective]:
    return [collective for instruction in computation for collective in collectives_in(instruction)]


def _matched_by(collective: Collective) -> Hashable:
    """JAX gives all the collectives of a `shard_map` one channel, and those of a `pmap` none."""
    return collective.kind, collective.operand_bytes, collective.instruction.attr("channel_id")


def _go_together(collective: Collective, labels: _Labels) -> bool:
    label = dict(enumerate(labels)).get
    return all(len(set(map(label, group))) == 1 for group in collective.groups)


def _merged(labels: _Labels, groups: Iterable[tuple[int, ...]]) -> _Labels:
    from networkx.utils import UnionFind

    joined: UnionFind[Hashable] = UnionFind()
    for group in groups:
        joined.union(*(labels[device] for device in group if device < len(labels)))
    return _numbered(joined[label] for label in labels)


def _numbered(labels: Iterable[Hashable]) -> _Labels:
    numbers: dict[Hashable, int] = {}
    numbered = tuple(numbers.setdefault(label, len(numbers)) for label in labels)
    return numbered if len(numbers) > 1 else ()
