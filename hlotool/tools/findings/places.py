"""Where in the user's program to look."""

from __future__ import annotations

import re

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Instruction
from hlotool.hlo.sources import SourceLocation, op_name, source_location

_MOST_STEPS = 3
_USERS_SCOPE = re.compile(r"[\w.]{1,40}")
_JAXS_SCOPES = frozenset(
    {"body", "checkpoint", "closed_call", "cond", "pjit", "rematted_computation", "shard_map", "while"}
)


def source_of(instruction: Instruction) -> SourceLocation | None:
    return source_location(_described(instruction))


def unmodelled_sources(estimate: Estimate) -> dict[str, SourceLocation | None]:
    wanted = {item.name for item in estimate.unmodelled}
    everything = estimate.module.instructions() if wanted else ()
    return {each.name: source_location(each) for each in everything if each.name in wanted}


def scope_of(instruction: Instruction) -> str:
    """The last two of the user's name scopes. Flax writes a method as `layer.method`."""
    path = op_name(_described(instruction)).split("/")[:-1]
    own = [
        part.rpartition(".")[2] for part in path if _USERS_SCOPE.fullmatch(part) and part not in _JAXS_SCOPES
    ]
    return "/".join(dict.fromkeys(own[-2:]))


def _described(instruction: Instruction) -> Instruction:
    """A copy or a collective that the compiler added has no source, so it takes that of a neighbour."""
    if source_location(instruction) or "/" in op_name(instruction):
        return instruction
    before: Instruction | None = instruction
    after: Instruction | None = instruction
    for _ in range(_MOST_STEPS):
        before = before.operands[0] if before and before.operands else None
        after = after.users[0] if after and after.users else None
        for neighbour in (before, after):
            if neighbour and neighbour.opcode not in ("tuple", "while") and "/" in op_name(neighbour):
                return neighbour
    return instruction
