"""Turns the convolutions that the TPU compiler makes of matmuls back into dots.

It writes each further dimension of a dot as a spatial one, with a window that gives it its role.
"""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.hlo.attributes import WindowDimension, convolution_labels, window

_KEPT_ATTRIBUTES = ("operand_precision", "algorithm", "frontend_attributes")


def as_dot(convolution: Instruction) -> Instruction | None:
    """None for a real convolution."""
    roles = _roles(convolution)
    if roles is None:
        return None
    labels, builder = convolution_labels(convolution), Builder(convolution.computation, like=convolution)
    # One letter for each dimension of the dot: the summed feature is `i`, the result's is `o`.
    lhs, left = _operand(builder, convolution.operands[0], labels.lhs.replace("f", "i"), roles, "rhs")
    rhs, right = _operand(builder, convolution.operands[1], labels.rhs, roles, "lhs")
    wanted = [label for label in labels.output.replace("f", "o") if roles[label] != "summed"]
    batch = [label for label in wanted if roles[label] == "batch"]
    summed = [label for label in left if roles[label] == "summed"]
    sizes = dict(zip(left + right, lhs.shape.dims + rhs.shape.dims, strict=True))
    found = batch + [label for label in left + right if roles[label] in ("lhs", "rhs")]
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


def _roles(convolution: Instruction) -> dict[str, str] | None:
    groups = convolution.integer("feature_group_count", 1), convolution.integer("batch_group_count", 1)
    labels, windows = convolution_labels(convolution), window(convolution)
    if groups != (1, 1) or len(convolution.operands) != 2 or "?" in labels.lhs + labels.rhs + labels.output:
        return None
    lhs, rhs = (operand.shape for operand in convolution.operands)
    if lhs.dynamic or rhs.dynamic:
        return None
    _, _, reversals = (convolution.attr("window") or "").partition("rhs_reversal=")
    flipped = reversals.rstrip("}").partition(" ")[0].split("x") if reversals else ["0"] * len(windows)
    roles = {"b": "lhs", "o": "rhs", "i": "summed"}
    for label, span, flip in zip(labels.spatial, windows, flipped, strict=True):
        role = _role(span, flip == "1", lhs.dims[labels.lhs.index(label)])
        if role is None or span.size != rhs.dims[labels.rhs.index(label)]:
            return None
        roles[label] = role
    return roles


def _role(span: WindowDimension, is_flipped: bool, length: int) -> str | None:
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
    builder: Builder, value: Instruction, labels: str, roles: dict[str, str], other_side: str
) -> tuple[Instruction, list[str]]:
    """Without the dimensions of size 1 that stand in for the other operand's."""
    kept = [d for d, label in enumerate(labels) if roles[label] != other_side]
    return builder.reshape(value, [value.shape.dims[d] for d in kept]), [labels[d] for d in kept]
