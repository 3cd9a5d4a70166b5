"""Shapes that don't fill the tiles of memory or the MXU's array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from hlotool.costmodel import layouts
from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.mxu import Matmul, speedup
from hlotool.costmodel.pipeline import overlapped
from hlotool.costmodel.work import Work
from hlotool.hlo import Instruction, Shape
from hlotool.hlo.shape import round_up
from hlotool.hlo.sources import op_name
from hlotool.tools.findings.step import Flaw, Step, lasting
from hlotool.units import brief_bytes

_PADDED = 1.25  # stored bytes for each byte of data
_LEAST_WASTE = 1 << 16
_SHAPES_NAMED = 3
_FULL_ENOUGH = 0.8
# Heads of 128 half fill an array of 256. Nearly every model has them, so it tells nobody anything.
_FULL_ENOUGH_FOR_A_KERNEL = 0.4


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
    costs: dict[Instruction, OpCost] = {}
    for op in step.ops:
        if op.resource == "hbm" and not op.cost.is_kernel and (padded := list(_padded_traffic(op))):
            costs |= lasting(op, op.cost.seconds - sum(seconds for _, _, seconds in padded))
            for shape, maker, seconds in padded:
                waste(shape, layouts.stored_bytes(shape), maker).seconds += op.runs * seconds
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
        _repacking(worst[0].shape),
        costs,
        sum(each.size for each in worst),
        tuple(makers[1:]),
    )


def _is_padded(shape: Shape, stored: int) -> bool:
    return stored >= max(_PADDED * shape.unpadded_bytes, shape.unpadded_bytes + _LEAST_WASTE)


def _padded_traffic(op: OpEstimate) -> Iterator[tuple[Shape, Instruction, float]]:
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
        gain = share * min(cost.hbm_seconds, cost.seconds)
        yield from ((leaf, maker, gain * size / wasted) for leaf, maker, size in padded)


def _repacking(shape: Shape) -> str:
    """Names the dimension that grows most."""
    if shape.layout and shape.layout.tiles:
        sizes = [shape.dims[d] for d in shape.minor_to_major]
        pads = [pad for pad in zip(sizes, reversed(shape.layout.tiles[0]), strict=False) if pad[1] > 0]
    else:  # it is counted in the best layout that it could have
        pairs = permutations(shape.dims if shape.rank > 1 else (*shape.dims, 1, 1), 2)
        width, height = min(pairs, key=lambda pair: layouts.padding(pair[0], pair[1], shape.dtype))
        pads = [(width, layouts.LANES), (height, layouts.tile_rows(height, shape.dtype))]
    size, side = max(pads, key=lambda pad: round_up(*pad) / pad[0], default=(1, 1))
    return (
        f"A dimension of {size} is padded to {round_up(size, side)}: merge it with a neighbour, or "
        "store the array so that its last two dimensions are multiples of 8 and 128."
    )


def in_matmuls(step: Step) -> Iterator[Flaw]:
    side = step.machine.chip.mxu_side
    for work, ops in step.matmuls:
        main, cost = work.matmuls[0], ops[0].cost
        filled = _unpadded_seconds(step, cost.matmul_flops) / speedup(main, step.machine) / cost.mxu_seconds
        if filled >= _FULL_ENOUGH or cost.resource != "mxu":
            continue
        # Whatever is next in line then bounds it.
        saved = cost.mxu_seconds - max(cost.mxu_seconds * filled, cost.hbm_seconds, cost.vpu_seconds)
        shape = f"{main.m} x {math.ceil(main.k)} by {math.ceil(main.k)} x {main.n}"
        times = f", {round(main.batch):,} times" if main.batch > 1 else ""
        remedy, is_bound = _matmul_remedy(work, main, side)
        for op in ops:
            title = (
                f"{op.name} multiplies {shape}{times}, which fills {filled:.0%} of the {side} x {side} MXU"
            )
            costs = lasting(op, op.cost.seconds - saved)
            yield Flaw("padding", op.instruction, title, remedy, costs, is_bound=is_bound)


def _matmul_remedy(work: Work, main: Matmul, side: int) -> tuple[str, bool]:
    """With whether its gain is only a bound. The compiler makes a convolution of every dot."""
    sizes, op = (main.m, math.ceil(main.k), main.n), work.main and work.main.instruction
    is_einsum = not op or op.opcode != "convolution" or op_name(op).endswith("dot_general")
    if is_einsum and sizes.count(1) >= 2:
        return (
            "This einsum only scales or sums elementwise, as a norm does: write it with * and jnp.sum, "
            "which need no MXU."
        ), False
    if main.batch > 1 and min(main.m, main.n) == 1:
        if is_einsum:
            return (
                "Each product is of a matrix and a vector: only more queries for each key fill the MXU.",
                True,
            )
        return "In a depthwise convolution only fewer and wider groups fill the MXU.", True
    short = max(sizes, key=lambda size: round_up(size, side) / size)
    return (
        f"A side of {short} takes as long as one of {round_up(short, side)}: shard another dimension, join "
        "it with matmuls that share an operand, or widen the model for free."
    ), True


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
            costs = lasting(op, cost.seconds - now + then)
            yield Flaw("padding", op.instruction, title, remedy, costs, is_bound=True)


def _unpadded_seconds(step: Step, flops: float) -> float:
    chip = step.machine.chip
    return flops / (chip.peak_bf16_flops / chip.cores * step.machine.compute_cores * chip.mxu_efficiency)
