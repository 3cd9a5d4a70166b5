"""Collectives that give every device a whole array, of which each then keeps a part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from hlotool.analysis.asynchronous import done_of
from hlotool.analysis.collectives import collectives_in
from hlotool.compiler.whole_reductions import cannot_scatter
from hlotool.costmodel.cost import Transfer
from hlotool.costmodel.estimate import OpEstimate
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.sources import op_name
from hlotool.machine.flags import asynchronous_flag, flags_to_set
from hlotool.tools.findings.slicing import VIEWS, Slicing, first_readers, is_opaque, slicing_of
from hlotool.tools.findings.step import Flaw, Rebuild, Step, scaled, sending
from hlotool.units import brief_bytes

_NEGLIGIBLE_SHARE = 1e-4
_LARGE_SHARE_OF_PEAK = 0.05
_LEAST_LARGE_BYTES = 1 << 20
_COMMUTES_WITH_A_SLICE = VIEWS | opcodes.ELEMENTWISE | {"pad", "slice", "concatenate", "broadcast"}
# Each with how many of the last axes it runs along. With 0 its attributes say, or it may be any.
_NEEDS_A_WHOLE_AXIS = {"cholesky": 2, "triangular-solve": 2, "fft": 1, "topk": 1, "TopK": 1}
_NEEDS_A_WHOLE_AXIS |= dict.fromkeys(("sort", "reduce-window", "reverse", "scatter"), 0)
_EXPANDED = ("cholesky", "eigh", "fft", "geqrf", "lu", "triangular_solve")

_PARTITION = (
    "Run it on each shard: wrap it in jax.shard_map, or give it a rule with "
    "jax.experimental.custom_partitioning."
)
_AGREE = (
    "only to split it again",
    "Make the shardings on both sides agree, or change one mesh axis at a time with "
    "with_sharding_constraint, which XLA can do by all-to-all.",
)
_SCATTER_THE_SUM = (
    "Constrain the sum itself to the sharding that it ends up with (with_sharding_constraint), or use "
    "jax.lax.psum_scatter."
)


def needless_collectives(step: Step) -> Iterator[Flaw]:
    for op, transfer in step.collectives():
        if op.instruction.opcode == "send" or step.share(op.runs * transfer.seconds) < _NEGLIGIBLE_SHARE:
            continue
        if transfer.kind not in ("all-gather", "all-reduce"):
            continue
        slicing = slicing_of(done_of(op.instruction) or op.instruction, step.flow)
        slicing = slicing if slicing and slicing.kept_bytes < transfer.size_bytes else None
        if transfer.kind == "all-gather":
            yield from _whole_gather(step, op, transfer, slicing)
        elif slicing:
            yield from _sliced_all_reduce(step, op, transfer, slicing)


def _whole_gather(step: Step, op: OpEstimate, transfer: Transfer, slicing: Slicing | None) -> Iterator[Flaw]:
    result = done_of(op.instruction) or op.instruction
    between = slicing.between if slicing else first_readers(result, step.flow)
    why, remedy = _cause(op.instruction, between) or (_AGREE if slicing else ("", ""))
    if not slicing and (remedy != _PARTITION or op_name(op.instruction).endswith("all_gather")):
        return
    whole, shard = transfer.size_bytes, transfer.size_bytes / transfer.group_size
    at_peak = sum(b.bytes for b in step.estimate.memory.buffers if b.instruction in (op.instruction, result))
    on_all = [each for each in step.ops_holding(between) if each.cost.core_seconds]
    moves = [each for each in on_all if each.instruction.opcode in VIEWS]
    moves += step.ops_holding([slicing.holder] if slicing and slicing.holder.opcode != "fusion" else [])
    yield Flaw(
        "whole-gather",
        op.instruction,
        f"{op.name} gathers a whole array, {brief_bytes(whole)} for a {brief_bytes(shard)} shard, {why}",
        remedy if slicing else f"{remedy} Keep its result sharded.",
        {**scaled(on_all, shard / whole), **scaled(moves, 0), **sending(op, 0)},
        round(min(at_peak, whole) * (1 - (slicing.kept_bytes if slicing else shard) / whole)),
        (slicing.holder,) if slicing else (),
        # Hidden today, it still takes the network and memory, and grows with the number of devices.
        always=whole >= max(_LARGE_SHARE_OF_PEAK * step.estimate.peak_hbm_bytes, _LEAST_LARGE_BYTES),
    )


def _cause(holder: Instruction, between: Sequence[Instruction]) -> tuple[str, str] | None:
    """What needs the whole array, and the remedy. The compiler's own expansions keep only JAX's name."""
    gather = collectives_in(holder)[0].instruction
    for each in between:
        name = each.string("custom_call_target") if is_opaque(each) else each.opcode
        if is_opaque(each) and name != "TopK":
            return f"since the custom call {name} has no partitioning rule", _PARTITION
        if name in _NEEDS_A_WHOLE_AXIS:
            if _runs_along(each, gather):
                return f"since the {name} runs along the sharded axis", (
                    f"Shard an axis that the {name} doesn't run along, or do it on each shard in "
                    f"jax.shard_map."
                )
            return f"only because XLA can't partition the {name}", _PARTITION
    primitive = op_name(gather).rpartition("/")[2]
    return (f"since XLA can't partition the {primitive}", _PARTITION) if primitive in _EXPANDED else None


def _runs_along(op: Instruction, gather: Instruction) -> bool:
    """A reshape or a transpose may have come between them."""
    dims, whole = op.operands[0].shape.dims, [*gather.shape.leaves()][-1].dims
    last = len(op.ints("fft_length")) or _NEEDS_A_WHOLE_AXIS.get(op.opcode, 1)
    axes = range(len(dims))[-last:] if last else op.ints("dimensions") or range(len(dims))
    sharded = gather.ints("dimensions")[0]
    if dims != whole and sorted(dims) == sorted(whole):
        return whole[sharded] in (dims[axis] for axis in axes)
    if len(dims) == len(whole) or math.prod(dims) != math.prod(whole):
        return sharded in axes
    stride = math.prod(gather.operands[-1].shape.dims[sharded:])  # from one device's part to the next
    return any(math.prod(dims[axis + 1 :]) <= stride < math.prod(dims[axis:]) for axis in axes)


def _sliced_all_reduce(step: Step, op: OpEstimate, transfer: Transfer, slicing: Slicing) -> Iterator[Flaw]:
    if not slicing.opcodes <= _COMMUTES_WITH_A_SLICE:
        return
    # A reduce-scatter is the first of an all-reduce's two passes round the ring.
    remedy, rebuild = _scatter_remedy(step, op)
    yield Flaw(
        "sliced-all-reduce",
        op.instruction,
        f"{op.name} gives every device all {brief_bytes(transfer.size_bytes)} of a sum, of which "
        f"{slicing.holder.name} keeps {brief_bytes(slicing.kept_bytes)}: a reduce-scatter would do",
        remedy,
        sending(op, transfer.seconds / 2),
        others=(slicing.holder,),
        rebuild=rebuild,
    )


def _scatter_remedy(step: Step, op: OpEstimate) -> tuple[str, Rebuild | None]:
    machine = step.machine
    if not step.is_compiled and not cannot_scatter(op.instruction, machine):
        return _SCATTER_THE_SUM, None
    # The compiler sees the slice, so a sharding constraint would tell it nothing new.
    wanted = machine.chip.sparsecore_collectives and asynchronous_flag(
        "reduce-scatter", "sparsecore", machine.chip
    )
    is_set = machine.offloads("reduce-scatter") and not machine.switches.not_offloaded
    flags = "" if is_set else " ".join(flags_to_set(wanted or "", dict(machine.flags), machine.chip))
    return (
        f"The compiler often doesn't join the two over several torus axes: {flags and f'set {flags}, '}shard "
        "over one axis, or call jax.lax.psum_scatter for each in turn. Then compile again to check."
    ), Rebuild({"flags": flags}) if flags and not step.is_compiled else None
