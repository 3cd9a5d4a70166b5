"""Collectives that give every device a whole array, of which each then keeps a part."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.analysis.asynchronous import done_of
from hlotool.analysis.values import ValueFlow
from hlotool.compiler.whole_reductions import cannot_scatter
from hlotool.costmodel.cost import Transfer
from hlotool.costmodel.estimate import OpEstimate
from hlotool.hlo import opcodes
from hlotool.machine.flags import asynchronous_flag
from hlotool.tools.findings.slicing import VIEWS, Slicing, slicing_of
from hlotool.tools.findings.step import Flaw, Step
from hlotool.units import brief_bytes

_NEGLIGIBLE_SHARE = 1e-4
_LARGE_SHARE_OF_PEAK = 0.05
_LEAST_LARGE_BYTES = 1 << 20
_COMMUTES_WITH_A_SLICE = VIEWS | opcodes.ELEMENTWISE | {"pad", "slice", "concatenate", "broadcast"}
_NEEDS_A_WHOLE_AXIS = ("sort", "fft", "reduce-window", "cholesky", "triangular-solve", "reverse", "scatter")

_SCATTER_THE_SUM = (
    "Constrain the sum itself to the sharding that it ends up with (with_sharding_constraint), use "
    "jax.lax.psum_scatter, or run hlotool opt --passes reduce-scatter."
)


def needless_collectives(step: Step) -> Iterator[Flaw]:
    flow = ValueFlow(step.estimate.module)
    for op in step.estimate.ops:
        transfer = op.cost.transfer
        if not transfer or transfer.kind not in _RULES or op.instruction.opcode == "send":
            continue
        if step.share(op.runs * transfer.seconds) < _NEGLIGIBLE_SHARE:
            continue
        slicing = slicing_of(done_of(op.instruction) or op.instruction, flow)
        if slicing and slicing.kept_bytes < transfer.size_bytes:
            yield from _RULES[transfer.kind](step, op, transfer, slicing)


def _whole_gather(step: Step, op: OpEstimate, transfer: Transfer, slicing: Slicing) -> Iterator[Flaw]:
    whole, shard = transfer.size_bytes, transfer.size_bytes / transfer.group_size
    if cause := next((opcode for opcode in _NEEDS_A_WHOLE_AXIS if opcode in slicing.opcodes), None):
        why = f"since a {cause} runs along the sharded axis"
        remedy = f"Shard an axis that the {cause} doesn't run along, or do it on each shard in jax.shard_map."
    else:
        why = "only to split it again"
        remedy = (
            "Make the shardings on both sides agree, or change one mesh axis at a time with "
            "with_sharding_constraint, which XLA can do by all-to-all."
        )
    result = done_of(op.instruction)
    at_peak = sum(b.bytes for b in step.estimate.memory.buffers if b.instruction in (op.instruction, result))
    needless = 1 - slicing.kept_bytes / whole
    moves = [
        each for each in step.ops if each.instruction in slicing.between and each.instruction.opcode in VIEWS
    ]
    yield Flaw(
        "whole-gather",
        op.instruction,
        f"{op.name} gathers a whole array, {brief_bytes(whole)} for a {brief_bytes(shard)} shard, {why}",
        remedy,
        step.claim_each_run(op, op.exposed_seconds / op.runs) + sum(step.claim(move) for move in moves),
        round(min(at_peak, whole) * needless),
        (slicing.holder,),
        # Hidden today, it still takes the network and memory, and grows with the number of devices.
        always=whole >= max(_LARGE_SHARE_OF_PEAK * step.estimate.peak_hbm_bytes, _LEAST_LARGE_BYTES),
    )


def _sliced_all_reduce(step: Step, op: OpEstimate, transfer: Transfer, slicing: Slicing) -> Iterator[Flaw]:
    if not slicing.opcodes <= _COMMUTES_WITH_A_SLICE:
        return
    # A reduce-scatter is the first of an all-reduce's two passes round the ring.
    saved = min(op.exposed_seconds / op.runs, transfer.seconds / 2)
    yield Flaw(
        "sliced-all-reduce",
        op.instruction,
        f"{op.name} gives every device all {brief_bytes(transfer.size_bytes)} of a sum, of which "
        f"{slicing.holder.name} keeps {brief_bytes(slicing.kept_bytes)}: a reduce-scatter would do",
        _scatter_remedy(step, op),
        step.claim_each_run(op, saved),
        others=(slicing.holder,),
    )


def _scatter_remedy(step: Step, op: OpEstimate) -> str:
    if step.estimate.stage != "compiled" and not cannot_scatter(op.instruction, step.machine):
        return _SCATTER_THE_SUM
    # The compiler sees the slice, so a sharding constraint would tell it nothing new.
    chip = step.machine.chip
    offload = asynchronous_flag("reduce-scatter", "sparsecore", chip)
    flag = f"set {offload}, " if chip.sparsecore_collectives else ""
    return (
        f"The compiler often doesn't join the two over several torus axes: {flag}shard over "
        "one axis, or call jax.lax.psum_scatter for each in turn. Then compile again to check."
    )


_RULES = {"all-gather": _whole_gather, "all-reduce": _sliced_all_reduce}
