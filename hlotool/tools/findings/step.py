"""What the rules share: the step, its ops' time that no rule has claimed yet, and what a rule reports."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hlotool.costmodel.estimate import Estimate, OpEstimate
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.costmodel.work import Work
from hlotool.hlo import Instruction
from hlotool.tools.analyze.breakdowns.scopes import Scopes, scopes_of
from hlotool.tools.analyze.matmuls import is_matmul, work_of

_NEGLIGIBLE_SHARE = 1e-5
_MOST_MATMUL_KINDS = 64


@dataclass(frozen=True)
class Flaw:
    """One instance of a finding. Those of one kind, remedy and source line become one finding."""

    kind: str
    instruction: Instruction
    title: str
    remedy: str
    seconds: float = 0.0
    size: int = 0
    others: tuple[Instruction, ...] = ()
    """What else the title already speaks for."""
    always: bool = False
    """Reported however little there is to gain."""


class Step:
    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.machine = estimate.machine
        self.core = TensorCore(estimate.machine)
        least = estimate.step_seconds * _NEGLIGIBLE_SHARE
        self.ops = sorted(
            (op for op in estimate.ops if op.step_seconds > least), key=lambda op: -op.step_seconds
        )
        """Those worth a look, costliest first."""
        self._left = {op: op.step_seconds for op in self.ops}

    def claim(self, op: OpEstimate, share: float = 1.0) -> float:
        """The seconds gained by saving this share of an op, once what earlier rules propose is done."""
        left = self._left.get(op, 0.0)
        gain = left * min(max(share, 0.0), 1.0)
        self._left[op] = left - gain
        return gain

    def claim_each_run(self, op: OpEstimate, seconds: float) -> float:
        """Likewise, for making each of its runs so much shorter."""
        return self.claim(op, op.runs * seconds / op.step_seconds) if op.step_seconds else 0.0

    def share(self, seconds: float) -> float:
        return seconds / self.estimate.step_seconds if self.estimate.step_seconds else 0.0

    @property
    def scopes(self) -> Scopes:
        """Each op's scope, phase and source, as every report gives them."""
        return scopes_of(self.estimate)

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
