"""Times each remedy before it is given.

The predicted compiler is run again for those that it can be given, as far as a budget allows. For the rest
the timeline is played again with other costs. Each is tried on top of the better ones, so gains add up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

from hlotool.compiler.partitioning import partitioned
from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.timeline import replay
from hlotool.hlo import HloError, Instruction, Module
from hlotool.hlo.stages import is_predicted
from hlotool.tools.analyze import estimate
from hlotool.tools.findings.step import LEAST_SHARE, Costs, Flaw, Rebuild, Step

_LEAST_SECONDS = 1e-6  # about what it takes to start an op
_LEAST_SHARE_OF_HBM = 0.01
_LEAST_SHARE_OF_PEAK = 0.1
_LEAST_BYTES = 1 << 20
_MENDS = 1 / 3  # of a loss

# Work is counted in instructions, not seconds, so that findings are the same on every machine.
_BUDGET = 5_000  # instructions to compile again: about a second
_EFFORT_IF_COMPILED = 0.25  # most are inside fusions, which stay as they are
_EFFORT_OF_PASSES = 6
_WORTH_OVERSPENDING = 0.1  # of the step, once


@dataclass
class Trial:
    flaws: list[Flaw]
    seconds: float = 0.0
    """The gain."""
    size: int = 0
    is_rebuilt: bool = False
    costs: dict[Instruction, OpCost] = field(init=False)

    def __post_init__(self) -> None:
        self.costs = {each: cost for flaw in self.flaws for each, cost in flaw.costs.items()}

    @property
    def is_bound(self) -> bool:
        return self.flaws[0].is_bound and not self.is_rebuilt


class Trials:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._timeline = step.estimate.timeline
        self.changed: dict[Instruction, OpCost] = {}
        """By the remedies that are given so far."""
        self._reported: set[tuple[str, Instruction]] = set()
        self._eased: dict[Instruction, float] = {}  # seconds gained by a remedy that left most of the loss
        self._budget = float(_BUDGET)

    def hoped(self, flaws: Sequence[Flaw]) -> Trial:
        """With about the most that it could gain, which takes no trial to tell."""
        sizes = [flaw.size for flaw in flaws]
        # Ops take turns in scoped VMEM, whereas buffers at the peak are all there at once.
        size = max(sizes) if flaws and flaws[0].kind == "out-of-vmem" else sum(sizes)
        trial = Trial(list(flaws), size=size)
        trial.seconds = self.most_seconds(trial.costs)
        return trial

    def most_seconds(self, costs: Costs) -> float:
        ops = ((self._step.by_instruction[each], cost) for each, cost in costs.items())
        return sum(
            op.runs * (op.cost.core_seconds - cost.core_seconds)
            + op.exposed_seconds * (cost.transfer != op.cost.transfer)
            for op, cost in ops
        )

    def matters(self, trial: Trial) -> bool:
        base = self._step.estimate
        return (
            any(flaw.always for flaw in trial.flaws)
            or trial.seconds >= max(LEAST_SHARE * base.step_seconds, _LEAST_SECONDS)
            or trial.size >= max(_LEAST_SHARE_OF_PEAK * base.peak_hbm_bytes, _LEAST_BYTES)
            or trial.size >= _LEAST_SHARE_OF_HBM * base.machine.hbm_bytes
        )

    def run(self, hopes: Sequence[Trial]) -> Iterator[Trial]:
        """Those that gain enough. Of equals the first is preferred, so a cause stands before its symptom."""
        rebuilds = [(trial, rebuild) for trial in hopes if (rebuild := trial.flaws[0].rebuild)]
        for trial, rebuild in sorted(rebuilds, key=lambda pair: (bool(pair[1].passes), -pair[0].seconds)):
            self._rebuild(trial, rebuild)
        for trial in sorted(
            hopes, key=lambda trial: (trial.is_bound, trial.flaws[0].is_symptom, -trial.seconds)
        ):
            is_untried = trial.is_bound and trial.flaws[0].rebuild
            if not is_untried and self.matters(trial) and (result := self._on_top(trial)):
                yield result

    def _on_top(self, trial: Trial) -> Trial | None:
        fresh = self.hoped([flaw for flaw in trial.flaws if self._is_open(flaw)])
        if len(fresh.flaws) < len(trial.flaws) and (trial.is_rebuilt or not self.matters(fresh)):
            return None
        costs = {
            each: cost
            for each, cost in fresh.costs.items()
            if each not in self.changed or _length(cost) < _length(self.changed[each])
        }
        timeline = replay(self._timeline, self._step.machine, costs)
        replayed = self._timeline.seconds - timeline.seconds
        fresh.seconds = max(replayed - sum(self._eased.get(each, 0.0) for each in costs), 0.0)
        if trial.is_rebuilt:
            # A compiled step that is scheduled again also changes by how our scheduler differs from XLA's.
            is_clean = self.changed.keys().isdisjoint(trial.costs) and not self._step.is_compiled
            fresh.seconds = trial.seconds if is_clean else min(trial.seconds, fresh.seconds)
            fresh.size, fresh.is_rebuilt = trial.size, True
        if not self.matters(fresh):
            return None
        self._reported.update((f.kind, each) for f in fresh.flaws for each in (f.instruction, *f.others))
        if trial.is_rebuilt and trial.flaws[0].is_bound and fresh.seconds < _MENDS * replayed:
            self._eased |= dict.fromkeys(costs, fresh.seconds / len(costs))
        else:
            self._timeline = timeline
            self.changed |= costs
        return fresh

    def _is_open(self, flaw: Flaw) -> bool:
        """An op has one finding of a kind, but a remedy that gains little mustn't hide how much is left."""
        is_left = flaw.is_bound and not flaw.rebuild and flaw.instruction in self._eased
        return is_left or (flaw.kind, flaw.instruction) not in self._reported

    def _rebuild(self, trial: Trial, rebuild: Rebuild) -> None:
        step, base = self._step, self._step.estimate
        if not step.request or step.request.as_is or is_predicted(step.request.module):
            return
        if trial.costs:
            replayed = replay(base.timeline, step.machine, trial.costs)
            trial.seconds = min(base.step_seconds - replayed.seconds, rebuild.most_seconds)
        effort = self._instructions * (_EFFORT_IF_COMPILED if step.is_compiled else 1)
        if rebuild.passes:
            effort = self._instructions * _EFFORT_OF_PASSES
        is_urgent = (
            self._budget > 0 and not rebuild.passes and step.share(trial.seconds) >= _WORTH_OVERSPENDING
        )
        if not self.matters(trial) or (effort > self._budget and not is_urgent):
            return
        self._budget -= effort
        options = step.request.changed(rebuild.options).options
        try:
            if rebuild.passes:
                from hlotool.tools.opt import run_passes

                before, after = run_passes(self._module, rebuild.passes, **options).seconds or (0.0, 0.0)
                trial.seconds, trial.is_rebuilt = before - after, True
                return
            result = estimate(donating(self._module, rebuild), **options)
        except HloError:  # the change doesn't apply to this module or chip
            trial.seconds = trial.size = 0
            trial.is_rebuilt = True
            return
        trial.seconds, trial.is_rebuilt = max(base.step_seconds - result.step_seconds, 0.0), True
        if rebuild.donated:
            trial.size = max(base.peak_hbm_bytes - result.peak_hbm_bytes, 0)
        elif self.matters(trial) and base.fits_hbm and not result.fits_hbm:
            trial.seconds = 0.0

    @cached_property
    def _instructions(self) -> int:
        assert self._step.request
        return sum(len(each.instructions) for each in self._step.request.module.computations)

    @cached_property
    def _module(self) -> Module:
        assert self._step.request
        return partitioned(self._step.request.module)[0]


def donating(module: Module, rebuild: Rebuild) -> Module:
    """The same computations under another header."""
    if not rebuild.donated:
        return module
    pairs = [
        f"{{{','.join(map(str, output))}}}: ({number}, {{{','.join(map(str, inner))}}}, may-alias)"
        for output, (number, *inner) in rebuild.donated.items()
    ]
    present = module.attrs.get("input_output_alias", "{}").strip()[1:-1].strip()
    result = copy(module) if module.is_scheduled else module.copy()
    result.attrs = module.attrs | {
        "input_output_alias": f"{{ {', '.join(filter(None, [present, *pairs]))} }}"
    }
    return result


def _length(cost: OpCost) -> float:
    return cost.core_seconds + (cost.transfer.seconds if cost.transfer else 0)
