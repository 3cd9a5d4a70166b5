"""Counts what a region does, on any chip: matmuls, vector work, and bytes in and out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from hlotool.costmodel import ragged, routines, vpu
from hlotool.costmodel.custom_calls import BOOKKEEPING, library_matmul, library_vector_work
from hlotool.costmodel.layouts import LANES, has_tiles, stored_bytes
from hlotool.costmodel.mxu import Matmul, matmul_of
from hlotool.costmodel.region import Node, Region
from hlotool.costmodel.vpu import VectorWork
from hlotool.hlo import Shape, opcodes

RULES = vpu.RULES | routines.RULES
# A slice of one of these needs only that part of its operands.
_POSITIONWISE = opcodes.ELEMENTWISE | opcodes.REARRANGES | {"bitcast-convert", "reverse"}
_COMPUTING = (opcodes.ELEMENTWISE | opcodes.MATMUL | {"reduce"}) - {"copy"}
_F16_CONVERSION_OPS = 16  # sign, exponent and mantissa, then subnormals and infinities


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    """Bytes that cross a region's edge, once."""

    size: float
    shape: Shape
    side: str = ""
    """The main matmul's operand that they feed, or "out" if they are written."""


@dataclass(slots=True)
class Work:
    matmuls: list[Matmul] = field(default_factory=list)
    """The largest first."""
    main: Node | None = None
    vector: dict[str, VectorWork] = field(default_factory=dict)
    """By side: work that feeds a matmul's operand is redone whenever that operand is read again."""
    accesses: list[Access] = field(default_factory=list)
    strided_pieces: float = 0
    unmodelled: str | None = None


def count_work(region: Region) -> Work:
    work = Work()
    written = [(node, shape) for node, shape in region.outputs if not _is_carried(node)]
    in_place = {_source(node) for node, _ in written if _source(node).opcode in opcodes.UPDATES}
    for node, _ in written:
        node.demand = 1.0
    for node in reversed(region.nodes):
        if node.demand:
            _demand_operands(node, node in in_place)
    needed = [node for node in region.nodes if node.demand]
    _find_matmuls(needed, work)
    for node in needed:
        if node.opcode == "input" or (
            node.opcode == "get-tuple-element" and node.operands[0].opcode == "input"
        ):
            work.accesses += _reads(node)
        elif node.opcode not in opcodes.MATMUL:
            _count_vector_work(node, work)
    for node, shape in written:
        work.accesses += _writes(_source(node), shape, work, alone=len(needed) <= len(node.operands) + 1)
    if any(node.opcode in _COMPUTING for node in needed):
        count_f16_conversions(work)
    return work


def _is_carried(node: Node) -> bool:
    """A fusion that drives a collective also hands on that collective's buffers, untouched."""
    if node.opcode == "get-tuple-element" or node.target in BOOKKEEPING:
        return not node.operands or _is_carried(node.operands[0])
    return node.opcode == "input" or node.opcode in opcodes.COLLECTIVE


def _source(node: Node) -> Node:
    """Looks through changes of view, to tell whether an update is made in place."""
    while node.opcode in ("bitcast", "reshape") or _only_retiles(node):
        node = node.operands[0]
    return node


def _only_retiles(node: Node) -> bool:
    """Inside a fusion, 7x converts between its tiles in memory and those of its registers."""
    if node.opcode != "copy":
        return False
    source = node.operands[0].shape
    return source.layout != node.shape.layout and source.minor_to_major == node.shape.minor_to_major


def _demand_operands(node: Node, in_place: bool) -> None:
    operands = node.operands
    if node.opcode in opcodes.COLLECTIVE or (
        node.opcode == "get-tuple-element" and operands[0].opcode == "input"
    ):
        return
    if node.opcode in opcodes.SLICES:
        source, operands = operands[0], operands[1:]
        taken = node.demand * node.shape.element_count / max(source.shape.element_count, 1)
        # A gather reads a row again each time that it is asked for.
        total = source.demand + taken
        source.demand = total if node.opcode == "gather" and source.opcode == "input" else min(total, 1.0)
    elif in_place and _source(operands[0]).opcode == "input":
        operands = operands[1:]
    demand = node.demand if node.opcode in _POSITIONWISE else 1.0
    for operand in operands:
        if operand.demand < demand:
            operand.demand = demand


