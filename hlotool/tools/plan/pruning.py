"""Which candidates needn't be timed: those that can't fit, and those that one already timed must beat."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hlotool.costmodel.model import CostModel
from hlotool.machine.machine import Machine
from hlotool.tools.plan.goal import Goal
from hlotool.tools.plan.results import ROWS, Trial
from hlotool.tools.plan.space import Candidate
from hlotool.xla.planning.source import Outline


class Rival(NamedTuple):
    tokens: float
    seconds: float
    """A step that is longer than this is both slower and dearer than the rival's."""


@dataclass(frozen=True)
class Bound:
    """A candidate is beaten by one that does as many tokens in less time, for less money.

    It then can't be best by any order, be on the frontier, or be the largest that fits.
    """

    machine: Machine
    rivals: tuple[Rival, ...]
    places: int
    """By how many it must be beaten."""
    given_tokens: float | None

    def least_seconds(self, outline: Outline) -> float:
        """The model's time with no vector op, no padding, no latency, and all overlap that is allowed."""
        machine, chip, cost = self.machine, self.machine.chip, CostModel(self.machine)
        narrow = max(chip.int8_speedup, chip.fp8_speedup, chip.int4_speedup, 1)
        flops = sum(count / (1 if bits > 8 else narrow) for bits, count in outline.flops.items())
        serial, longest = flops / (machine.peak_flops * chip.mxu_efficiency), 0.0
        for (kind, groups), size in outline.sent_bytes.items():
            seconds = cost.collective(kind, size, groups) - cost.collective(kind, 0, groups)
            longest = max(longest, seconds)
            # The compiler turns either kind of reduction into the other.
            kinds = ("all-reduce", "reduce-scatter") if "reduce" in kind else (kind,)
            serial += 0 if any(map(machine.overlaps, kinds)) else seconds
        return max(serial, longest)

    def is_beaten(self, tokens: float, seconds: float) -> bool:
        tokens = self.given_tokens or tokens
        return sum(tokens <= rival.tokens and seconds > rival.seconds for rival in self.rivals) >= self.places


class Pruner:
    def __init__(self, goal: Goal, places: int = 1) -> None:
        self._goal, self._places = goal, places
        self._rivals: dict[str, list[tuple[Candidate, Trial]]] = defaultdict(list)
        self._timed: Counter[str] = Counter()
        self._series: dict[object, list[tuple[float, Trial]]] = defaultdict(list)
        self._grows: dict[str, bool] = {}
        self.bound_holds = True
        """Until a candidate is timed below its bound. No step is skipped for its time from then on."""

    def learn(self, candidate: Candidate, trial: Trial) -> None:
        if figures := trial.figures:
            group = self._goal.group(candidate)
            self._timed[group] += 1
            self.bound_holds &= trial.least_seconds <= figures.step_seconds
            if figures.fit(self._goal.machine(candidate)) == "fits" and not figures.unmodelled:
                self._rivals[group].append((candidate, trial))
        if trial.argument_bytes:
            for name, value, key in _series(candidate):
                for other, known in self._series[key]:
                    grows = _is_larger(trial, known) if value > other else _is_larger(known, trial)
                    self._grows[name] = self._grows.get(name, True) and grows
                self._series[key].append((value, trial))

    def bound(self, candidate: Candidate, given_tokens: float | None) -> Bound:
        """It has no rivals until a table's worth of candidates are timed."""
        group, rent = self._goal.group(candidate), self._goal.rent(candidate)
        rivals = tuple(
            Rival(trial.tokens, trial.figures.step_seconds * max(1, self._goal.rent(other) / rent))
            for other, trial in self._rivals[group]
            if trial.figures and self.bound_holds and self._timed[group] >= ROWS
        )
        return Bound(candidate.placed_on(self._goal.machine(candidate)), rivals, self._places, given_tokens)

    def outgrown(self, candidate: Candidate) -> str | None:
        """The smaller batch that doesn't fit. A batch is a choice that has raised tokens and memory alike."""
        machine = self._goal.machine(candidate)
        for name, value, key in _series(candidate):
            for other, trial in self._series[key] if self._grows.get(name) else ():
                if other < value and trial.cannot_fit(machine):
                    return f"{name}={other}"
        return None


def _series(candidate: Candidate) -> Iterator[tuple[str, float, object]]:
    """Each numeric choice, with a key that is the same for the candidates that differ only in it."""
    for name, value in candidate.choices.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            rest = candidate.choices | {name: None}
            yield name, value, (name, candidate.machine, *candidate.mesh.items(), *rest.items())


def _is_larger(trial: Trial, other: Trial) -> bool:
    if trial.figures and other.figures and trial.figures.peak_hbm_bytes < other.figures.peak_hbm_bytes:
        return False
    return trial.tokens > other.tokens and trial.argument_bytes >= other.argument_bytes
