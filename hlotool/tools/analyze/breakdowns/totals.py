"""The step's time by layer, by source line and by phase. Each adds up to the step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.estimate import Estimate, OpEstimate
from hlotool.costmodel.timeline import Timeline
from hlotool.hlo import Instruction
from hlotool.tools.analyze.breakdowns.scopes import PHASES, Scope, Scopes

NO_SOURCE = "no source line"
_ROUNDING = 1e-9
_NEARLY_ALL = 0.8


@dataclass(frozen=True, slots=True, eq=False)
class PlacedOp:
    op: OpEstimate
    scope: Scope


@dataclass(eq=False)
class Total:
    """Some ops, and their part of the step."""

    label: str
    ops: list[PlacedOp]
    children: list[Total] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(placed.op.step_seconds for placed in self.ops)

    @property
    def phase_seconds(self) -> dict[str, float]:
        phases = dict.fromkeys(PHASES, 0.0)
        for placed in self.ops:
            phases[placed.scope.phase] += placed.op.step_seconds
        return phases

    @property
    def repetition(self) -> tuple[int, float]:
        """How often nearly all of it runs and what one such run takes: for scanned layers, a layer's time."""
        by_runs: dict[int, float] = defaultdict(float)
        for placed in self.ops:
            by_runs[placed.op.runs] += placed.op.step_seconds
        total = sum(by_runs.values())
        for runs in sorted(by_runs, reverse=True):
            # An op of an inner loop runs a multiple of the outer loop's trips.
            repeated = sum(seconds for count, seconds in by_runs.items() if count % runs == 0)
            if repeated >= _NEARLY_ALL * total:
                return runs, repeated / runs
        return 1, total


def placed_ops(estimate: Estimate) -> list[PlacedOp]:
    """All that takes time, so that the parts add up to the step."""
    scopes = Scopes(estimate.module)
    return [PlacedOp(op, scopes.of(op.instruction)) for op in (*estimate.ops, *_loop_delays(estimate))]


def by_phase(ops: Iterable[PlacedOp]) -> list[Total]:
    return sorted(_grouped(ops, lambda placed: placed.scope.phase), key=lambda t: PHASES.index(t.label))


def by_source(ops: Iterable[PlacedOp]) -> list[Total]:
    """Labelled with the file's whole path, since two files can share a name."""
    return _grouped(ops, lambda placed: source_text(placed.op) or NO_SOURCE)


def by_layer(ops: Iterable[PlacedOp], depth: int = 0) -> list[Total]:
    """A tree of named scopes, in which a scope with a single child shares its row."""
    layers = _grouped(ops, lambda placed: "".join(placed.scope.path[depth : depth + 1]) or "itself")
    for layer in layers:
        if any(len(placed.scope.path) > depth + 1 for placed in layer.ops):
            layer.children = by_layer(layer.ops, depth + 1)
        if len(layer.children) == 1:
            layer.label += f" / {layer.children[0].label}"
            layer.children = layer.children[0].children
    return layers


def source_text(op: OpEstimate) -> str | None:
    source = op.source
    return f"{source.file}:{source.line}" if source else None


def _grouped(ops: Iterable[PlacedOp], label: Callable[[PlacedOp], str]) -> list[Total]:
    groups: dict[str, list[PlacedOp]] = defaultdict(list)
    for placed in ops:
        if placed.op.step_seconds:
            groups[label(placed)].append(placed)
    return sorted((Total(*group) for group in groups.items()), key=lambda total: -total.seconds)


def _loop_delays(estimate: Estimate) -> Iterator[OpEstimate]:
    """A transfer that runs beside a whole loop takes HBM time from it, which belongs to no op inside."""
    delays: dict[Timeline, dict[Instruction, float]] = {}

    def within(timeline: Timeline) -> dict[Instruction, float]:
        if timeline not in delays:
            found = delays[timeline] = defaultdict(float)
            for span in timeline.spans:
                if span.body and span.repeats:
                    delay = span.seconds - span.repeats * span.body.seconds
                    if delay > _ROUNDING * timeline.seconds:
                        found[span.instruction] += delay
                    for inner, seconds in within(span.body).items():
                        found[inner] += span.repeats * seconds
        return delays[timeline]

    for loop, seconds in within(estimate.timeline).items():
        yield OpEstimate(loop, loop.name, 1, "hbm", seconds, OpCost(seconds, "hbm"))
