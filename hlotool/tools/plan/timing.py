"""Times one candidate's program. This runs in a worker, and sends back only figures."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hlotool.analysis.collectives import collectives_in
from hlotool.costmodel.estimate import Estimate, OpEstimate
from hlotool.hlo import HloError, Module
from hlotool.inputs.loading import parse
from hlotool.machine.options import machine_part
from hlotool.tools.analyze import estimate
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.plan.lowering import hlo_text
from hlotool.tools.plan.results import Figures
from hlotool.tools.plan.space import Candidate
from hlotool.xla.program import Program


@dataclass(frozen=True)
class Job:
    """All that a worker needs, here or on another computer: none of the user's code."""

    candidate: Candidate
    program: Program
    stage: str
    options: dict[str, Any]
    wants_text: bool
    partitioner: str = "cpu"
    axis_names: tuple[str, ...] | None = None
    """Of the mesh that a command made for itself. None where the candidate's was given to `build`."""

    @property
    def is_placed(self) -> bool:
        return self.axis_names is None


def run(job: Job) -> tuple[Figures, str | None]:
    text, replicated = hlo_text(job.program, job.stage, machine_part(job.options), job.partitioner)
    module, options = parse(text), dict(job.options)
    if job.is_placed:
        options["mesh"] = tuple(job.candidate.mesh.values())
    unused = _drop_unused(module, options)
    if job.stage == "compiled":
        options["collectives"] = _as_compiled(options["collectives"])
    mesh = (
        job.candidate.mesh
        if job.is_placed
        else dict(zip(job.axis_names or (), job.program.mesh, strict=False))
    )
    figures = _figures(estimate(module, **options), replace(job.candidate, mesh=mesh), replicated)
    return replace(figures, unused_options=unused), text if job.wants_text else None


def _drop_unused(module: Module, options: dict[str, Any]) -> dict[str, str]:
    """Takes out of `options` each loop, custom call or value that only other candidates may have."""
    unused, machine = {}, machine_part(options)
    for keyword in [name for name in options if name not in machine and isinstance(options[name], Mapping)]:
        options[keyword] = dict(options[keyword])
        for name, value in list(options[keyword].items()):
            try:
                alone: dict[str, Any] = {keyword: {name: value}}
                cost_model(module, **machine, **alone)
            except HloError as error:
                unused[f"{keyword} {name}"] = f"{error.message}. {error.hint or ''}".strip()
                del options[keyword][name]
    return unused


def _as_compiled(collectives: str) -> str:
    """The compiler was given the mode as flags, so its schedule stands. No flag asks for a co-processor."""
    return collectives if collectives == "coprocessor" else "as-compiled"


def _figures(result: Estimate, candidate: Candidate, replicated: int) -> Figures:
    waits: dict[str, float] = {}
    for op in result.ops:
        if op.exposed_seconds and (transfer := op.cost.transfer) and transfer.is_network:
            axes = "+".join(_axes_of(op, candidate, result.machine.mesh or ()))
            what = f"{transfer.kind}s on {axes}" if axes else f"{transfer.kind}s"
            if transfer.resource == "dcn":
                what += " between slices"
            waits[what] = waits.get(what, 0) + op.exposed_seconds
    low, high = result.step_seconds_range
    return Figures(
        stage=result.stage,
        step_seconds=result.step_seconds,
        step_seconds_range=(low, high),
        peak_hbm_bytes=result.peak_hbm_bytes,
        peak_hbm_bytes_range=result.peak_hbm_bytes_range,
        matmul_flops=result.matmul_flops,
        mfu=result.mfu,
        breakdown=result.breakdown,
        waits=waits,
        errors=dict(result.errors),
        replicated_arrays=replicated,
        # One of them offers an option of `analyze`. The plan's notes say the same without it.
        assumptions=tuple(note for note in result.assumptions if "--as-is" not in note),
        unmodelled=tuple(
            dict.fromkeys(
                f"{item.name.rstrip('0123456789').rstrip('.')}: {item.reason}" for item in result.unmodelled
            )
        ),
    )


def _axes_of(op: OpEstimate, candidate: Candidate, slice_mesh: tuple[int, ...]) -> list[str]:
    """The mesh axes along which the devices of a collective differ."""
    collectives = collectives_in(op.instruction)
    if not collectives:  # the compiler sends to other slices through the host
        return list(candidate.across_slices)
    whole = op.instruction.computation.module.num_partitions == math.prod(candidate.mesh.values())
    mesh = candidate.mesh if whole else dict(zip(candidate.mesh, slice_mesh, strict=False))
    differing = {
        axis
        for group in collectives[0].groups
        for one, other in itertools.pairwise(group)
        for axis in _differences(one, other, mesh)
    }
    return sorted(differing)


def _differences(one: int, other: int, mesh: Mapping[str, int]) -> Iterator[str]:
    for axis, size in reversed(list(mesh.items())):
        if one % size != other % size:
            yield axis
        one, other = one // size, other // size
