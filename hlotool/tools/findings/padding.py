"""Shapes that don't fill the tiles of memory or the MXU's array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hlotool.costmodel import layouts
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.mxu import speedup
from hlotool.costmodel.pipeline import overlapped
from hlotool.hlo import Instruction, Shape
from hlotool.hlo.shape import round_up
from hlotool.tools.findings.step import Flaw, Step
from hlotool.units import brief_bytes

_PADDED = 1.25  # stored bytes for each byte of data
_LEAST_WASTE = 1 << 16
_SHAPES_NAMED = 3
_FULL_ENOUGH = 0.8
# Heads of 128 half fill an array of 256. Nearly every model has them, so it tells nobody anything.
_FULL_ENOUGH_FOR_A_KERNEL = 0.4
_WIDER_GROUPS = (
    "Each product is of a matrix and a vector, as in a depthwise convolution or in decoding: only fewer and "
    "wider groups, or more queries for each key, fill the MXU."
)


@dataclass
class _Waste:
    """What the padding of one shape costs, over all the arrays that have it."""

    shape: Shape
    stored: int
    instructions: dict[Instruction, None]
    seconds: float = 0.0
    size: int = 0


def in_memory(step: Step) -> Iterator[Flaw]:
    wastes: dict[Shape, _Waste] = {}

    def waste(shape: Shape, stored: int, maker: Instruction) -> _Waste:
        found = wastes.setdefault(shape, _Waste(shape, stored, {}))
        found.instructions[maker] = None
        return found

    for buffer in step.estimate.memory.buffers:
        if _is_padded(buffer.shape, buffer.bytes):
            waste(buffer.shape, buffer.bytes, buffer.instruction).size += buffer.bytes - buffer.unpadded_bytes
    for op in step.ops:
        if op.resource == "hbm" and not op.cost.is_kernel:
            for shape, maker, seconds in _padded_traffic(step, op):
                waste(shape, layouts.stored_bytes(shape), maker).seconds += seconds
    if not wastes:
        return
    peak = max(step.estimate.peak_hbm_bytes, 1)
    worst = sorted(wastes.values(), key=lambda w: -max(step.share(w.seconds), w.size / peak))
    makers = list(dict.fromkeys(maker for each in worst for maker in each.instructions))
    named = "; ".join(
        f"{next(iter(w.instructions)).name}, {w.shape.bare}, "
        f"takes {brief_bytes(w.stored)} for {brief_bytes(w.shape.unpadded_bytes)} of data"
        for w in worst[:_SHAPES_NAMED]
    )
    yield Flaw(
        "padding",
        makers[0],
        f"Padding: {named}",
        _memory_remedy(worst[0].shape),
        sum(each.seconds for each in worst),
        sum(each.size for each in worst),
        tuple(makers[1:]),
    )


def _is_padded(shape: Shape, stored: int) -> bool:
    return stored >= max(_PADDED * shape.unpadded_bytes, shape.unpadded_bytes + _LEAST_WASTE)


def _padded_traffic(step: Step, op: OpEstimate) -> Iterator[tuple[Shape, Instruction, float]]:
    """Each padded array that an op reads or writes whole, with the time that its padding takes to move."""
    cost = op.cost
    padded = [
        (leaf, maker, stored - leaf.unpadded_bytes)
        for maker in (op.instruction, *op.instruction.operands)
        if len(maker.shape.elements) <= len(op.instruction.shape.elements)
        for leaf in maker.shape.leaves()
        if leaf.memory_space == layouts.HBM
        if _is_padded(leaf, stored := layouts.stored_bytes(leaf)) and stored <= cost.hbm_bytes
    ]
    if wasted := sum(size for _, _, size in padded):
        share = min(wasted / cost.hbm_bytes, 1 - cost.mxu_seconds / cost.seconds)
        gain = step.claim_each_run(op, share * min(cost.hbm_seconds, op.seconds))
        yield from ((leaf, maker, gain * size / wasted) for leaf, maker, size in padded)


def _memory_remedy(shape: Shape) -> str:
    tiles = shape.layout.tiles if shape.layout else ()
    sides = reversed(tiles[0]) if tiles else (layouts.LANES, layouts.SUBLANES)
    pads = [(shape.dims[d], side) for d, side in zip(shape.minor_to_major, sides, strict=False) if side > 0]
    size, side = max(pads, key=lambda pad: round_up(*pad) / pad[0], default=(1, 1))
    return (
        f"A dimension of {size} is padded to {round_up(size, side)}: merge it with a neighbour, or "
        "transpose so that the last two dimensions are multiples of 8 and 128."
    )


def in_matmuls(step: Step) -> Iterator[Flaw]:
    side = step.machine.chip.mxu_side
    remedy = (
        f"Make its sizes on each device multiples of {side}, or join it with matmuls that share an operand."
    )
    for work, ops in step.matmuls:
        main, cost = work.matmuls[0], ops[0].cost
        filled = _unpadded_seconds(step, cost.matmul_flops) / speedup(main, step.machine) / cost.mxu_seconds
        if filled >= _FULL_ENOUGH or cost.resource != "mxu":
            continue
        # Whatever is next in line then bounds it.
        saved = cost.mxu_seconds - max(cost.mxu_seconds * filled, cost.hbm_seconds, cost.vpu_seconds)
        shape = f"{main.m} x {math.ceil(main.k)} by {math.ceil(main.k)} x {main.n}"
        is_depthwise = main.batch > 1 and min(main.m, main.n) == 1
        times = f", {round(main.batch):,} times" if main.batch > 1 else ""
        for op in ops:
            title = (
                f"{op.name} multiplies {shape}{times}, which fills {filled:.0%} of the {side} x {side} MXU"
            )
            yield Flaw(
                "padding",
                op.instruction,
                title,
                _WIDER_GROUPS if is_depthwise else remedy,
                step.claim_each_run(op, saved),
            )


def in_kernels(step: Step) -> Iterator[Flaw]:
    chip = step.machine.chip
    remedy = (
        f"Make the sides of its matmuls multiples of {chip.mxu_side}. In attention one is the size of a "
        "head, which only a change to the model mends."
    )
    for op in step.ops:
        cost = op.cost
        if not cost.is_kernel or not cost.matmul_flops or cost.resource != "mxu":
            continue
        unpadded = _unpadded_seconds(step, cost.matmul_flops)
        if (filled := unpadded / cost.mxu_seconds) < _FULL_ENOUGH_FOR_A_KERNEL:
            now, then = (
                max(overlapped(mxu, cost.vpu_seconds, chip.kernel_overlap_loss), cost.hbm_seconds)
                for mxu in (cost.mxu_seconds, unpadded)
            )
            title = f"The matmuls of the kernel {op.name} fill {filled:.0%} of the MXU"
            yield Flaw("padding", op.instruction, title, remedy, step.claim_each_run(op, now - then))


def _unpadded_seconds(step: Step, flops: float) -> float:
    chip = step.machine.chip
    return flops / (chip.peak_bf16_flops / chip.cores * step.machine.compute_cores * chip.mxu_efficiency)
