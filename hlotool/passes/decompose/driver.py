"""Goes through one computation: finds each site, has a plan chosen, and rewrites it."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

from hlotool.hlo import Computation, Instruction
from hlotool.passes.decompose.alone import ring_for
from hlotool.passes.decompose.find import Finder
from hlotool.passes.decompose.gather import GatherRing
from hlotool.passes.decompose.legality import check_collective
from hlotool.passes.decompose.planner import Choice, Planner
from hlotool.passes.decompose.scatter import ScatterRing
from hlotool.passes.decompose.sites import Refusal, Site
from hlotool.rewrite import detach, remove_dead_instructions
from hlotool.units import seconds_text

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter")


@dataclass(frozen=True)
class Label:
    """Names a candidate, alike in a computation and in its copies."""

    name: str
    member: int | None = None
    """Its place in a combined collective."""
    is_second_half: bool = False
    """The all-gather that is left when an all-reduce has been decomposed."""


@dataclass(frozen=True)
class Rewrite:
    labels: tuple[Label, ...]
    choice: Choice


class Driver:
    """The order matters where several collectives touch one matmul. Two gathers along one of its
    dimensions go first, then its reduction, then any other gather, each on what the last left.
    """

    def __init__(self, computation: Computation, planner: Planner, *, force: bool) -> None:
        self._computation, self._planner, self._force = computation, planner, force
        self._pending: dict[Instruction, Label] = {}
        self._settled: set[Instruction] = set()
        self._finder = Finder(self._settled)
        self.rewrites: list[Rewrite] = []
        self.refusals: dict[Label, str] = {}

    def run(self, allowed: Container[Label] | None = None) -> Driver:
        """Leaves alone, without a word, what is not `allowed`."""
        old_loops = set(self._computation.find("while"))
        for collective in self._computation.find(*COLLECTIVES):
            self._admit(collective, allowed)
        for gather in self._waiting("all-gather"):
            self._try_two_gathers(gather)
        for reduction in self._waiting("all-reduce", "reduce-scatter"):
            self._try(reduction, allowed)
        for gather in self._waiting("all-gather"):
            self._try(gather, allowed)
        if self.rewrites:  # a ring that only adds its blocks never asks which one it holds
            loops = [loop for loop in self._computation.find("while") if loop not in old_loops]
            for computation in (self._computation, *(loop.callee("body") for loop in loops)):
                remove_dead_instructions(computation)
        return self

    def _admit(self, collective: Instruction, allowed: Container[Label] | None) -> None:
        is_combined = collective.shape.is_tuple
        members = range(len(collective.operands)) if is_combined else [None]
        labels = [Label(collective.name, member) for member in members]
        labels = [label for label in labels if allowed is None or label in allowed]
        if not labels:
            return
        try:
            check_collective(collective)
        except Refusal as refusal:
            self.refusals[Label(collective.name)] = str(refusal)
            return
        if is_combined:
            apart = detach(collective, [label.member or 0 for label in labels])
            self._pending |= dict(zip(apart.values(), labels, strict=True))
        else:
            self._pending[collective] = labels[0]

    def _waiting(self, *opcodes: str) -> Iterable[Instruction]:
        """Lazy, since rewriting one may take another with it."""
        return (c for c in list(self._pending) if c.opcode in opcodes and c in self._pending)

    def _try_two_gathers(self, gather: Instruction) -> None:
        site = self._finder.after_two_gathers(gather, set(self._waiting("all-gather")))
        if site:
            choice = self._planner.best([site])
            if self._force or (choice.pays and choice.gain > max(map(self._gain_alone, site.collectives))):
                self._rewrite(choice)

    def _gain_alone(self, gather: Instruction) -> float:
        try:
            choice = self._planner.best(self._sites(gather))
        except Refusal:
            return 0.0
        return choice.gain if choice.pays else 0.0

    def _sites(self, collective: Instruction) -> list[Site]:
        if collective.opcode == "all-gather":
            return [self._finder.after_gather(collective)]
        return self._finder.before_reduction(collective)

    def _try(self, collective: Instruction, allowed: Container[Label] | None) -> None:
        label = self._pending[collective]
        try:
            sites = self._sites(collective)
        except Refusal as refusal:
            self.refusals[label] = str(refusal)
            return
        choice = self._planner.best(sites, self._finder.gathered_dimensions(sites[0].dots))
        if not self._force and not choice.pays:
            self.refusals[label] = (
                f"the best ring would take at least {seconds_text(choice.seconds_after)}, "
                f"against {seconds_text(choice.seconds_before)} for the collective and its matmul"
            )
            return
        ring = self._rewrite(choice)
        rest = Label(label.name, label.member, is_second_half=True)
        if isinstance(ring, ScatterRing) and ring.gather and (allowed is None or rest in allowed):
            self._pending[ring.gather] = rest

    def _rewrite(self, choice: Choice) -> GatherRing | ScatterRing:
        site = choice.plan.site
        ring = ring_for(choice.plan, choice.route)
        self.rewrites.append(Rewrite(tuple(self._pending.pop(c) for c in site.collectives), choice))
        for old, new in ring.emit().items():
            old.replace_uses_with(new)
        self._remove_unused([*site.inputs, *site.collectives, *site.axis, *site.collectives])
        self._settled.update(ring.settled)
        return ring

    def _remove_unused(self, operands_first: list[Instruction]) -> None:
        computation = self._computation
        for old in reversed(operands_first):
            is_unused = old in computation and not old.users and not old.is_root
            if is_unused and old.opcode != "parameter":
                computation.remove(old)
