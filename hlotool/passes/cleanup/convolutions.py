"""Turns the convolutions that the TPU compiler makes of matmuls back into dots.

It writes each further dimension of a dot as a spatial one, with a window that says what it is.
"""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.hlo.attributes import WindowDimension, convolution_labels, window

_KEPT_ATTRIBUTES = ("operand_precision", "algorithm", "frontend_attributes")


def as_dot(convolution: Instruction) -> Instruction | None:
    """None for a real convolution."""
    kinds = _kinds(convolution)
    if kinds is None:
        return None
    labels, builder = convolution_labels(convolution), Builder(convolution.computation, like=convolution)
    # One letter for each dimension of the dot: the summed feature is `i`, the result's is `o`.
    lhs, left = _operand(builder, convolution.operands[0], labels.lhs.replace("f", "i"), kinds, "rhs")
    rhs, right = _operand(builder, convolution.operands[1], labels.rhs, kinds, "lhs")
    wanted = [label for label in labels.output.replace("f", "o") if kinds[label] != "summed"]
    batch = [label for label in wanted if kinds[label] == "batch"]
    summed = [label for label in left if kinds[label] == "summed"]
    sizes = dict(zip(left + right, lhs.shape.dims + rhs.shape.dims, strict=True))
    found = batch + [label for label in left + right if kinds[label] in ("lhs", "rhs")]
    value = builder.op(
        "dot",
        lhs,
        rhs,
        shape=Shape(convolution.shape.dtype, tuple(sizes[label] for label in found)),
        lhs_batch_dims=[left.index(label) for label in batch] or None,
        lhs_contracting_dims=[left.index(label) for label in summed],
        rhs_batch_dims=[right.index(label) for label in batch] or None,
        rhs_contracting_dims=[right.index(label) for label in summed],
        **{name: convolution.attr(name) for name in _KEPT_ATTRIBUTES},
    )
    if found != wanted:
        shape = Shape(value.shape.dtype, tuple(sizes[label] for label in wanted))
        value = builder.op("transpose", value, shape=shape, dimensions=[*map(found.index, wanted)])
    return builder.reshape(value, convolution.shape.dims)


def _kinds(convolution: Instruction) -> dict[str, str] | None:
    groups = convolution.integer("feature_group_count", 1), convolution.integer("batch_group_count", 1)
    labels, windows = convolution_labels(convolution), window(convolution)
    if groups != (1, 1) or len(convolution.operands) != 2 or "?" in labels.lhs + labels.rhs + labels.output:
        return None
    lhs, rhs = (operand.shape for operand in convolution.operands)
    if lhs.dynamic or rhs.dynamic:
        return None
    _, _, reversals = (convolution.attr("window") or "").partition("rhs_reversal=")
    flipped = reversals.rstrip("}").partition(" ")[0].split("x") if reversals else ["0"] * len(windows)
    kinds = {"b": "lhs", "o": "rhs", "i": "summed"}
    for label, span, flip in zip(labels.spatial, windows, flipped, strict=True):
        kind = _kind(span, flip == "1", lhs.dims[labels.lhs.index(label)])
        if kind is None or span.size != rhs.dims[labels.rhs.index(label)]:
            return None
        kinds[label] = kind
    return kinds


def _kind(span: WindowDimension, is_flipped: bool, length: int) -> str | None:
    n = span.size
    if span == WindowDimension():
        return "lhs"
    if length == 1 and is_flipped and span == WindowDimension(n, pad_low=n - 1, pad_high=n - 1):
        return "rhs"
    if length == n and not is_flipped and span == WindowDimension(n):
        return "summed"
    if length == n and not is_flipped and span == WindowDimension(n, stride=n - 1, base_dilation=n):
        return "batch"
    return None


def _operand(
    builder: Builder, value: Instruction, labels: str, kinds: dict[str, str], other_side: str
) -> tuple[Instruction, list[str]]:
    """Without the dimensions of size 1 that stand in for the other operand's."""
    kept = [d for d, label in enumerate(labels) if kinds[label] != other_side]
    return builder.reshape(value, [value.shape.dims[d] for d in kept]), [labels[d] for d in kept]
