"""The work of a fusion or kernel whose body a profile lacks, from its shapes, FLOPs and bytes."""

from __future__ import annotations

import math
from itertools import combinations, permutations

from hlotool.costmodel.layouts import stored_bytes
from hlotool.costmodel.mxu import Matmul
from hlotool.costmodel.vpu import VectorWork
from hlotool.costmodel.work import Access, Work, count_f16_conversions
from hlotool.hlo import Instruction, Shape
from hlotool.inputs.events import Counts

_ARRAYS_TRIED = 4
_LONGEST_SHAPE = 6
_LEAST_MATMUL_SHARE = 0.8  # of the FLOPs: the rest is vector work


def fusion_work(fusion: Instruction, counts: Counts) -> Work | None:
    """None for a gather, a scatter or a collective, whose counts don't tell its time."""
    is_matmul = "convolution" in counts.category
    if not counts.bytes_accessed or not (is_matmul or fusion.attr("kind") in ("kLoop", "kInput")):
        return None
    operands, results = _arrays(fusion)
    work, sides, vector_side = Work(), [""] * len(operands), ""
    if is_matmul:
        if not (found := _matmul(operands, results, counts.flops / 2)):
            return None
        matmul, rhs = found
        work.matmuls = [matmul]
        sides = ["lhs" if shape.element_count >= matmul.m * matmul.k / 2 else "" for shape in operands]
        sides[rhs] = "rhs"
        fed = sum(shape.element_count for shape, side in zip(operands, sides, strict=True) if side == "lhs")
        if fed > matmul.batch * matmul.m * matmul.k:  # so the left operand is computed from them
            vector_side = "lhs"
    rest = max(counts.flops - sum(matmul.flops for matmul in work.matmuls), 0)
    shapes = operands + results
    sizes = _within([stored_bytes(shape) for shape in shapes], counts.bytes_accessed)
    work.accesses = list(map(Access, sizes, shapes, sides + ["out"] * len(results)))
    work.vector[vector_side] = VectorWork(flops=rest, ops=rest)
    if counts.flops:
        count_f16_conversions(work)
    return work


def kernel_flops(call: Instruction) -> float:
    """Those of a matmul, if the call has one's shapes: two matrices that share a side, and their product."""
    operands, results = _arrays(call)
    matrices = [shape.dims for shape in operands if shape.rank == 2]
    for lhs, rhs in permutations(matrices[:_ARRAYS_TRIED], 2):
        for m, n in (shape.dims for shape in results if shape.rank == 2):
            if lhs[0] == m and rhs in ((lhs[1], n), (n, lhs[1])):
                return 2 * m * n * lhs[1]
    return 0


def _arrays(instruction: Instruction) -> tuple[list[Shape], list[Shape]]:
    operands = [leaf for operand in instruction.operands for leaf in operand.shape.leaves()]
    return operands, list(instruction.shape.leaves())


def _matmul(operands: list[Shape], results: list[Shape], products: float) -> tuple[Matmul, int] | None:
    """The sides, among the arrays' own, that best explain the products; and the operand on the right."""
    largest = sorted(range(len(operands)), key=lambda i: -operands[i].element_count)[:_ARRAYS_TRIED]
    result_sides = {side for shape in results[:_ARRAYS_TRIED] for side, _ in _as_matrices(shape)}
    candidates = [
        (Matmul(products // (m * n * k), m, n, k, operands[left].dtype, operands[right].dtype), right)
        for left, right in permutations(largest, 2)
        for k, m in _as_matrices(operands[left])
        for same, n in _as_matrices(operands[right])
        if same == k and 0 < m * n * k <= products
    ]

    def merit(candidate: tuple[Matmul, int]) -> tuple[float, ...]:
        matmul = candidate[0]
        explains_flops = matmul.flops >= 2 * products * _LEAST_MATMUL_SHARE
        fits_result = {matmul.m, matmul.n} <= result_sides
        return explains_flops, fits_result, min(matmul.m, matmul.n, matmul.k), -matmul.batch, -matmul.m

    return max(candidates, key=merit, default=None)


def _as_matrices(shape: Shape) -> set[tuple[int, int]]:
    """Each way to take two sides from a shape, leaving any dimensions over for a batch or a slice."""
    dims = sorted((size for size in shape.dims if size > 1), reverse=True)[:_LONGEST_SHAPE]
    found = set()
    for first in _subsets(range(len(dims))):
        for second in _subsets([i for i in range(len(dims)) if i not in first]):
            rows, columns = (math.prod(dims[i] for i in chosen) for chosen in (first, second))
            # A gated layer multiplies the halves of one array with each other first.
            found |= {(rows, columns), (rows // 2, columns)}
    return found


def _subsets(items: range | list[int]) -> list[tuple[int, ...]]:
    return [chosen for count in range(len(items) + 1) for chosen in combinations(items, count)]


def _within(sizes: list[int], total: float) -> list[float]:
    """Where fewer bytes were counted than the arrays hold, the largest are taken to be used in part."""
    left = total
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > left:
            return [min(each, left / (len(sizes) - done)) for each in sizes]
        left -= size
    return list(sizes)
