"""Sends independent sums of one kind together, so that they pay the latency once.

Evidence: XLA's `collective_combiner_utils.h` and `all_reduce_key.cc`, with the limits in libtpu's flags. In
compiled steps the largest set is just within 120 MiB, counted before scattering, and no all-gathers combine.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Set

from hlotool.analysis.effects import main_computations, ordered_by_hand
from hlotool.hlo import Computation, Instruction, Module
from hlotool.machine.flags import Switches
from hlotool.rewrite import combine, combining_key
from hlotool.rewrite.base import PassContext


def run(module: Module, context: PassContext) -> list[str]:
    for computation in main_computations(module):
        sums = computation.find("all-reduce", "reduce-scatter")
        pinned = ordered_by_hand(computation) if sums else set()
        alike: dict[Hashable, set[Instruction]] = {}
        for total in sums:
            if total not in pinned:
                alike.setdefault(combining_key(total), set()).add(total)
        # One kind at a time: a combined sum adds dependences, which the next kind must respect.
        for candidates in alike.values():
            if len(candidates) > 1:
                for members in list(_sets(computation, candidates, context.machine.switches)):
                    if len(members) > 1:
                        combine(members)
    return []


def _sets(
    computation: Computation, candidates: Set[Instruction], limits: Switches
) -> Iterator[list[Instruction]]:
    """A set closes at the first candidate that would overflow it, or that needs one of its members."""
    members: list[Instruction] = []
    size = 0
    later: set[Instruction] = set()  # the members, and all that needs them
    for instruction in computation.instructions:
        is_later = not later.isdisjoint(instruction.operands + instruction.control_predecessors)
        own = instruction.operands[0].shape.size_bytes if instruction in candidates else None
        if own is not None and own <= limits.combined_bytes:
            if is_later or size + own > limits.combined_bytes or len(members) >= limits.combined_count:
                yield members
                members, size, later = [], 0, set()
            members.append(instruction)
            size += own
            later.add(instruction)
        elif is_later:
            later.add(instruction)
    yield members
