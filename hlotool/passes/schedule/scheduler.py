"""Schedules a whole module: shares the memory cap among its computations, and orders each."""

from __future__ import annotations

from hlotool.analysis.effects import main_computations
from hlotool.costmodel.memory import peak_memory
from hlotool.hlo import Computation, Module
from hlotool.passes.schedule.graph import Graph, Order
from hlotool.passes.schedule.low_memory import low_memory_orders
from hlotool.passes.schedule.pipelining import Pipeliner
from hlotool.passes.schedule.policy import Policy
from hlotool.passes.schedule.queries import ModuleQueries
from hlotool.passes.schedule.search import Allowance, Candidate, best_order
from hlotool.rewrite.base import PassContext

# Where the device's memory is too small for any order, a little more than the least still buys overlap.
_LEEWAY = 1.03
_SHARES_OF_SPARE_MEMORY = (1.0, 0.5, 0.1, 0.0)
_WORTH_REORDERING = 0.999  # of a scheduled computation's time


class Scheduler:
    def __init__(
        self, module: Module, context: PassContext, policy: Policy, *, buffers_assigned: bool
    ) -> None:
        self._module = module
        self._context = context
        self._queries = ModuleQueries(module, context, policy, buffers_assigned=buffers_assigned)
        self._was_scheduled = module.is_scheduled
        self._graphs: dict[Computation, Graph] = {}
        self._bases: dict[Computation, list[Order]] = {}
        self._least_peaks: dict[Computation, int] = {}
        self._in_use: dict[Computation, int] = {}  # the whole program's bytes at each one's least peak

    def run(self, memory_limit: int | None, *, pipeline: bool) -> None:
        limit = memory_limit or self.default_limit()
        least = self.make_room()
        cap = limit if least <= limit else least * (1 if memory_limit else _LEEWAY)
        if pipeline and self._queries.timed and self._queries.loop_bodies:
            allowances = {computation: self._allowance(computation, cap) for computation in self._graphs}
            if Pipeliner(self._queries, self._context, allowances).run():
                self._order_for_least_memory()
        peak = self._hide_within(cap) if self._queries.timed else self._keep_the_smaller_order(least)
        if peak > limit:
            self._context.declined(
                self._module.entry.name,
                f"no order found fits in {limit:,} bytes; the one chosen needs {peak:,}",
            )

    def default_limit(self) -> int:
        return self._context.machine.usable_hbm_bytes

    def make_room(self) -> int:
        """Leaves the module needing as little memory as it can, and returns its peak."""
        return self._order_for_least_memory()

    def _order_for_least_memory(self) -> int:
        """Gives each computation the order that needs least memory, and returns the module's peak."""
        self._graphs.clear()
        for computation in main_computations(self._module):
            graph = self._graphs[computation] = Graph(computation, self._queries)
            bases = [list(range(graph.size))]
            # A compiler that placed prefetches did so for its own order of the work.
            if not self._was_scheduled or len(graph.starts) == len(graph.movable):
                bases += [order for order in low_memory_orders(graph) if order != bases[0]]
            self._bases[computation] = bases
            smallest = min(bases, key=graph.buffers.peak)
            self._least_peaks[computation] = self._queries.peak_bytes[computation] = graph.buffers.peak(
                smallest
            )
            self._queries.run_seconds[computation] = graph.replay(smallest)[0]
            graph.apply(smallest)
        memory = peak_memory(self._module)
        self._in_use = {computation: max(profile) for computation, profile in memory.profile.items()}
        return memory.peak_bytes

    def _keep_the_smaller_order(self, least: int) -> int:
        """With nothing to hide, the given order stays unless the memory model finds ours smaller."""
        chosen = {graph: computation.instructions for computation, graph in self._graphs.items()}
        if all(order == graph.instructions for graph, order in chosen.items()):
            return least
        for graph in chosen:
            graph.apply(range(graph.size))
        given = peak_memory(self._module).peak_bytes
        if least < given:
            for graph, order in chosen.items():
                graph.computation.reorder(order)
            self._context.changed(
                self._module.entry.name, f"reordered it to need {least:,} bytes instead of {given:,}"
            )
        return min(least, given)

    def _allowance(self, computation: Computation, cap: float, share: float = 1.0) -> Allowance:
        least = self._least_peaks[computation]
        in_use = self._in_use.get(computation, least)
        return Allowance(least + max(cap - in_use, 0) * share, max(in_use - least, 0))

    def _hide_within(self, cap: float) -> int:
        """Our count of memory is coarser than the model's, so the result is checked, and redone if over."""
        for share in _SHARES_OF_SPARE_MEMORY:
            chosen = {
                computation: self._order(
                    computation, self._allowance(computation, cap, share), hide=share > 0
                )
                for computation in self._graphs
            }
            peak = peak_memory(self._module).peak_bytes
            if peak <= cap:
                break
        for computation, candidate in chosen.items():
            self._report(self._graphs[computation], candidate)
        return peak

    def _order(self, computation: Computation, allowance: Allowance, *, hide: bool) -> Candidate:
        graph, bases = self._graphs[computation], self._bases[computation]
        graph.read_callees(self._queries)
        if hide:
            best = self.choose(graph, bases, allowance)
        else:
            best = Candidate.of(graph, min(bases, key=graph.buffers.peak))
        if self._was_scheduled and hide and best.order != bases[0]:
            given = Candidate.of(graph, bases[0])
            if given.peak <= allowance.budget and not self._is_faster(graph, best.order, given.order):
                best = given
        graph.apply(best.order)
        self._queries.run_seconds[computation], self._queries.peak_bytes[computation] = (
            best.seconds,
            best.peak,
        )
        return best

    def choose(self, graph: Graph, bases: list[Order], allowance: Allowance) -> Candidate:
        """`bases` are orders that overlap nothing."""
        return best_order(graph, bases, allowance)

    def _is_faster(self, graph: Graph, new: Order, given: Order) -> bool:
        seconds = []
        for order in (new, given):
            graph.apply(order)
            seconds.append(self._queries.modelled_seconds(graph.computation))
        return seconds[0] < seconds[1] * _WORTH_REORDERING

    def _report(self, graph: Graph, chosen: Candidate) -> None:
        given = list(range(graph.size))
        if chosen.order != given and graph.movable:
            gain = graph.replay(given)[0] - chosen.seconds
            self._context.changed(graph.computation.name, "reordered it to hide its collectives", gain)
        for transfer in graph.movable:
            if transfer.seconds and chosen.waits.get(transfer.done, 0.0) > transfer.seconds / 2:
                self._context.declined(
                    graph.instructions[transfer.start],
                    "most of it is exposed: no independent work is left to hide it, within the memory cap",
                )
