"""Orders the chunks' collectives, and holds them apart with optimization barriers.

XLA merges collectives of one kind over the same devices whenever neither depends on the other.
So each one's operand passes through a barrier together with the result of the one before:

    r0 = all-reduce(x0)
    r1 = all-reduce(opt-barrier(x1, r0)[0])

Only transfers wait, and they would queue for the same links anyway. The work that makes `x1`
still overlaps `r0`, and the users of `r0` read it directly, so they overlap `r1`.

All-gathers are left free. The TPU compiler merges none (see `compiler.combining`), and a chain would pull
those that a backward pass needs late ahead of all its work.
"""

from __future__ import annotations

from collections.abc import Mapping

from hlotool.hlo import Builder, Computation, Instruction
from hlotool.hlo.groups import Groups
from hlotool.rewrite import device_groups


def stagger(computation: Computation, chunk_of: Mapping[Instruction, int]) -> None:
    """`chunk_of` gives the new collectives, each with the number of its chunk."""
    rounds: dict[Instruction, int] = {}
    for op in computation.instructions:
        earlier = (rounds[other] for other in op.operands + op.control_predecessors)
        rounds[op] = max(earlier, default=0) + (1 if op in chunk_of else 0)
    # A collective depends only on those of earlier rounds, so a chain in this order makes no cycle.
    order = sorted(chunk_of, key=lambda op: (rounds[op], chunk_of[op]))
    # The edits below pull the work that each collective needs to just before it: chunk by chunk.
    computation.reorder([*order, *(op for op in computation.instructions if op not in chunk_of)])
    latest: dict[tuple[str, Groups], Instruction] = {}
    for collective in order:
        kind = collective.opcode, device_groups(collective)
        collective.set_operands(
            _held_until(collective, latest[kind]) if kind in latest else collective.operands
        )
        if collective.opcode != "all-gather":
            latest[kind] = collective


def _held_until(collective: Instruction, previous: Instruction) -> list[Instruction]:
    b = Builder(collective.computation, like=collective)
    arrived = b.element(previous, 0) if previous.shape.is_tuple else previous
    # The others of a ragged one are tables and the buffer that it writes over, which a barrier may copy.
    sent = collective.operands[:1] if collective.opcode == "ragged-all-to-all" else collective.operands
    barrier = b.op("opt-barrier", b.op("tuple", *sent, arrived), name="stagger")
    return [*(b.element(barrier, index) for index in range(len(sent))), *collective.operands[len(sent) :]]
