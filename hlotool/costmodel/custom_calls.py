"""Custom calls that aren't Pallas kernels: those that do nothing, and library routines that we know."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from hlotool.costmodel.mxu import Matmul, dot_matmul, matmul_of
from hlotool.costmodel.region import Node
from hlotool.costmodel.routines import DECOMPOSITIONS, complex_parts, top_k
from hlotool.costmodel.vpu import VectorWork

BOOKKEEPING = frozenset(
    """AllocateBuffer AssumeGatherIndicesInBound AsyncCollectiveDone AsyncCollectiveStart ConcatBitcast
    CreateBuffer GatherScatterIndicesBitpacked LayoutConstraint MoveToDevice MoveToHost Noop Pin
    PrepareAsyncCallDone PrepareAsyncCallStart SPMDFullToShardShape SPMDShardToFullShape Sharding SliceId
    Unpin ZeroCrop annotate_device_placement xla.sdy.FuncResultSharding
    xla.sdy.GlobalToLocalShape xla.sdy.LocalToGlobalShape""".split()  # noqa: SIM905
)

_GEMM = re.compile(r"__cublas\$(?:gemm|lt\$matmul)")
_CONVOLUTION = re.compile(r"__cudnn\$conv(?:BiasActivation)?Forward")

_PARTIAL_REDUCE_OPS = 3  # for each element, in the single pass that libtpu 0.0.42 emits for v5e


@dataclass(frozen=True, kw_only=True)
class CustomCallCost:
    """What the user says that one run of a custom call costs. `seconds` overrides the rest."""

    seconds: float | None = None
    flops: float = 0
    hbm_bytes: float | None = None
    """By default, its operands and results once each."""


def library_matmul(node: Node) -> Matmul | None:
    """The matmul in a call to a GPU library, as dumps from other backends have them."""
    call, target = node.instruction, node.target
    if len(node.operands) < 2:
        return None
    lhs, rhs = node.operands[0].shape, node.operands[1].shape
    try:
        if _CONVOLUTION.match(target):
            return matmul_of(call, lhs, rhs, next(node.shape.leaves()))
        if _GEMM.match(target):
            config = call.backend_config
            numbers = config.get("gemm_backend_config", config)["dot_dimension_numbers"]
            return dot_matmul(lhs, rhs, _dimensions(numbers, "batch"), _dimensions(numbers, "contracting"))
    except (KeyError, TypeError, ValueError, AttributeError):
        pass  # the call is then reported as opaque
    return None


def _dimensions(numbers: dict[str, Any], kind: str) -> list[list[int]]:
    return [[int(d) for d in numbers.get(f"{side}_{kind}_dimensions", ())] for side in ("lhs", "rhs")]


def library_vector_work(node: Node) -> VectorWork | None:
    if node.target in ("X64Combine", "X64SplitHigh", "X64SplitLow"):
        return complex_parts(node)
    if not node.operands or not node.operands[0].shape.dims:
        return None
    target, count = node.target, node.operands[0].shape.element_count
    if target in ("PartialReduce", "ApproxTopK"):
        return VectorWork(count, _PARTIAL_REDUCE_OPS * count)
    if target in DECOMPOSITIONS and node.operands[0].shape.rank > 1:
        return DECOMPOSITIONS[target](node)
    return top_k(node) if target == "TopK" else None