def _find_matmuls(nodes: list[Node], work: Work) -> None:
    found = []
    for node in nodes:
        if node.opcode in opcodes.MATMUL:
            lhs, rhs = (operand.shape for operand in node.operands[:2])
            matmul = matmul_of(node.instruction, lhs, rhs, node.shape)
            if node.opcode == "ragged-dot":
                matmul = ragged.grouped(
                    matmul, node, work.vector.setdefault("", VectorWork()), node.group_ends
                )
            found.append((matmul, node))
        elif node.target and (called := library_matmul(node)):
            found.append((called, node))
    if not found:
        return
    found.sort(key=lambda pair: -pair[0].flops)
    work.matmuls, work.main = [matmul for matmul, _ in found], found[0][1]
    for operand, side in zip(work.main.operands, ("lhs", "rhs"), strict=False):
        operand.sides |= {side}
    for node in reversed(nodes):
        if node.sides:
            for operand in node.operands:
                operand.sides |= node.sides


def _count_vector_work(node: Node, work: Work) -> None:
    rule = RULES.get(node.opcode)
    counted = rule(node) if rule else library_vector_work(node) if node.opcode == "custom-call" else None
    if counted:
        work.vector.setdefault(min(node.sides, default=""), VectorWork()).add(counted, min(node.demand, 1))
    elif node.opcode != "custom-call":
        if node.opcode not in opcodes.COLLECTIVE:
            work.unmodelled = f"there is no rule for the opcode {node.opcode}: only its bytes count"
    elif node.target not in BOOKKEEPING and not library_matmul(node):
        work.unmodelled = f"the custom call {node.target} is opaque: only its bytes count (see --custom-call)"


def count_f16_conversions(work: Work) -> None:
    """A TPU has no f16 arithmetic, and older ones unpack each value to f32, and pack it, by integer ops."""
    for access in work.accesses:
        if access.shape.dtype == "f16":
            side = "" if access.side == "out" else access.side
            work.vector.setdefault(side, VectorWork()).software_ops += _F16_CONVERSION_OPS * access.size / 2


def _reads(node: Node) -> list[Access]:
    """A value that feeds both sides of the matmul is streamed in for each."""
    sides, again = sorted(node.sides) or [""], max(node.demand - 1, 0)
    # Rows that a gather takes again come without the rows that only pad the table.
    return [
        Access(stored_bytes(leaf) * (node.demand - again) + leaf.unpadded_bytes * again, leaf, side)
        for leaf in node.shape.leaves()
        for side in sides
    ]


def _writes(node: Node, shape: Shape, work: Work, *, alone: bool) -> Iterator[Access]:
    is_update = node.opcode in opcodes.UPDATES and _source(node.operands[0]).opcode == "input"
    if not is_update:
        yield Access(stored_bytes(shape), shape, "out")
    elif node.opcode == "scatter":
        size = node.operands[-1].shape.unpadded_bytes
        yield from (Access(size, shape), Access(size, shape, "out"))
    else:
        update = node.operands[1].shape
        size = stored_bytes(update)
        touched = node.shape.with_dims(update.dims).size_bytes if has_tiles(node.shape) else size
        if touched >= 2 * size and update.rank > 1:
            # Fewer rows than a tile: a DMA writes them one by one, a fusion rewrites whole tiles.
            if alone:
                work.strided_pieces += (
                    update.element_count / LANES / update.dims[node.shape.minor_to_major[1]]
                )
            else:
                size = touched
                yield Access(size, shape)
        yield Access(size, shape, "out")
