"""Searches in rounds, where each round's results say what the next one tries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hlotool.tools.plan.goal import Goal
from hlotool.tools.plan.ranking import rank
from hlotool.tools.plan.results import Trial
from hlotool.tools.plan.search import Search
from hlotool.tools.plan.space import Candidate

_LEADERS = 3
_REACH = 2  # sizes: an axis of 2 has no ring, and may lose where one of 4 wins
_UNTRIED = Trial(status="skipped", reason="--quick tried only what is near the best: this one may be better")


def climb(search: Search, candidates: Sequence[Candidate], timeout: float | None) -> list[Trial]:
    """Starts from the simplest layouts that run, and goes on to the neighbours of the leaders.

    Nothing proves that this finds the best.
    """
    trials = [_UNTRIED] * len(candidates)
    while wanted := _next_round(candidates, trials, search.goal):
        found = search.run([candidates[n] for n in wanted], "partitioned", timeout)
        for n, trial in zip(wanted, found, strict=True):
            trials[n] = trial
    return trials


def _next_round(candidates: Sequence[Candidate], trials: Sequence[Trial], goal: Goal) -> list[int]:
    """Each machine and group has leaders of its own."""
    ranked, wanted = rank(candidates, trials, {}, goal)[0], set()
    contests = defaultdict(list)
    for n, candidate in enumerate(candidates):
        contests[candidate.machine, goal.group(candidate)].append(n)
    for contest, numbers in contests.items():
        leaders = [e.candidate for e in ranked if (e.candidate.machine, e.group) == contest][:_LEADERS]
        possible = {n: candidates[n] for n in numbers if trials[n].status != "refused"}
        untried = [n for n in numbers if trials[n] is _UNTRIED]
        near = {n for leader in leaders for n in _neighbours(leader, possible)} & set(untried)
        if near or len(leaders) == _LEADERS:
            wanted |= near
        else:
            wanted |= {n for n in untried if candidates[n].axes_used == candidates[untried[0]].axes_used}
    return sorted(wanted)


def _neighbours(leader: Candidate, others: Mapping[int, Candidate]) -> Iterator[int]:
    """Those with one other choice or order of axes, and those that move least from one axis to another."""
    moves: dict[tuple[str, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for n, other in others.items():
        grown = [axis for axis, size in other.mesh.items() if size > leader.mesh[axis]]
        shrunk = [axis for axis, size in other.mesh.items() if size < leader.mesh[axis]]
        choices = sum(label != other.choices[name] for name, label in leader.choices.items())
        if not grown and choices <= 1:
            yield n
        elif len(grown) == len(shrunk) == 1 and not choices:
            moves[*grown, *shrunk][other.mesh[grown[0]]].append(n)
    for by_size in moves.values():
        yield from (n for size in sorted(by_size)[:_REACH] for n in by_size[size])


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
