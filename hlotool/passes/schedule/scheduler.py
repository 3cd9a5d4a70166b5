"""Schedules a whole module: shares the memory cap among its computations, and orders each."""

from __future__ import annotations

from hlotool.costmodel.memory import peak_memory
from hlotool.hlo import Computation, Module
from hlotool.passes.base import PassContext
from hlotool.passes.cleanup.effects import main_computations
from hlotool.passes.schedule.facts import Facts
from hlotool.passes.schedule.graph import Graph, Order
from hlotool.passes.schedule.lean import lean_orders
from hlotool.passes.schedule.search import Allowance, Candidate, best_order

# Where the device's memory is too small for any order, a little more than the least still buys overlap.
_LEEWAY = 1.03
_ATTEMPTS = 3
_WORTH_REORDERING = 0.998  # of a scheduled computation's time


class Scheduler:
    def __init__(
        self, module: Module, context: PassContext, *, like_xla: bool, buffers_assigned: bool
    ) -> None:
        self._module = module
        self._context = context
        self._facts = Facts(module, context, buffers_assigned=buffers_assigned, like_xla=like_xla)
        self._was_scheduled = module.is_scheduled
        self._graphs: dict[Computation, Graph] = {}
        self._bases: dict[Computation, list[Order]] = {}
        self._lean_peaks: dict[Computation, int] = {}

    def run(self, memory_limit: int | None, *, pipeline: bool) -> None:
        limit = memory_limit or self._context.machine.hbm_bytes
        self._make_lean()
        lean = peak_memory(self._module)
        cap = limit if lean.peak_bytes <= limit else lean.peak_bytes * (1 if memory_limit else _LEEWAY)
        in_use = {computation: max(profile) for computation, profile in lean.profile.items()}
        peak = self._hide_within(cap, in_use) if self._facts.timed else lean.peak_bytes
        if peak > limit:
            self._context.declined(
                self._module.entry.name,
                f"no order found fits in {limit:,} bytes; the one chosen needs {peak:,}",
            )

    def _make_lean(self) -> None:
        """Gives each computation the order that needs least memory. A compiler's own order is left as it is."""
        for computation in main_computations(self._module):
            graph = self._graphs[computation] = Graph(computation, self._facts)
            bases = [list(range(graph.size))]
            if not self._was_scheduled or not any(not t.links for t in graph.starts.values()):
                bases += [order for order in lean_orders(graph) if order != bases[0]]
            self._bases[computation] = bases
            leanest = min(bases, key=graph.buffers.peak)
            self._lean_peaks[computation] = self._facts.peak_bytes[computation] = graph.buffers.peak(leanest)
            self._facts.run_seconds[computation] = graph.replay(leanest)[0]
            graph.apply(leanest)

    def _hide_within(self, cap: float, in_use: dict[Computation, int]) -> int:
        """Our count of memory is coarser than the model's, so the result is checked, and tried again if over."""
        for attempt in range(_ATTEMPTS + 1):
            chosen = {}
            for computation in self._graphs:
                least = self._lean_peaks[computation]
                spare = max(cap - in_use[computation], 0) * (1 - attempt / _ATTEMPTS) ** 2
                allowance = Allowance(least + spare, max(in_use[computation] - least, 0))
                chosen[computation] = self._order(computation, allowance, hide=attempt < _ATTEMPTS)
            peak = peak_memory(self._module).peak_bytes
            if peak <= cap:
                break
        for computation, candidate in chosen.items():
            self._report(self._graphs[computation], candidate)
        return peak

    def _order(self, computation: Computation, allowance: Allowance, *, hide: bool) -> Candidate:
        graph, bases = self._graphs[computation], self._bases[computation]
        graph.read_callees(self._facts)
        if hide:
            best = best_order(graph, bases, allowance)
        else:
            best = Candidate.of(graph, min(bases, key=graph.buffers.peak))
        if self._was_scheduled and hide:
            given = Candidate.of(graph, bases[0])
            is_faster = best.seconds < given.seconds * _WORTH_REORDERING
            if not is_faster and given.peak <= allowance.budget:
                best = given
        graph.apply(best.order)
        self._facts.run_seconds[computation], self._facts.peak_bytes[computation] = best.seconds, best.peak
        return best

    def _report(self, graph: Graph, chosen: Candidate) -> None:
        given = list(range(graph.size))
        if chosen.order != given and graph.collectives:
            gain = graph.replay(given)[0] - chosen.seconds
            self._context.changed(graph.computation.name, "reordered it to hide its collectives", gain)
        for transfer in graph.collectives:
            if transfer.seconds and chosen.waits.get(transfer.done, 0.0) > transfer.seconds / 2:
                self._context.declined(
                    graph.instructions[transfer.start],
                    "most of it is exposed: no independent work was left to run beside it, within the memory cap",
                )
