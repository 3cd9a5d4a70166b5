"""What the rules share: the step, what a rule proposes, and ways to say what an op would cost instead."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hlotool.analysis.aliasing import Path
from hlotool.analysis.scopes import Scopes
from hlotool.analysis.values import ValueFlow
from hlotool.costmodel.cost import OpCost, Transfer
from hlotool.costmodel.estimate import Estimate, OpEstimate
from hlotool.costmodel.region import Node, region_of
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.costmodel.work import Work
from hlotool.hlo import Instruction
from hlotool.tools.analyze.matmuls import is_matmul, work_of
from hlotool.tools.analyze.request import REQUESTS

Costs = Mapping[Instruction, OpCost]

LEAST_SHARE = 0.01
_NEGLIGIBLE_SHARE = 1e-5
_MOST_MATMUL_KINDS = 64


@dataclass(frozen=True)
class Rebuild:
    """A change that the predicted compiler can be given."""

    options: Mapping[str, Any] = field(default_factory=dict)
    donated: Mapping[Path, Path] = field(default_factory=dict)
    """For arrays of the output, the arguments whose place they take."""
    passes: str = ""
    most_seconds: float = math.inf
    """What it can gain at best, if a rule can tell. That spares trials."""


@dataclass(frozen=True)
class Flaw:
    """One instance of a finding. Those of one kind, remedy and source line are tried as one change."""

    kind: str
    instruction: Instruction
    title: str
    remedy: str
    costs: Costs = field(default_factory=dict)
    """What ops would cost once it is mended."""
    size: int = 0
    others: tuple[Instruction, ...] = ()
    """What else the title already speaks for."""
    always: bool = False
    """Reported however little there is to gain."""
    is_bound: bool = False
    """Then `costs` are only the best that any remedy could reach."""
    is_symptom: bool = False
    """Then any other remedy for its ops goes first."""
    rebuild: Rebuild | None = None
    """Times the remedy better than `costs` do."""
    everywhere: bool = False
    """One change mends it on all lines."""
    command: tuple[str, ...] = ()
    """hlotool's, with the arguments that follow the dump, where a better one than `diff` shows the effect."""


class Step:
    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.request = REQUESTS.get(estimate)
        self.machine = estimate.machine
        self.is_compiled = estimate.stage == "compiled"
        self.core = TensorCore(estimate.machine)
        self.flow = ValueFlow(estimate.module)
        least = estimate.step_seconds * _NEGLIGIBLE_SHARE
        self.ops = sorted(
            (op for op in estimate.ops if op.step_seconds > least), key=lambda op: -op.step_seconds
        )
        """Those worth a look, costliest first."""
        self.by_instruction = {op.instruction: op for op in estimate.ops}
        self._nodes: dict[OpEstimate, list[Node]] = {}

    def share(self, seconds: float) -> float:
        return seconds / self.estimate.step_seconds if self.estimate.step_seconds else 0.0

    def share_of(self, ops: Iterable[OpEstimate]) -> float:
        return self.share(sum(op.step_seconds for op in ops))

    def nodes(self, op: OpEstimate) -> list[Node]:
        """Its operands, and all that is fused into it."""
        if op not in self._nodes:
            self._nodes[op] = region_of([op.instruction], [op.instruction]).nodes
        return self._nodes[op]

    def ops_holding(self, instructions: Iterable[Instruction]) -> list[OpEstimate]:
        """The ops that they are, or are fused into."""
        found = {}
        for each in instructions:
            while (callers := self.flow.callers(each.computation)) and callers[0].opcode == "fusion":
                each = callers[0]
            found[each] = self.by_instruction.get(each)
        return list(filter(None, found.values()))

    def collectives(self) -> Iterator[tuple[OpEstimate, Transfer]]:
        transfers = ((op, op.cost.transfer) for op in self.estimate.ops)
        return ((op, transfer) for op, transfer in transfers if transfer and transfer.is_network)

    @property
    def scopes(self) -> Scopes:
        """Each op's scope, phase and source, as every report gives them."""
        return self.estimate.scopes

    @cached_property
    def matmuls(self) -> list[tuple[Work, list[OpEstimate]]]:
        """The costliest kinds of matmul, each with its ops: layers repeat, and costing one again is slow."""
        alike: dict[object, list[OpEstimate]] = {}
        for op in filter(is_matmul, self.ops):
            cost = op.cost
            alike.setdefault((cost.matmul_flops, cost.mxu_seconds, cost.hbm_bytes, cost.tiles), []).append(op)
        kinds = sorted(alike.values(), key=lambda ops: -sum(op.step_seconds for op in ops))
        works = ((work_of(ops[0]), ops) for ops in kinds[:_MOST_MATMUL_KINDS])
        return [(work, ops) for work, ops in works if work.matmuls]


def lasting(op: OpEstimate, seconds: float) -> Costs:
    """Each run takes so long, on the TensorCore if it computes, and else as a transfer."""
    cost, seconds = op.cost, max(seconds, 0.0)
    if not cost.core_seconds:
        return sending(op, seconds)
    busy = min(cost.hbm_seconds, seconds)
    moved = cost.hbm_bytes * busy / (cost.hbm_seconds or 1)
    return {op.instruction: replace(cost, seconds=seconds, hbm_seconds=busy, hbm_bytes=moved)}


def scaled(ops: Iterable[OpEstimate], share: float) -> Costs:
    """Each keeps this share of its time."""
    return {op.instruction: lasting(op, op.cost.seconds * share)[op.instruction] for op in ops}


def sending(op: OpEstimate, seconds: float, **changes: Any) -> Costs:
    """Its transfer takes so long. Any matmul that is fused with that stays."""
    cost, old = op.cost, op.cost.transfer
    if not old or not old.seconds:
        return {op.instruction: cost}
    share = min(seconds / old.seconds, 1.0)
    new = replace(
        old, seconds=seconds, hbm_bytes=old.hbm_bytes * share, lead_seconds=old.lead_seconds * share
    )
    new = replace(new, **changes)
    moved = cost.hbm_bytes - old.hbm_bytes + new.hbm_bytes
    changed = replace(cost, seconds=cost.core_seconds or seconds, hbm_bytes=max(moved, 0))
    return {op.instruction: replace(changed, transfer=new)}
