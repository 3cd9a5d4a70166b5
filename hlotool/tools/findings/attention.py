"""Attention that XLA does as two matmuls and a softmax, with every score going through memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from hlotool.analysis.values import Value
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.kernels.masks import Blocking, Mask
from hlotool.costmodel.kernels.timing import KernelTiming
from hlotool.costmodel.kernels.work import KernelWork, Steps
from hlotool.costmodel.layouts import LANES
from hlotool.hlo import Shape, opcodes
from hlotool.hlo.kernel import Matmul, Work
from hlotool.tools.findings.step import Flaw, Step, scaled
from hlotool.units import brief_bytes

_WIDEST_HEAD = 256
_BLOCKS = (1024, 512, 256, LANES)
_WORTH_A_KERNEL = 0.85  # of the time, at most
# JAX's Splash Attention as it is counted from its body: the matmuls that give scores and that read them,
# the vector ops for each score, and whether two cores share the grid.
_KERNELS = {"forward": [(1, 1, 6, True)], "backward": [(2, 1, 6, False), (2, 2, 8, False)]}


@dataclass(frozen=True)
class _Scores:
    heads: float
    queries: int
    keys: int
    width: int
    is_causal: bool


def plain_attention(step: Step) -> Iterator[Flaw]:
    done: set[OpEstimate] = set()
    for work, (first, *_) in step.matmuls:
        main = work.matmuls[0]
        if (
            first in done
            or not work.main
            or main.k > _WIDEST_HEAD
            or min(main.m, main.n) <= max(main.k, LANES)
        ):
            continue
        ops = _touching(step, work.main.shape)
        if scores := _scores(step, ops, work.main.shape, round(main.k), (main.m, main.n)):
            done.update(ops)
            yield from _flaws(step, ops, scores)


def _touching(step: Step, scores: Shape) -> list[OpEstimate]:
    """Ops that make or read an array of its size, with the same long sides."""
    count = scores.element_count
    return [
        op
        for op in step.ops
        if not op.cost.is_kernel and not (op.cost.transfer and op.cost.transfer.is_network)
        if any(n.shape.element_count == count and _sides(n.shape) == _sides(scores) for n in step.nodes(op))
    ]


def _sides(shape: Shape) -> list[int]:
    return sorted(shape.dims)[-2:]


def _scores(
    step: Step, ops: list[OpEstimate], shape: Shape, width: int, sides: tuple[int, int]
) -> _Scores | None:
    """None unless there is a softmax along one side, and a matmul then sums over that."""
    count = shape.element_count
    nodes = [node for op in ops for node in step.nodes(op)]
    large = [node for node in nodes if node.shape.element_count == count]
    sums = [
        count // node.shape.element_count
        for node in nodes
        if node.opcode == "reduce" and not node.shape.is_tuple and node.operands[0] in large
    ]
    is_read = any(n.opcode in opcodes.MATMUL and any(x in large for x in n.operands) for n in nodes)
    keys = next((length for length in sums if length in shape.dims and length >= LANES), 0)
    if not keys or not is_read or all(node.opcode != "exponential" for node in large):
        return None
    rows = sides[0] * sides[1] // keys  # of all the heads that share keys
    queries = keys if shape.dims.count(keys) > 1 else rows
    if queries * keys == count and queries != keys:
        return None  # with no heads, they are more likely the logits of a narrow model
    masks = [Value(node.instruction.operands[0]) for node in large if node.opcode == "select"]
    origins = step.flow.origins(
        masks, lambda each: each.operands if each.opcode not in opcodes.MATMUL else ()
    )
    is_causal = queries == keys and any(
        each.opcode == "iota" or (each.opcode == "constant" and each.shape.rank > 1) for each, _ in origins
    )
    return _Scores(count / queries / keys, queries, keys, width, is_causal)


def _flaws(step: Step, ops: list[OpEstimate], scores: _Scores) -> Iterator[Flaw]:
    count = scores.heads * scores.queries * scores.keys
    matmuls = Counter[str]()
    for op in ops:
        phase = "backward" if step.scopes.phase(op.instruction) == "backward" else "forward"
        matmuls[phase] += round(op.runs * op.cost.matmul_flops / (2 * count * scores.width))
    runs = {"forward": matmuls["forward"] / 2, "backward": matmuls["backward"] / 4}
    seconds, block = min(
        (sum(runs[phase] * _seconds(step, scores, b, *k) for phase in runs for k in _KERNELS[phase]), b)
        for b in _BLOCKS
    )
    padding = " Pad the sequence to whole blocks, with segment ids." * bool(
        scores.queries % block or scores.keys % block
    )
    share = seconds / sum(op.step_seconds for op in ops)
    buffers = step.estimate.memory.buffers
    held = sum(b.bytes for b in buffers if b.kind == "temporary" and b.shape.element_count == count)
    if 0 < share <= _WORTH_A_KERNEL:
        yield Flaw(
            "plain-attention",
            ops[0].instruction,
            f"Attention writes out its {scores.queries:,} x {scores.keys:,} scores, {brief_bytes(4 * count)} "
            f"in f32, where a kernel is {1 / share:.1f} times as fast",
            "Use Splash Attention (jax.experimental.pallas.ops.tpu.splash_attention) with "
            f"{'a CausalMask' if scores.is_causal else 'a FullMask'} and all its BlockSizes {block}, in "
            f"jax.shard_map if it is sharded.{padding}",
            scaled(ops, share),
            held,
            tuple(op.instruction for op in ops[1:]),
        )


def _seconds(
    step: Step, scores: _Scores, block: int, making: int, reading: int, ops: int, parallel: bool
) -> float:
    blocking = Blocking(scores.queries, scores.keys, block, block)
    steps = scores.heads * blocking.rows * blocking.columns
    active = scores.heads * len(blocking.blocks(Mask())) if scores.is_causal else steps
    matmuls = (
        Matmul(block, scores.width, block, "bf16", "bf16", count=making),
        Matmul(block, block, scores.width, "bf16", "bf16", count=reading),
    )
    work = KernelWork(
        regions=((Work(matmuls, ops * block**2, block**2), active),),
        step_kinds=(Steps(active, True, 1), Steps(steps - active, False, 0)),
        hbm_bytes=(2 * active + 3 * scores.heads * blocking.rows) * block * scores.width * 2,
        parallel=parallel,
    )
    return KernelTiming(work, step.machine).seconds(step.machine.chip)
