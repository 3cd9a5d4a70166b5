"""The step's time by layer, by phase and by op. Each adds up to the step."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from hlotool.analysis.scopes import PHASES, Scope
from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.estimate import Estimate, OpEstimate
from hlotool.costmodel.timeline import Timeline
from hlotool.hlo import Instruction
from hlotool.hlo.sources import SourceLocation, source_location

_NUMBER = re.compile(r"\d+$")
_ROUNDING = 1e-9
_NEARLY_ALL = 0.8


@dataclass(frozen=True, slots=True, eq=False)
class PlacedOp:
    op: OpEstimate
    scope: Scope
    described: Instruction
    """What tells its source: itself, or for an op that the compiler added, a neighbour."""
    source: SourceLocation | None


@dataclass(eq=False)
class Total:
    """Some ops, and their part of the step."""

    label: str
    ops: list[PlacedOp]
    children: list[Total] = field(default_factory=list)
    copies: int = 1
    """How many numbered layers it stands for."""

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
        """How often nearly all of it runs and what one such run takes: for layers, a layer's time."""
        by_runs: dict[int, float] = defaultdict(float)
        for placed in self.ops:
            by_runs[placed.op.runs] += placed.op.step_seconds
        total = sum(by_runs.values())
        for runs in sorted(by_runs, reverse=True):
            # An op of an inner loop runs a multiple of the outer loop's trips.
            repeated = sum(seconds for count, seconds in by_runs.items() if count % runs == 0)
            if repeated >= _NEARLY_ALL * total:
                return runs * self.copies, repeated / (runs * self.copies)
        return 1, total


def placed_ops(estimate: Estimate, least_seconds: float = 0) -> list[PlacedOp]:
    """All that takes time, so that the parts add up to the step."""
    scopes = estimate.scopes
    return [
        PlacedOp(op, scopes.of(op.instruction), described, source_location(described))
        for op in (*estimate.ops, *_loop_delays(estimate))
        if op.step_seconds >= least_seconds
        for described in [scopes.origins.described(op.instruction)]
    ]


def by_phase(ops: Iterable[PlacedOp]) -> list[Total]:
    return sorted(grouped(ops, lambda placed: placed.scope.phase), key=lambda t: PHASES.index(t.label))


def by_layer(ops: Iterable[PlacedOp], depth: int = 0, copies: int = 1) -> list[Total]:
    """A tree of named scopes. Numbered layers share a row, and so does a scope with its only child."""
    alike: dict[str, list[Total]] = defaultdict(list)
    for each in grouped(ops, lambda placed: "".join(placed.scope.path[depth : depth + 1]) or "itself"):
        alike[_NUMBER.sub("*", each.label)].append(each)
    layers = []
    for label, group in alike.items():
        members = [placed for each in group for placed in each.ops]
        # Two bare scopes, such as Dense_0 and Dense_1, are more often two jobs than two layers.
        has_scopes = any(len(placed.scope.path) > depth + 2 for placed in members)
        is_repeated = len(group) > (1 if has_scopes else 2)
        layers += [Total(label, members, copies=len(group))] if is_repeated else group
    for layer in layers:
        layer.copies *= copies
        if any(len(placed.scope.path) > depth + 1 for placed in layer.ops):
            layer.children = by_layer(layer.ops, depth + 1, layer.copies)
        if len(layer.children) == 1:
            [only] = layer.children
            layer.label, layer.children, layer.copies = (
                f"{layer.label} / {only.label}",
                only.children,
                only.copies,
            )
    return sorted(layers, key=lambda total: -total.seconds)


def repeated_ops(ops: Iterable[PlacedOp]) -> list[Total]:
    """The same op of each layer together, the costliest first. A label is the scope that they share."""
    alike: dict[object, list[PlacedOp]] = defaultdict(list)
    for placed in sorted(ops, key=lambda placed: -placed.op.step_seconds):
        instruction, cost = placed.op.instruction, placed.op.cost
        # What is fused around a matmul differs a little from layer to layer.
        work = cost.matmul_flops or (instruction.opcode, instruction.shape.bare, cost.vector_flops)
        kind = cost.transfer and cost.transfer.kind
        alike[placed.source, _unnumbered(placed.scope), work, not cost.core_seconds and kind].append(placed)
    rows = []
    for group in alike.values():
        scope = group[0].scope
        is_one = all(placed.scope.brief == scope.brief for placed in group)
        rows.append(Total((scope if is_one else _unnumbered(scope)).brief, group))
    return sorted(rows, key=lambda total: -total.seconds)


@lru_cache(maxsize=1 << 14)
def _unnumbered(scope: Scope) -> Scope:
    return Scope(tuple(_NUMBER.sub("*", part) for part in scope.path), scope.phase)


def source_text(op: OpEstimate) -> str | None:
    source = op.source
    return f"{source.file}:{source.line}" if source else None


def grouped(ops: Iterable[PlacedOp], label: Callable[[PlacedOp], str]) -> list[Total]:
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
