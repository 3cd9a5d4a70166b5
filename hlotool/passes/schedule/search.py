"""Tries several orders for one computation, and picks by time and memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hlotool.passes.schedule.graph import Graph, Order
from hlotool.passes.schedule.hiding import with_transfers_hidden

# The share of time that twice the memory must save, to be worth having.
_PRICE_OF_MEMORY = 0.03
_TIGHTER_BUDGETS = (0.5, 0.25, 0.1)  # of the extra memory that the fastest order took
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Candidate:
    order: Order
    seconds: float
    waits: dict[int, float]
    peak: int

    @staticmethod
    def of(graph: Graph, order: Order) -> Candidate:
        return Candidate(order, *graph.replay(order), graph.buffers.peak(order))

    @property
    def hides_all(self) -> bool:
        return sum(self.waits.values()) <= self.seconds * _NEGLIGIBLE


@dataclass(frozen=True)
class Allowance:
    """The memory that one computation's temporaries may take."""

    budget: float
    around: int
    """The rest of the program's memory, at its least."""

    def score(self, seconds: float, peak: int) -> tuple[float, float, int]:
        """Lower is better: first within the budget, then fast, where memory has a small price."""
        weight = max(self.around + peak, 1) ** (_PRICE_OF_MEMORY / 0.693)
        return max(peak - self.budget, 0), seconds * weight, peak


def best_order(graph: Graph, bases: Sequence[Order], allowance: Allowance) -> Candidate:
    def score(candidate: Candidate) -> tuple[float, float, int]:
        return allowance.score(candidate.seconds, candidate.peak)

    def improved(base: Candidate, budget: float) -> Candidate:
        """A second round sees where the first one's reductions really ran, and starts gathers to suit."""
        first = Candidate.of(graph, with_transfers_hidden(graph, base.order, budget))
        if first.hides_all or first.peak > budget:
            return first
        return min(first, Candidate.of(graph, with_transfers_hidden(graph, first.order, budget)), key=score)

    plain = sorted((Candidate.of(graph, base) for base in bases), key=lambda candidate: candidate.peak)
    if not graph.movable:
        return plain[0]
    tried: list[tuple[Candidate, Candidate]] = []
    for base in plain:
        if base is plain[0] or base.peak <= allowance.budget:
            tried.append((improved(base, allowance.budget), base))
            if tried[-1][0].hides_all and tried[-1][0].peak <= allowance.budget:
                break
    best, base = min(tried, key=lambda pair: score(pair[0]))
    if best.peak > allowance.budget or base.peak - plain[0].peak > (best.peak - base.peak):
        base = plain[0]
    extra = min(best.peak, allowance.budget) - base.peak
    for share in _TIGHTER_BUDGETS:
        if best.peak <= allowance.budget and extra * share * _PRICE_OF_MEMORY < _NEGLIGIBLE / 4 * (
            allowance.around + best.peak
        ):
            break
        tighter = improved(base, base.peak + extra * share)
        if score(tighter) < score(best):
            best = tighter
        elif best.peak <= allowance.budget and tighter.seconds > best.seconds:
            break
    return min([best, *plain], key=score)
