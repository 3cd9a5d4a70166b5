"""Decides which of a loop's collectives to move into a neighbouring iteration."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hlotool.analysis.collectives import collectives_in
from hlotool.analysis.effects import main_computations
from hlotool.hlo import Computation, Instruction
from hlotool.passes.schedule.early_gathers import EarlyGathers
from hlotool.passes.schedule.graph import Graph
from hlotool.passes.schedule.late_reductions import LateReductions
from hlotool.passes.schedule.low_memory import low_memory_orders
from hlotool.passes.schedule.queries import ModuleQueries
from hlotool.passes.schedule.search import Allowance, Candidate, best_order
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import caller_counts
from hlotool.rewrite.loop import Loop

_Rewrite = EarlyGathers | LateReductions
_LEAST_GAIN = 1e-3  # of the loop's time


@dataclass(frozen=True)
class _Trial:
    rewrite: _Rewrite
    count: int
    seconds: float
    peak: int
    allowance: Allowance
    """What is left for the new body, now that the state is larger."""


class Pipeliner:
    def __init__(
        self, queries: ModuleQueries, context: PassContext, allowances: dict[Computation, Allowance]
    ) -> None:
        self._queries = queries
        self._context = context
        self._allowances = dict(allowances)
        self._computations = main_computations(queries.module)
        self._uses = caller_counts(queries.module)

    def run(self) -> bool:
        """Whether it changed any loop. Inner loops come first."""
        changed = False
        for computation in self._computations:
            for original in computation.find("while"):
                loop = self._improved(self._improved(original, EarlyGathers), LateReductions)
                changed |= loop is not original
        self._queries.module.remove_unused_computations()
        return changed

    def _improved(self, instruction: Instruction, kind: type[_Rewrite]) -> Instruction:
        loop = Loop(instruction)
        if loop.body not in self._allowances or not self._queries.policy.pipelines:
            return instruction
        graph = Graph(loop.body, self._queries)
        movable = self._movable(loop, graph, kind)
        if not movable:
            return instruction
        allowance = self._allowances[loop.body]
        present = best_order(graph, low_memory_orders(graph), allowance)
        exposed = [done for node, done in movable.items() if present.waits.get(node, 0.0) > 0]
        if self._context.force:
            choices = [list(movable.values())]
        elif exposed and not present.hides_all:
            choices = [exposed]
            if len(exposed) < len(movable):
                choices.append(list(movable.values()))
        else:
            return instruction
        trips = self._queries.expected_trips(instruction)
        trips = 1 if trips is None else trips
        trials = [
            self._try(kind(loop, dones, self._queries), len(dones), present, allowance, trips)
            for dones in choices
        ]
        best = min(trials, key=lambda trial: allowance.score(trial.seconds, trial.peak))
        gain = present.seconds * trips - best.seconds
        is_better = allowance.score(best.seconds, best.peak) < allowance.score(
            present.seconds * trips, present.peak
        )
        if best.peak > allowance.budget:
            self._context.declined(instruction, f"moving its {kind.moves} would pass the memory cap")
        elif not self._context.force and not (is_better and gain > best.seconds * _LEAST_GAIN):
            self._context.declined(instruction, f"moving its {kind.moves} doesn't pay in {trips} iterations")
        else:
            self._context.changed(instruction, f"moved {best.count} of its {kind.moves}", gain)
            return self._commit(loop, best)
        return instruction

    def _movable(self, loop: Loop, graph: Graph, kind: type[_Rewrite]) -> dict[int, Instruction]:
        """The dones of the collectives that may be moved, by node. Says why not of the others."""
        dones = {
            graph.instructions[transfer.done]: transfer.done
            for transfer in graph.movable
            if graph.instructions[transfer.done].operands[0] is graph.instructions[transfer.start]
        }
        if not dones:
            return {}
        obstacle = loop.obstacle()
        placed = [graph.instructions[start] for start, transfer in graph.starts.items() if not transfer.links]
        if not all(map(collectives_in, placed)) or loop.body.find("send", "recv", "send-done", "recv-done"):
            obstacle = "it holds prefetches or other transfers that are tied to their iteration"
        if obstacle:
            if kind is EarlyGathers:  # the first to be tried
                self._context.declined(loop.instruction, f"not pipelined: {obstacle}")
            return {}
        refusals = kind.refusals(loop, list(dones), self._queries)
        for done, reason in refusals.items():
            if reason:
                self._context.declined(done.operands[0], f"not pipelined: {reason}")
        return {dones[done]: done for done, reason in refusals.items() if not reason}

    def _try(
        self, rewrite: _Rewrite, count: int, present: Candidate, allowance: Allowance, trips: int
    ) -> _Trial:
        # The next iteration's values may be made while this one's are still read.
        carried = 2 * sum(value.shape.size_bytes for value in rewrite.carried)
        left = replace(allowance, budget=allowance.budget - carried, around=allowance.around + carried)
        self._queries.loop_bodies.add(rewrite.body)
        graph = Graph(rewrite.body, self._queries)
        best = best_order(graph, low_memory_orders(graph), left)
        self._queries.run_seconds[rewrite.body], self._queries.peak_bytes[rewrite.body] = (
            best.seconds,
            best.peak,
        )
        return _Trial(
            rewrite, count, rewrite.seconds(best.seconds, present.seconds, trips), best.peak + carried, left
        )

    def _commit(self, loop: Loop, trial: _Trial) -> Instruction:
        rewrite = trial.rewrite
        new = rewrite.commit()
        self._uses[loop.body] -= 1
        self._uses[rewrite.body] += 1
        if not self._uses[loop.body]:
            loop.keep_names(rewrite.copies, rewrite.body)
        self._allowances[rewrite.body] = trial.allowance
        self._queries.loops_changed()
        return new
