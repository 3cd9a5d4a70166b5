"""Searches in rounds, where each round's results say what the next one tries."""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.tools.plan.ranking import rank
from hlotool.tools.plan.results import Trial
from hlotool.tools.plan.search import Search
from hlotool.tools.plan.space import Candidate

_LEADERS = 3
_UNTRIED = Trial(status="skipped", reason="--quick tried only what is near the best: this one may be better")


def climb(search: Search, candidates: Sequence[Candidate], timeout: float | None) -> list[Trial]:
    """Starts from the simplest layouts that run, and goes on to the neighbours of the leaders.

    Nothing proves that this finds the best.
    """
    trials, untried = [_UNTRIED] * len(candidates), list(range(len(candidates)))
    while True:
        ranked = rank(candidates, trials, {}, search.goal)[0]
        contests: dict[tuple[str, str], list[int]] = {}
        for n in untried:
            contests.setdefault((candidates[n].machine, search.goal.group(candidates[n])), []).append(n)
        wanted = []
        for contest, numbers in contests.items():
            if leaders := [e.candidate for e in ranked if (e.candidate.machine, e.group) == contest][
                :_LEADERS
            ]:
                wanted += [n for n in numbers if any(map(candidates[n].is_next_to, leaders))]
            else:
                wanted += [n for n in numbers if candidates[n].axes_used == candidates[numbers[0]].axes_used]
        if not wanted:
            return trials
        found = search.run([candidates[n] for n in wanted], "partitioned", timeout)
        for n, trial in zip(wanted, found, strict=True):
            trials[n] = trial
            untried.remove(n)


def compile_best(
    search: Search, tried: list[Candidate], trials: list[Trial], count: int, timeout: float | None
) -> dict[int, Trial]:
    """One that turns out too large makes room for the next."""
    compiled: dict[int, Trial] = {}
    while count:
        ranked = rank(tried, trials, compiled, search.goal)[0]
        best = (tried.index(entry.candidate) for entry in ranked if entry.rank and entry.rank <= count)
        if not (wanted := [number for number in best if number not in compiled]):
            break
        search.reporter.log(f"Compiling {len(wanted)} with the TPU compiler")
        compiled |= zip(wanted, search.run([tried[n] for n in wanted], "compiled", timeout), strict=True)
    return compiled
