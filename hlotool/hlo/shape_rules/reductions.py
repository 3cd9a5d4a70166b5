"""Shapes of reductions and matmuls."""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.hlo import attributes
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape
from hlotool.hlo.shape_rules.table import Mismatch, named_dimensions, one_or_tuple, require, shape_rule, typed


def _reduced(op: Instruction, shapes: Sequence[Shape], dims: tuple[int, ...]) -> Shape:
    require(len(shapes) % 2 == 0, "it needs one initial value for each input")
    require(op.attr("to_apply") is not None, "it needs a reducer, in to_apply")
    return one_or_tuple([Shape(initial.dtype, dims) for initial in shapes[len(shapes) // 2 :]])


@shape_rule("reduce")
def _reduce(op: Instruction, *shapes: Shape) -> Shape:
    over = named_dimensions(op, shapes[0].rank)
    return _reduced(op, shapes, tuple(n for d, n in enumerate(shapes[0].dims) if d not in over))


@shape_rule("reduce-window")
def _reduce_window(op: Instruction, *shapes: Shape) -> Shape:
    window = attributes.window(op)
    require(len(window) == shapes[0].rank, "its window must cover every dimension of its operand")
    return _reduced(op, shapes, tuple(w.output_size(n) for w, n in zip(window, shapes[0].dims, strict=True)))


@shape_rule("dot", "dot-general")
def _dot(op: Instruction, lhs: Shape, rhs: Shape, *scales_or_sparsity: Shape) -> Shape:
    dims = attributes.dot_dimensions(op)
    named = dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting
    require(
        all(len(set(side)) == len(side) and min(side, default=0) >= 0 for side in named),
        "its batch and contracting dimensions must be distinct, and from 0 up",
    )
    batch = [lhs.dims[d] for d in dims.lhs_batch]
    summed = [lhs.dims[d] for d in dims.lhs_contracting], [rhs.dims[d] for d in dims.rhs_contracting]
    if batch != [rhs.dims[d] for d in dims.rhs_batch]:
        raise Mismatch(f"the batch dimensions of {lhs.bare} and {rhs.bare} differ")
    if summed[0] != summed[1] and not scales_or_sparsity and "?" not in lhs.dynamic + rhs.dynamic:
        raise Mismatch(f"it contracts {summed[0]} of {lhs.bare} with {summed[1]} of {rhs.bare}")
    free = [lhs.dims[d] for d in dims.lhs_free] + [rhs.dims[d] for d in dims.rhs_free]
    return typed(op, Shape(lhs.dtype, tuple(batch + free)))


@shape_rule("convolution")
def _convolution(op: Instruction, lhs: Shape, rhs: Shape, *sparsity: Shape) -> Shape:
    if op.attr("sparsity_config"):
        return op.shape
    labels, window = attributes.convolution_labels(op), attributes.window(op)
    spatial = labels.spatial
    wanted = [sorted([*spatial, *letters]) for letters in ("bf", "io", "bf")]
    found = [sorted(side.replace("?", "")) for side in (labels.lhs, labels.rhs, labels.output)]
    ranks = (len(labels.lhs), len(labels.rhs), len(window))
    if found != wanted or ranks != (lhs.rank, rhs.rank, len(spatial)):
        raise Mismatch(f"its dim_labels and window don't describe {lhs.bare} and {rhs.bare}")
    inputs, kernel = (
        dict(zip(labels.lhs, lhs.dims, strict=True)),
        dict(zip(labels.rhs, rhs.dims, strict=True)),
    )
    if inputs["f"] != kernel["i"] * op.integer("feature_group_count", 1):
        raise Mismatch(f"it contracts {inputs['f']} features of {lhs.bare} with {kernel['i']} of {rhs.bare}")
    sizes = {label: w.output_size(inputs[label]) for label, w in zip(spatial, window, strict=True)}
    sizes |= {"b": inputs["b"] // op.integer("batch_group_count", 1), "f": kernel["o"], "?": 1}
    return typed(op, Shape(lhs.dtype, tuple(sizes[label] for label in labels.output)))
