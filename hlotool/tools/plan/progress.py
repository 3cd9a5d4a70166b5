"""Tells the user how a search is going: a line for each candidate, and the best so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hlotool.tools.plan.goal import Goal
from hlotool.tools.plan.results import Progress, Trial
from hlotool.tools.plan.space import Candidate
from hlotool.units import bytes_text, count_text, seconds_text
from hlotool.xla.planning.source import Label


@dataclass
class Reporter:
    goal: Goal
    fixed_choices: Mapping[str, Label]
    log: Callable[[str], None]
    progress: Callable[[Progress], None] | None
    """If there is one, it takes the place of the line for each candidate."""
    done: int = 0
    total: int = 0
    _best: dict[str, tuple[float, str]] = field(default_factory=dict)

    def resume(self, saved: Sequence[tuple[Candidate, Trial]], count: int) -> None:
        """Adds `count` candidates to the work, of which some are known already."""
        self.done, self.total = self.done + len(saved), self.total + count
        for candidate, trial in saved:
            self._takes_lead(candidate, trial)
        if saved:
            self.log(f"{len(saved)} of {count} were saved by an earlier search")
        self._show()

    def finished(self, candidate: Candidate, trial: Trial) -> None:
        self.done += 1
        lead = ", the best so far" if self._takes_lead(candidate, trial) else ""
        self._show(
            f"[{self.done}/{self.total}] {candidate.name(self.fixed_choices)}: {_outcome(trial)}{lead}"
        )

    def waiting(self, count: int, seconds: float) -> None:
        self._show(f"  {count} under way, {seconds_text(seconds)} so far")

    def _show(self, line: str = "") -> None:
        if self.progress:
            best = "; ".join(text for _, text in self._best.values())
            self.progress(Progress(done=self.done, total=self.total, best=best))
        elif line:
            self.log(line)

    def _takes_lead(self, candidate: Candidate, trial: Trial) -> bool:
        figures, goal, group = trial.figures, self.goal, self.goal.group(candidate)
        if not figures or figures.peak_hbm_bytes > goal.machine(candidate).usable_hbm_bytes:
            return False
        cost = figures.step_seconds * goal.weight(candidate, trial.tokens)
        if figures.step_seconds > goal.limit(candidate) or cost >= self._best.get(group, (math.inf,))[0]:
            return False
        self._best[group] = cost, f"{candidate.name(self.fixed_choices)}: {_outcome(trial)}"
        return True


def _outcome(trial: Trial) -> str:
    if (figures := trial.figures) is None:
        return f"{trial.status.replace('-', ' ')}: {trial.reason}"
    rate = trial.tokens / figures.step_seconds
    speed = f"{count_text(rate)} tokens/s" if rate else f"{seconds_text(figures.step_seconds)} a step"
    return f"{speed} in {bytes_text(figures.peak_hbm_bytes)}{' (incomplete)' if figures.unmodelled else ''}"
