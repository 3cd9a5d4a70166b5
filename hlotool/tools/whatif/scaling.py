"""More slices, each running the same step on a batch of its own."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hlotool.costmodel import recorded
from hlotool.costmodel.network import Network
from hlotool.hlo import HloError, Module
from hlotool.hlo.limits import MAX_DEVICES
from hlotool.hlo.shape import is_float
from hlotool.hlo.sources import op_name
from hlotool.tools.whatif.result import Alternative, refusal
from hlotool.tools.whatif.study import Study
from hlotool.units import brief_bytes, counted

_OPTIMIZER_STATE = re.compile(r"opt_?state|optimi[sz]er|moment|\b(?:mu|nu|exp_avg\w*)\b", re.IGNORECASE)
_ADAM_COPIES = 3  # a weight and its two moments


class Scaling:
    def __init__(self, study: Study, gradient_bytes: int | None) -> None:
        self._study = study
        between = [op for op in study.base.ops if op.cost.transfer and op.cost.transfer.resource == "dcn"]
        self._sends_already = bool(recorded.slice_count(study.module))
        self._spans_slices = bool(between) and not self._sends_already
        self._alone = study.base.step_seconds - sum(op.exposed_seconds for op in between)
        self._is_given = gradient_bytes is not None
        self._gradient_bytes = _weight_bytes(study.module) if gradient_bytes is None else gradient_bytes

    @property
    def assumption(self) -> str:
        start = "Each added slice runs the same step on a batch of its own"
        if self._sends_already:
            return f"{start}, and sends what the dump's slices send."
        if not self._gradient_bytes:
            return f"{start}. No weights seem to be updated, so slices exchange nothing: see --gradient-size."
        basis = (
            "as given" if self._is_given else "the size of the weights that it updates: see --gradient-size"
        )
        return (
            f"{start}. The dump has no reduction between slices, so one is added after the step, overlapping "
            f"nothing: {brief_bytes(self._gradient_bytes)} a device, {basis}."
        )

    def rows(self, counts: Sequence[int]) -> Iterator[Alternative]:
        study, machine = self._study, self._study.machine
        for count in counts:
            if count == machine.slices and (self._sends_already or count == 1):
                continue
            name = counted(count, "slice")
            study.progress(name)
            try:
                seconds = self._seconds(count)
            except HloError as error:
                yield refusal("slices", name, error.message)
                continue
            row = replace(
                study.baseline,
                axis="slices",
                name=name,
                scaling_efficiency=self._alone / seconds if seconds else 1.0,
                retimed=self._sends_already,
                ranked=False,
                needs="a data-parallel mesh axis across slices, and a new compile",
                notes=(f"{count / machine.slices:g}x the batch",),
            )
            yield study.timed(row, seconds, study.base, machine.chips // machine.slices * count)

    def _seconds(self, count: int) -> float:
        machine = self._study.machine
        if self._spans_slices:
            raise HloError("the step's own collectives span its slices: dump it again for another number")
        if count * machine.slice_devices > MAX_DEVICES:
            raise HloError(f"that is more than the {MAX_DEVICES:,} devices that can be modelled")
        if count == 1 or not (self._gradient_bytes or self._sends_already):
            return self._alone
        if self._sends_already:
            return self._study.estimate(slices=count, mesh=machine.mesh).step_seconds
        larger = replace(machine, slices=count, devices=machine.slice_devices * count)
        return self._alone + Network(larger).between_slices("all-reduce", self._gradient_bytes).seconds


def _weight_bytes(module: Module) -> int:
    """One device's share of the weights: the arguments that come back updated, less the optimizer's own."""
    if not _is_training(module):
        return 0
    results = Counter(leaf.bare for leaf in module.entry.root.shape.leaves())
    updated = []
    for parameter in module.entry.parameters:
        for leaf in parameter.shape.leaves():
            if is_float(leaf.dtype) and leaf.dims and results[leaf.bare]:
                results[leaf.bare] -= 1
                updated.append((leaf, op_name(parameter)))
    weights = [leaf for leaf, name in updated if not _OPTIMIZER_STATE.search(name)]
    size = sum(leaf.unpadded_bytes for leaf in weights)
    # Where no name gives the optimizer's state away, Adam shows as three arrays of every shape.
    in_threes = math.gcd(*Counter(leaf.dims for leaf in weights).values()) % _ADAM_COPIES == 0
    is_adam = len(weights) == len(updated) and in_threes and bool(module.find("sqrt"))
    return size // _ADAM_COPIES if is_adam else size


def _is_training(module: Module) -> bool:
    """JAX names the backward pass. A dump without JAX's names gets the benefit of the doubt."""
    named = [op_name(each) for each in module.find("dot", "convolution", "custom-call", "scatter")]
    return not any("jit(" in name for name in named) or any("transpose(" in name for name in named)
