"""Orders the trials by throughput, and says why each loses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hlotool.machine.machine import Machine
from hlotool.tools.plan.results import Entry, Figures, Trial
from hlotool.tools.plan.space import Candidate
from hlotool.units import counted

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
_SAME = 1.0005
NO_RINGS_FLAG = "xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000"
_MEMORY_DOUBT = 0.15


def rank(
    candidates: Sequence[Candidate], trials: Sequence[Trial], compiled: Mapping[int, Trial], machine: Machine
) -> tuple[list[Entry], list[Entry]]:
    """Those that fit, best first, and the rest.

    Compiled candidates come first: they were the best, and the two stages' figures don't err alike.
    """
    before = [_entry(candidate, trial, machine) for candidate, trial in zip(candidates, trials, strict=True)]
    entries = [_after_compile(entry, compiled.get(n), machine) for n, entry in enumerate(before)]
    fitting = [n for n, entry in enumerate(entries) if entry.status == "ranked"]
    fitting.sort(key=lambda n: (_figures(entries[n]).stage != "compiled", _cost(entries[n])))
    ranked = []
    for place, (n, ties) in enumerate(zip(fitting, _ties([entries[n] for n in fitting]), strict=True), 1):
        entry, reasons = entries[n], [entries[n].reason]
        if place > 1:
            alike = entries if _figures(entry).stage == "compiled" else before
            reasons.insert(0, _why_slower(entry, alike[fitting[0]]))
        ranked.append(replace(entry, rank=place, tied_with=ties, reason="; ".join(filter(None, reasons))))
    dropped = [entry for entry in entries if entry.status != "ranked"]
    return ranked, sorted(dropped, key=lambda entry: entry.figures.peak_hbm_bytes if entry.figures else 0)


def notes(
    ranked: Sequence[Entry], dropped: Sequence[Entry], machine: Machine, partitioner: str = "cpu"
) -> Iterator[str]:
    """What to know before acting on the ranking."""
    yield from machine.assumptions
    if not ranked:
        return
    best = _figures(ranked[0])
    close = [
        entry
        for entry in dropped
        if entry.figures and entry.figures.peak_hbm_bytes <= machine.usable_hbm_bytes * (1 + _MEMORY_DOUBT)
    ]
    if faster := [entry for entry in close if _cost(entry) < _cost(ranked[0])]:
        yield (
            f"{min(faster, key=_cost).candidate} would be faster, and misses HBM by under "
            f"{_MEMORY_DOUBT:.0%}. The TPU compiler may fit it, by recomputing more."
        )
    if best.stage != "compiled" and best.peak_hbm_bytes > machine.usable_hbm_bytes * (1 - _MEMORY_DOUBT):
        yield f"The best is within {_MEMORY_DOUBT:.0%} of filling HBM: check that it fits with --compile."
    if lost := sum(entry.status in ("failed", "timed-out") for entry in dropped):
        yield f"{lost} failed or timed out, and might have won. The next search tries them again."
    for reason in dict.fromkeys(reason for entry in ranked for reason in _figures(entry).unmodelled):
        yield f"Some times leave out what is not modelled: {reason}"
    if any(_figures(entry).stage != "compiled" for entry in ranked):
        yield "Layouts that aren't compiled were fused and scheduled by hlotool, as the TPU compiler would."
        if partitioner == "cpu":
            yield (
                "XLA's CPU partitioner was used. The TPU's turns some sharded matmuls into rings of "
                "permutes, which can change the order: check with --partitioner tpu or --compile, or run "
                f"with --{NO_RINGS_FLAG}, which keeps the program as planned."
            )
    yield from best.assumptions


def _why_slower(loser: Entry, winner: Entry) -> str:
    """The largest differences in time for a token, each as a share of the winner's time."""
    theirs, ours = _parts(winner), _parts(loser)
    extra = {name: (seconds - theirs.get(name, 0)) / _cost(winner) for name, seconds in ours.items()}
    causes = sorted(extra, key=lambda name: -extra[name])[:2]
    if _cost(loser) <= _cost(winner) * _SAME:
        return "as fast" if _cost(loser) >= _cost(winner) / _SAME else "faster before the best was compiled"
    causes = [name for name in causes if extra[name] >= _SECOND_CAUSE * extra[causes[0]]]
    return ", ".join(f"{_percent(extra[name])} {_cause(name, loser, winner)}" for name in causes)


def _percent(share: float) -> str:
    return f"{share:+.0%}" if share >= 0.0095 else f"{share:+.1%}"


def _cause(name: str, loser: Entry, winner: Entry) -> str:
    if name == "network":
        theirs, ours = _figures(winner).waits, _figures(loser).waits
        worst = max(ours, key=lambda what: ours[what] / loser.tokens - theirs.get(what, 0) / winner.tokens)
        return f"waiting, most for {worst}"
    if name == "mxu":
        flops = _figures(winner).matmul_flops / winner.tokens
        ratio = _figures(loser).matmul_flops / loser.tokens / flops if flops else 0
        return f"matmuls: {ratio:.2f}x the FLOPs a token" if ratio > _MORE_FLOPS else "less efficient matmuls"
    return _COSTS.get(name, name)


def _parts(entry: Entry) -> dict[str, float]:
    """Seconds for a token."""
    figures = _figures(entry)
    parts = {"network": sum(figures.waits.values()) / entry.tokens} if figures.waits else {}
    for resource, seconds in figures.breakdown.items():
        if resource not in _NETWORK:
            name = _OTHER_OPS if resource in ("vpu", "hbm") else resource
            parts[name] = parts.get(name, 0) + seconds / entry.tokens
    return parts


def _entry(candidate: Candidate, trial: Trial, machine: Machine) -> Entry:
    status, reason = "ranked" if trial.status == "timed" else trial.status, trial.reason
    if trial.figures and trial.figures.peak_hbm_bytes > machine.usable_hbm_bytes:
        need, has = trial.figures.peak_hbm_bytes / 2**30, machine.usable_hbm_bytes / 2**30
        status, reason = "too-large", f"needs {need:,.1f} GiB of HBM, and has {has:,.1f}"
    if count := trial.figures and trial.figures.replicated_arrays:
        warning = f"XLA replicates {counted(count, 'array')} to reshard: add sharding constraints"
        reason = f"{reason}; {warning}" if reason else warning
    return Entry(
        candidate=candidate, status=status, reason=reason, tokens=trial.tokens, figures=trial.figures
    )


def _after_compile(entry: Entry, compiled: Trial | None, machine: Machine) -> Entry:
    """A compile that fails may be this computer's fault, so the first estimate stands."""
    if compiled is None:
        return entry
    if compiled.status in ("failed", "timed-out"):
        return replace(entry, reason=f"not compiled: {compiled.reason}")
    return _entry(entry.candidate, compiled, machine)


def _ties(ranked: Sequence[Entry]) -> Iterator[tuple[int, ...]]:
    """Two of one stage tie if the slower's likely range reaches the faster's estimate."""
    costs = np.array([_cost(entry) for entry in ranked])
    lows = np.array([_figures(entry).step_seconds_range[0] / entry.tokens for entry in ranked])
    stages = np.array([_figures(entry).stage for entry in ranked])
    for n in range(len(ranked)):
        tied = (lows <= costs[n]) & (lows[n] <= costs) & (stages == stages[n])
        yield tuple(other + 1 for other in np.flatnonzero(tied).tolist() if other != n)


def _cost(entry: Entry) -> float:
    return _figures(entry).step_seconds / entry.tokens


def _figures(entry: Entry) -> Figures:
    assert entry.figures is not None
    return entry.figures
