"""How far an estimate may be off, and the difference of two. docs/accuracy.md has the method and the data.

An error is a sum of independent terms: one for the chip, one for each kind of work, and two for each distinct
op. Two estimates have the same term where they have the same cause, so in their difference it cancels.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from hlotool.costmodel.network import ALGORITHMS
from hlotool.costmodel.routines import DECOMPOSITIONS
from hlotool.machine.machine import Machine

if TYPE_CHECKING:
    from hlotool.costmodel.estimate import OpEstimate

Errors = Mapping[str, float]
"""Seconds by cause. Nine times in ten, each cause puts the estimate off by less."""

# The logarithm of the factor that holds nine measurements in ten, for a lone op of each kind. They are round
# figures, set by judgement from the benchmarks' errors, and only their sum is checked.
_KINDS = {
    "matmul": 0.15,
    "padded matmul": 0.3,
    "matmul among vector work": 0.3,
    "vector": 0.3,
    "kernel": 0.25,
    "indexing": 0.45,
    "permute": 0.15,
    "collective": 0.3,
    "unmeasured": 0.9,
}
# Of an op's error: what it shares with its kind, with ops that do the same work, and with those that also do
# it the same way. Their squares add up to 1.
_PARTS = (0.5, 0.75, 0.43)
_COMPILER_ERROR = 0.1  # for a module whose fusion and schedule are ours
_FUSION_ERROR = 0.15  # and for its passes through memory, of which XLA may make more or fewer
_SLICES_ERROR = 0.07  # for each doubling. Gemma 3 lost that, and its transfers explain little of it
_SKEW = 0.35  # what the model leaves out is far more often a cost than a saving
_LEAST_DIFFERENCE = 0.01  # of a step: runs vary, and any change moves some of the compiler's other choices
_MOST_TERMS = 64
_PADDED = 2
_WORTH_SAYING = 0.01
_INDEXING = frozenset({"gather", "reverse", "scatter", "sort", "topk"})
_ROUGH = frozenset({"cholesky", "fft", "triangular-solve", *DECOMPOSITIONS})


def errors_of(ops: Sequence[OpEstimate], machine: Machine, seconds: float, is_compiled: bool) -> Errors:
    """The largest terms of the error of a step that takes `seconds`."""
    terms: dict[str, float] = defaultdict(float)
    terms["chip"] = seconds * math.log1p(machine.chip.step_error)
    if not is_compiled:
        passes = (op for op in ops if op.resource in ("hbm", "vpu") and not op.cost.is_kernel)
        terms["compiler"] = _COMPILER_ERROR * seconds
        terms["fusion"] = _FUSION_ERROR * sum(op.step_seconds for op in passes)
    terms["slices"] = seconds * _SLICES_ERROR * math.log2(machine.slices)
    for op in ops:
        cost, exposed = op.cost, op.exposed_seconds
        if cost.core_seconds:
            length = max((size for leaf in op.instruction.shape.leaves() for size in leaf.dims), default=1)
            work = f"{cost.matmul_flops:.3g} {cost.vector_flops:.2g} {length}"
            way = f"{cost.hbm_bytes:.2g} {cost.tiles.vmem_bytes if cost.tiles else cost.vmem_bytes}"
            _add(terms, (_kind_of_work(op, machine), work, way), op.step_seconds - exposed)
        if (transfer := cost.transfer) and exposed:
            work = f"{transfer.kind} {transfer.size_bytes:.3g} {transfer.group_size}"
            _add(terms, (_kind_of_wait(op, machine), work, transfer.driver), exposed)
    largest = sorted(terms.items(), key=lambda term: -term[1])[:_MOST_TERMS]
    return {f"{machine.chip.name} {cause}": error for cause, error in largest if error}


def _add(terms: dict[str, float], causes: tuple[str, str, str], seconds: float) -> None:
    for depth, part in enumerate(_PARTS, 1):
        terms[" ".join(causes[:depth])] += part * _KINDS[causes[0]] * seconds


def likely_range(seconds: float, errors: Errors) -> tuple[float, float]:
    spread = math.hypot(*errors.values()) / seconds if seconds else 0
    return seconds / math.exp(spread * (1 - _SKEW)), seconds * math.exp(spread * (1 + _SKEW))


def difference_error(a: Errors, b: Errors, seconds: float) -> float:
    """How far the difference of two estimates of about `seconds` may be off, either way."""
    apart = math.hypot(*(a.get(cause, 0) - b.get(cause, 0) for cause in {**a, **b}))
    return math.hypot(apart, _LEAST_DIFFERENCE * seconds)


def _routine(op: OpEstimate) -> str:
    return op.instruction.string("custom_call_target") or op.instruction.opcode


def _kind_of_work(op: OpEstimate, machine: Machine) -> str:
    cost, instruction = op.cost, op.instruction
    if cost.unmodelled or _routine(op) in _ROUGH:
        return "unmeasured"
    if cost.is_kernel or instruction.opcode == "ragged-dot":
        return "kernel"
    if cost.matmul_flops:
        is_padded = cost.mxu_seconds > _PADDED * cost.matmul_flops / machine.peak_flops
        if cost.resource == "mxu":
            return "padded matmul" if is_padded else "matmul"
        return "matmul among vector work" if cost.vector_flops else "matmul"
    fused = (inner for callee in instruction.callees for inner in callee.instructions)
    return "indexing" if any(each.opcode in _INDEXING for each in (instruction, *fused)) else "vector"


def _kind_of_wait(op: OpEstimate, machine: Machine) -> str:
    transfer = op.cost.transfer
    assert transfer is not None
    if op.cost.unmodelled or _unmeasured_mechanism(op, machine):
        return "unmeasured"
    if not transfer.is_network:
        return "indexing" if transfer.resource == "sparsecore" else "vector"
    return "permute" if transfer.kind == "collective-permute" else "collective"


def hoped_seconds(ops: Sequence[OpEstimate], machine: Machine) -> float:
    """What we hide behind compute and XLA may not. What XLA has fused is a chain of fusions, not a start."""
    if machine.collectives != "as-compiled":
        return 0.0
    return sum(
        op.runs * op.seconds - op.exposed_seconds
        for op in ops
        if op.cost.transfer and op.cost.transfer.driver == "fused" and op.instruction.opcode != "fusion"
    )


def caveats(ops: Sequence[OpEstimate], machine: Machine, step_seconds: float) -> list[str]:
    """Sentences for the report, on what has no measurement behind it."""
    chip, sentences = machine.chip, []
    if "step" not in chip.measured:
        behind = "only single ops were measured" if chip.measured else "its constants come from other chips"
        sentences.append(f"No measured step checks the model of {chip.name}: {behind}.")
    if machine.slices > 1:
        sentences.append(
            f"Slices are taken never to wait for a slow one. A measured run lost {_SLICES_ERROR:.0%} with "
            "each doubling of them."
        )
    busy: dict[str, float] = defaultdict(float)
    for op in ops:
        if mechanism := _unmeasured_mechanism(op, machine):
            busy[mechanism] += op.runs * op.seconds
    for mechanism, seconds in busy.items():
        if seconds > _WORTH_SAYING * step_seconds:
            sentences.append(f"No measurement stands behind the time of {mechanism}.")
    if (hoped := hoped_seconds(ops, machine)) > _WORTH_SAYING * step_seconds:
        sentences.append(
            f"Collectives are taken to hide behind compute for {hoped / step_seconds:.0%} of the step. "
            f"On {chip.name} XLA overlaps only some, or none without flags: see --collectives blocking."
        )
    rough = [op for op in ops if _routine(op) in _ROUGH]
    if (seconds := sum(op.runs * op.seconds for op in rough)) > _WORTH_SAYING * step_seconds:
        names = ", ".join(sorted(set(map(_routine, rough))))
        sentences.append(
            f"The time of {names} is a rough count, and {seconds / step_seconds:.0%} of the step."
        )
    return sentences


def _unmeasured_mechanism(op: OpEstimate, machine: Machine) -> str | None:
    transfer = op.cost.transfer
    if not transfer or not transfer.is_network:
        return None
    if transfer.driver == "coprocessor":
        return "collectives driven by a co-processor"
    if transfer.resource == "dcn":
        return "transfers between slices"
    if unmeasured := ALGORITHMS[transfer.kind].unmeasured:
        return unmeasured
    return None if "collective" in machine.chip.measured else f"collectives on {machine.chip.name}"
