"""What in an estimate has no measurement behind it."""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.network import ALGORITHMS
from hlotool.hlo.sources import op_name
from hlotool.machine.machine import Machine

_WORTH_SAYING = 0.01
_ROUGH_OPCODES = frozenset({"cholesky", "fft", "sort", "topk", "triangular-solve"})


def caveats(ops: Sequence[OpEstimate], machine: Machine, step_seconds: float) -> tuple[list[str], float]:
    """Sentences for the report, and the seconds of the step that rest on no measurement."""
    chip, sentences, doubtful = machine.chip, [], 0.0
    if "step" not in chip.measured:
        behind = "only single ops were measured" if chip.measured else "its constants come from other chips"
        sentences.append(f"No measured step checks the model of {chip.name}: {behind}.")
    exposed: dict[str, float] = {}
    busy: dict[str, float] = {}
    for op in ops:
        if mechanism := _unmeasured_mechanism(op, machine):
            exposed[mechanism] = exposed.get(mechanism, 0) + op.exposed_seconds
            busy[mechanism] = busy.get(mechanism, 0) + op.runs * op.seconds
    for mechanism, seconds in busy.items():
        doubtful += exposed[mechanism]
        if seconds > _WORTH_SAYING * step_seconds:
            sentences.append(f"No measurement stands behind the time of {mechanism}.")
    hoped = sum(op.runs * op.seconds - op.exposed_seconds for op in ops if _overlap_is_ours(op, machine))
    if hoped > _WORTH_SAYING * step_seconds:
        doubtful += hoped
        sentences.append(
            f"Collectives are taken to hide behind compute for {hoped / step_seconds:.0%} of the step. "
            f"On {chip.name} XLA overlaps only some, or none without flags: see --collectives blocking."
        )
    rough = [op for op in ops if op.instruction.opcode in _ROUGH_OPCODES]
    if (seconds := sum(op.runs * op.seconds for op in rough)) > _WORTH_SAYING * step_seconds:
        doubtful += seconds
        names = ", ".join(sorted({op.instruction.opcode for op in rough}))
        sentences.append(
            f"The time of {names} is a rough count, and {seconds / step_seconds:.0%} of the step."
        )
    doubtful += sum(op.runs * op.seconds for op in ops if op.cost.unmodelled)
    return sentences, min(doubtful, step_seconds)


def _overlap_is_ours(op: OpEstimate, machine: Machine) -> bool:
    """A collective that XLA has fused with compute is a chain of fusions, never a start and a done."""
    is_fused = op.cost.transfer is not None and op.cost.transfer.driver == "fused"
    return is_fused and op.instruction.opcode != "fusion" and machine.collectives == "as-compiled"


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
    if "collective" not in machine.chip.measured:
        return f"collectives on {machine.chip.name}"
    if _moves_activations(op):
        return "collectives on activations: no measured step is tensor-parallel"
    return None


def _moves_activations(op: OpEstimate) -> bool:
    """Only tensor parallelism reduces the result of a matmul in the forward pass."""
    assert op.cost.transfer is not None
    if op.cost.transfer.kind not in ("all-reduce", "reduce-scatter"):
        return False
    name = op_name(op.instruction)
    return "transpose(" not in name and name.endswith("dot_general")
