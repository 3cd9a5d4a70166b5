"""Orders the trials, and says why each loses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hlotool.costmodel.confidence import difference_error
from hlotool.tools.plan.goal import Goal
from hlotool.tools.plan.results import Entry, Figures, Ranking, Trial
from hlotool.tools.plan.space import Candidate
from hlotool.units import bytes_apart, counted, seconds_text

_NETWORK = ("ici", "dcn")
_COSTS = {
    "sparsecore": "waiting for SparseCores",
    "dma": "waiting for prefetches",
    "pcie": "waiting for the host",
}
# Vector-bound and HBM-bound ops change places at a small change of shape, which explains nothing.
_OTHER_OPS = "vector and HBM-bound ops"
_SECOND_CAUSE = 0.4  # of the first, to be worth naming
_MORE_FLOPS = 1.02
_MOST_TIES = 50  # places apart
_SAME = 1.0005


def rank(
    candidates: Sequence[Candidate], trials: Sequence[Trial], compiled: Mapping[int, Trial], goal: Goal
) -> tuple[list[Entry], list[Entry]]:
    """Those that can run, best first within each group, and the rest.

    Compiled candidates come first: they were the best, and the two stages' figures don't err alike.
    """
    before = [_entry(candidate, trial, goal) for candidate, trial in zip(candidates, trials, strict=True)]
    entries = [_after_compile(entry, compiled.get(n), goal) for n, entry in enumerate(before)]
    ranked: list[Entry] = []
    dropped: list[Entry] = []
    for group in dict.fromkeys(entry.group for entry in entries):
        numbers = [n for n, entry in enumerate(entries) if entry.group == group]
        members = _on_frontier(_comparable([entries[n] for n in numbers]), goal)
        dropped += [entry for entry in members if entry.status != "ranked"]
        fitting = [(e, before[n]) for n, e in zip(numbers, members, strict=True) if e.status == "ranked"]
        ranked += _ordered(fitting, goal)
    return ranked, sorted(dropped, key=lambda entry: entry.figures.peak_hbm_bytes if entry.figures else 0)


def rankings(
    candidates: Sequence[Candidate], ranked: Sequence[Entry], dropped: Sequence[Entry], goal: Goal
) -> Iterator[Ranking]:
    for group, limit in {goal.group(candidate): goal.limit(candidate) for candidate in candidates}.items():
        own = tuple(entry for entry in ranked if entry.group == group)
        slow = tuple(entry for entry in dropped if entry.group == group and entry.status == "too-slow")
        large = tuple(entry for entry in dropped if entry.group == group and entry.status == "too-large")
        yield Ranking(group, None if limit == math.inf else limit, own, own + slow, large, goal.is_priced)


def cost(entry: Entry, goal: Goal) -> float:
    """The best has the least."""
    return figures_of(entry).step_seconds * goal.weight(entry.candidate, entry.tokens)


def figures_of(entry: Entry) -> Figures:
    assert entry.figures is not None
    return entry.figures


def _ordered(pairs: list[tuple[Entry, Entry]], goal: Goal) -> Iterator[Entry]:
    """Each entry comes with itself as it was before any compile."""
    pairs.sort(key=lambda pair: (figures_of(pair[0]).stage != "compiled", cost(pair[0], goal)))
    entries = [entry for entry, _ in pairs]
    for place, (entry, ties) in enumerate(zip(entries, _ties(entries, goal), strict=True), 1):
        reasons = [entry.reason]
        if place > 1:
            winner = pairs[0][0 if figures_of(entry).stage == "compiled" else 1]
            reasons.insert(0, _why_slower(entry, winner, goal))
        yield replace(entry, rank=place, tied_with=ties, reason="; ".join(filter(None, reasons)))


def _comparable(entries: list[Entry]) -> list[Entry]:
    """A step whose tokens aren't known can't be ranked among steps whose tokens are."""
    if not any(entry.tokens for entry in entries):
        return entries
    lost = "no input of its step looks like tokens: give --tokens"
    return [
        replace(entry, status="failed", reason=lost) if entry.figures and not entry.tokens else entry
        for entry in entries
    ]


def _on_frontier(entries: list[Entry], goal: Goal) -> list[Entry]:
    """One whose time is incomplete displaces only others like it."""

    def point(n: int) -> tuple[float, float]:
        seconds = figures_of(entries[n]).step_seconds
        return seconds, seconds * goal.rent(entries[n].candidate) / (entries[n].tokens or 1)

    cheapest = cheapest_complete = math.inf
    for n in sorted((n for n, e in enumerate(entries) if e.status in ("ranked", "too-slow")), key=point):
        price, is_complete = point(n)[1], not figures_of(entries[n]).unmodelled
        if price < (cheapest_complete if is_complete else cheapest):
            entries[n], cheapest = replace(entries[n], on_frontier=True), min(cheapest, price)
            cheapest_complete = price if is_complete else cheapest_complete
    return entries


def _why_slower(loser: Entry, winner: Entry, goal: Goal) -> str:
    """The largest differences in time for a token, each as a share of the winner's time."""
    ratio = cost(loser, goal) / cost(winner, goal)
    if ratio <= _SAME:
        return "as fast" if ratio >= 1 / _SAME else "faster before the best was compiled"
    if loser.candidate.machine != winner.candidate.machine:
        return f"{_percent(ratio - 1)} on another slice"
    theirs, ours = _parts(winner, goal), _parts(loser, goal)
    extra = {name: (part - theirs.get(name, 0)) / cost(winner, goal) for name, part in ours.items()}
    causes = sorted(extra, key=lambda name: -extra[name])[:2]
    causes = [name for name in causes if extra[name] >= _SECOND_CAUSE * extra[causes[0]]]
    scale = goal.weight(loser.candidate, loser.tokens) / goal.weight(winner.candidate, winner.tokens)
    return ", ".join(f"{_percent(extra[name])} {_cause(name, loser, winner, scale)}" for name in causes)


