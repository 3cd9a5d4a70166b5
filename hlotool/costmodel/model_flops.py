"""The matmul FLOPs that a model needs, however it is run: what MFU counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hlotool.analysis.origins import Origins
from hlotool.analysis.scopes import Scopes, repeats_among
from hlotool.analysis.values import Value
from hlotool.hlo import Instruction, opcodes

if TYPE_CHECKING:
    from hlotool.costmodel.estimate import OpEstimate


def model_flops(ops: Sequence[OpEstimate], scopes: Scopes) -> int:
    """The mean device's, without recomputation, lookups, or the scores that attention's mask throws away."""
    matmuls = [op for op in ops if op.cost.matmul_flops]
    repeats = set(repeats_among([op.instruction for op in matmuls]))
    plain, kernels = 0.0, Counter[str]()
    for op in matmuls:
        if op.instruction in repeats or scopes.is_checkpointed(op.instruction):
            continue
        if _is_lookup(op.instruction, scopes.origins):
            continue
        flops = round(op.runs * op.cost.matmul_flops * op.cost.unmasked / op.cost.imbalance)
        if op.cost.is_kernel:
            kernels[scopes.direction(op.instruction)] += flops
        else:
            plain += flops
    # A matmul's gradient is two more. Flash attention's kernels do more, since they make the scores again.
    if kernels["forward"]:
        kernels["backward"] = min(kernels["backward"], 2 * kernels["forward"])
    return round(plain + kernels.total())


def _is_lookup(instruction: Instruction, origins: Origins) -> bool:
    """An embedding, or its gradient, that is written as a matmul."""
    if instruction.opcode in opcodes.MATMUL:
        return any(origins.is_one_hot(Value(operand)) for operand in instruction.operands[:2])
    inside = (each for callee in instruction.callees for each in callee.find("fusion", *opcodes.MATMUL))
    return any(_is_lookup(each, origins) for each in inside)
