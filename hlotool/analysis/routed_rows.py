"""How many rows of a worst-case buffer balanced routing fills, under expert parallelism."""

from __future__ import annotations

from collections.abc import Iterable

from hlotool.analysis.arguments import holds_integers
from hlotool.analysis.values import Value, ValueFlow
from hlotool.hlo import Instruction, opcodes

RAGGED_EXCHANGE = "ragged-all-to-all"


def exchanged_rows(exchange: Instruction) -> int:
    """Each device gets as many as it sends, so the smaller of its two buffers is the full one."""
    return min(operand.shape.dims[0] for operand in exchange.operands[:2])


def filled_rows(
    matrices: Iterable[Instruction], sizes: Instruction, rows: int, groups: int, flow: ValueFlow
) -> int:
    """Of the `rows` of a grouped matmul. `sizes` holds the sizes or the offsets of its `groups`.

    Either its rows came by a ragged all-to-all, or it has all tokens and only its own slice of the sizes.
    """

    def with_the_rows(op: Instruction) -> list[Instruction]:
        if _exchange(op):
            return []
        if op.opcode == "pad":  # to whole tiles
            lengths.update(
                old
                for old, new in zip(op.operands[0].shape.dims, op.shape.dims, strict=True)
                if new in lengths
            )
        return [x for x in op.operands if any(s.rank > 1 and lengths & {*s.dims} for s in x.shape.leaves())]

    def with_the_sizes(op: Instruction) -> list[Instruction]:
        return [] if _all_groups(op, groups) else [x for x in op.operands if _is_table(x, rows)]

    lengths = {rows}
    for origin, _ in flow.origins(map(Value, matrices), with_the_rows):
        if (exchange := _exchange(origin)) and exchange.operands[1].shape.dims[0] in lengths:
            return min(exchanged_rows(exchange), rows)
    for origin, _ in flow.origins([Value(sizes)], with_the_sizes):
        if every := _all_groups(origin, groups):
            return rows * groups // every
    return rows


def _exchange(op: Instruction) -> Instruction | None:
    """The ragged all-to-all that it is, starts or wraps."""
    if opcodes.is_async_start(op.opcode) and op.callees:
        op = op.callees[0].root
    return op if op.opcode.removesuffix("-start") == RAGGED_EXCHANGE else None


def _is_table(op: Instruction, rows: int) -> bool:
    return any(holds_integers(leaf) and 1 < leaf.element_count < rows for leaf in op.shape.leaves())


def _all_groups(op: Instruction, own: int) -> int:
    """The number of all devices' groups, if it takes a device's `own` from them. Otherwise 0."""
    if op.opcode != "dynamic-slice" or op.shape.dims[-1:] != (own,):
        return 0
    every = op.operands[0].shape.dims[-1]
    return every if every > own and every % own == 0 else 0