def _percent(share: float) -> str:
    return f"{share:+.0%}" if share >= 0.0095 else f"{share:+.1%}"


def _cause(name: str, loser: Entry, winner: Entry, scale: float) -> str:
    """`scale` makes the loser's step comparable with the winner's."""
    theirs, ours = figures_of(winner), figures_of(loser)
    if name == "network":
        worst = max(ours.waits, key=lambda what: ours.waits[what] * scale - theirs.waits.get(what, 0))
        return f"waiting, most for {worst}"
    if name == "mxu":
        ratio = ours.matmul_flops * scale / theirs.matmul_flops if theirs.matmul_flops else 0
        unit = "token" if math.isclose(scale * loser.tokens, winner.tokens) else "step"
        return (
            f"matmuls: {ratio:.2f}x the FLOPs a {unit}" if ratio > _MORE_FLOPS else "less efficient matmuls"
        )
    return _COSTS.get(name, name)


def _parts(entry: Entry, goal: Goal) -> dict[str, float]:
    """They add up to its cost."""
    figures, weight = figures_of(entry), goal.weight(entry.candidate, entry.tokens)
    parts = {"network": sum(figures.waits.values()) * weight} if figures.waits else {}
    for resource, seconds in figures.breakdown.items():
        if resource not in _NETWORK:
            name = _OTHER_OPS if resource in ("vpu", "hbm") else resource
            parts[name] = parts.get(name, 0) + seconds * weight
    return parts


def _entry(candidate: Candidate, trial: Trial, goal: Goal) -> Entry:
    status, reason = "ranked" if trial.status == "timed" else trial.status, trial.reason
    figures, machine = trial.figures, goal.machine(candidate)
    if figures and figures.peak_hbm_bytes > machine.usable_hbm_bytes:
        need, has = bytes_apart(figures.peak_hbm_bytes, machine.usable_hbm_bytes)
        status, reason = "too-large", f"needs {need} of HBM, and has {has}"
    elif figures and figures.step_seconds > goal.limit(candidate):
        status, reason = "too-slow", f"a step takes {seconds_text(figures.step_seconds)}"
    if count := figures and figures.replicated_arrays:
        warning = f"XLA replicates {counted(count, 'array')} to reshard: add sharding constraints"
        reason = f"{reason}; {warning}" if reason else warning
    return Entry(
        candidate=candidate,
        status=status,
        reason=reason,
        machine=machine,
        tokens=trial.tokens,
        tokens_from=trial.counted,
        figures=figures,
        group=goal.group(candidate),
        dollars_per_hour=goal.dollars_per_hour(candidate),
        run_tokens=goal.run_tokens,
    )


def _after_compile(entry: Entry, compiled: Trial | None, goal: Goal) -> Entry:
    """A compile that fails may be this computer's fault, so the first estimate stands."""
    if compiled is None:
        return entry
    if compiled.status in ("failed", "timed-out"):
        return replace(entry, reason=f"not compiled: {compiled.reason}")
    return _entry(entry.candidate, compiled, goal)


def _ties(ranked: Sequence[Entry], goal: Goal) -> list[tuple[int, ...]]:
    """Two of one stage tie if they differ by less than the error of their difference."""
    costs, errors = [cost(entry, goal) for entry in ranked], []
    for entry in ranked:
        weight = goal.weight(entry.candidate, entry.tokens)
        errors.append({cause: seconds * weight for cause, seconds in figures_of(entry).errors.items()})
    ties: list[tuple[int, ...]] = [()] * len(ranked)
    for slower, entry in enumerate(ranked):
        for faster in range(max(slower - _MOST_TIES, 0), slower):
            error = difference_error(errors[faster], errors[slower], costs[faster])
            if (
                costs[slower] - costs[faster] <= error
                and figures_of(ranked[faster]).stage == figures_of(entry).stage
            ):
                ties[faster] += (slower + 1,)
                ties[slower] += (faster + 1,)
    return ties
