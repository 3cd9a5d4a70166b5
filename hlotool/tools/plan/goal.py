"""What a search is for: the machines to compare, and what makes one candidate better than another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.chip import slice_named
from hlotool.machine.machine import Machine, resolve_machine
from hlotool.tools.plan.space import Candidate

ORDERS = ("speed", "price", "latency")


@dataclass(frozen=True)
class Goal:
    machines: Mapping[str, Machine]
    """By `Candidate.machine`, which is empty where there is only one."""
    rank_by: str = "speed"
    prices: Mapping[str, float] = field(default_factory=dict)
    each: tuple[str, ...] = ()
    """The choices whose values don't compete: each gets a ranking of its own."""
    max_latency: Mapping[str, float] = field(default_factory=dict)
    """By a value of one of those choices, and under "" for the rest."""
    run_tokens: float | None = None

    def check(self, labels: Mapping[str, Iterable[object]]) -> None:
        if self.rank_by not in ORDERS:
            raise HloError(f"can't rank by {self.rank_by!r}", hint=f"Give one of {', '.join(ORDERS)}.")
        if self.rank_by == "price" and (free := [m for m in self.machines.values() if not self._price(m)]):
            raise HloError(f"{free[0].chip} has no price", hint=f"Give --price {free[0].chip}=DOLLARS.")
        if unknown := [name for name in self.each if name not in labels]:
            raise HloError(
                f"there is no choice {unknown[0]!r}", hint=f"The choices: {', '.join(labels) or 'none'}."
            )
        values = {"", *(str(label) for name in self.each for label in labels[name])}
        for value, seconds in self.max_latency.items():
            if value not in values:
                raise HloError(
                    f"no ranking is for {value!r}",
                    hint="A limit may name a value of a choice given to --each.",
                )
            if not isinstance(seconds, int | float) or not seconds > 0:
                raise HloError(f"a limit on latency must be above 0 seconds, not {seconds!r}")

    def machine(self, candidate: Candidate) -> Machine:
        return self.machines[candidate.machine]

    def group(self, candidate: Candidate) -> str:
        return " ".join(f"{name}={candidate.choices[name]}" for name in self.each)

    def limit(self, candidate: Candidate) -> float:
        values = [str(candidate.choices[name]) for name in self.each]
        named = [self.max_latency[value] for value in values if value in self.max_latency]
        return min(named, default=self.max_latency.get("", math.inf))

    def dollars_per_hour(self, candidate: Candidate) -> float | None:
        return self._price(self.machine(candidate)) * self.machine(candidate).chips or None

    @property
    def is_priced(self) -> bool:
        return all(map(self._price, self.machines.values()))

    def rent(self, candidate: Candidate) -> float:
        """Dollars an hour, or chips unless all have a price."""
        machine = self.machine(candidate)
        return machine.chips * (self._price(machine) if self.is_priced else 1)

    def weight(self, candidate: Candidate, tokens: float) -> float:
        """Times the step's seconds, this is what the best has least of."""
        if self.rank_by == "latency":
            return 1
        return (self.rent(candidate) if self.rank_by == "price" else 1) / (tokens or 1)

    def _price(self, machine: Machine) -> float:
        return self.prices.get(machine.chip.name, machine.chip.dollars_per_hour)


def machines_for(
    chips: Sequence[Any], topologies: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Machine]:
    """Each chip in each topology that it can have. Among several, one that names its size keeps that."""
    found: dict[str, Machine] = {}
    errors: dict[tuple[str, int], HloError] = {}
    used = set()
    for c, chip in enumerate(chips):
        is_sized = slice_named(chip) is not None
        if not (topologies or is_sized):
            raise HloError(
                "say which slice to plan for", hint="Give --chip v6e-256, or --chip v5p --topology 4x4x4."
            )
        for t, topology in enumerate(
            [None] if is_sized and (len(chips) > 1 or not topologies) else topologies
        ):
            try:
                machine = resolve_machine(None, **{**options, "chip": chip, "topology": topology})
            except HloError as error:
                errors["chip", c] = errors["topology", -1 if topology is None else t] = error
                continue
            used |= {("chip", c), ("topology", -1 if topology is None else t)}
            if found.setdefault(str(machine), machine) != machine:
                raise HloError(f"two chips are called {machine.chip}", hint="Give each file its own `name`.")
    if unused := [error for which, error in errors.items() if which not in used]:
        raise unused[0]
    return found if len(found) > 1 else dict.fromkeys([""], *found.values())
