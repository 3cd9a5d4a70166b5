"""Along which dimensions an instruction can be computed a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.attributes import dot_dimensions


@dataclass(frozen=True)
class Link:
    """Block i of the result, along `result`, needs just block i of each operand, along `operands`.

    An operand with None is needed whole. With no `result`, the blocks are terms of a sum.
    """

    result: int | None
    operands: tuple[int | None, ...]


Axis = dict[Instruction, Link]
"""One dimension, followed through several instructions."""


def link_from(instruction: Instruction, cut: Mapping[Instruction, int], parts: int) -> Link | None:
    """The link that takes those operands which are in `cut` along their dimensions there."""
    known = [(i, cut[operand]) for i, operand in enumerate(instruction.operands) if operand in cut]
    links = _links(instruction, parts)
    return next((link for link in links if all(link.operands[i] == d for i, d in known)), None)


def link_to(instruction: Instruction, dimension: int, parts: int) -> Link | None:
    return next((link for link in _links(instruction, parts) if link.result == dimension), None)


def follow_down(nodes: Iterable[Instruction], start: Mapping[Instruction, int], parts: int) -> Axis | None:
    """The axis through `nodes`, operands first, from the given dimensions of their inputs."""
    axis, cut = {}, dict(start)
    for node in nodes:
        link = link_from(node, cut, parts) if any(operand in cut for operand in node.operands) else None
        if link is None:
            return None
        axis[node] = link
        if link.result is not None:
            cut[node] = link.result
    return axis


def follow_up(tree: Sequence[Instruction], dimension: int, parts: int) -> Axis | None:
    """The axis through `tree`, operands first, that ends in `dimension` of the last."""
    axis = {}
    cut: dict[Instruction, int | None] = {tree[-1]: dimension}
    for node in reversed(tree):
        wanted = cut[node]
        link = None if wanted is None else link_to(node, wanted, parts)
        if link is None:
            return None
        axis[node] = link
        cut.update(zip(node.operands, link.operands, strict=True))
    return axis


def are_apart(a: Axis, b: Axis) -> bool:
    """Whether the two never meet in one dimension, so that both can be cut at once."""
    return not any(
        x is not None and x == y
        for node, link in a.items()
        for x, y in zip((link.result, *link.operands), (b[node].result, *b[node].operands), strict=True)
    )


def _links(instruction: Instruction, parts: int) -> list[Link]:
    rule = _RULES.get(instruction.opcode)
    return rule(instruction, parts) if rule and not instruction.shape.is_tuple else []


def _dot(dot: Instruction, parts: int) -> list[Link]:
    dims = dot_dimensions(dot)
    kept: list[tuple[int | None, int | None]] = [
        *zip(dims.lhs_batch, dims.rhs_batch, strict=True),
        *((d, None) for d in dims.lhs_free),
        *((None, d) for d in dims.rhs_free),
    ]
    summed = zip(dims.lhs_contracting, dims.rhs_contracting, strict=True)
    return [Link(d, sides) for d, sides in enumerate(kept)] + [Link(None, sides) for sides in summed]


def _elementwise(op: Instruction, parts: int) -> list[Link]:
    return [Link(d, tuple(d if x.shape.dims else None for x in op.operands)) for d in range(op.shape.rank)]


def _transpose(op: Instruction, parts: int) -> list[Link]:
    return [Link(d, (source,)) for d, source in enumerate(op.ints("dimensions"))]


def _reshape(op: Instruction, parts: int) -> list[Link]:
    """Two dimensions that start at the same place in row-major order have the same blocks."""
    before, after = op.operands[0].shape.dims, op.shape.dims
    return [
        Link(d, (source,))
        for d, new in enumerate(after)
        for source, old in enumerate(before)
        if math.prod(after[:d]) == math.prod(before[:source])
        and (new % parts == old % parts == 0 or new == old > 1)
    ]


def _slice(op: Instruction, parts: int) -> list[Link]:
    offsets = (None,) * (len(op.operands) - 1)
    sizes = zip(op.shape.dims, op.operands[0].shape.dims, strict=True)
    return [Link(d, (d, *offsets)) for d, (taken, whole) in enumerate(sizes) if taken == whole]


_RULES: dict[str, Callable[[Instruction, int], list[Link]]] = {
    **dict.fromkeys(opcodes.ELEMENTWISE, _elementwise),
    "dot": _dot,
    "dynamic-slice": _slice,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": _transpose,
}
