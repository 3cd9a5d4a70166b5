"""Pairs the ops of two dumps, in rounds from the surest likeness to the loosest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from hlotool.tools.diff.identity import Identity, Origin


def _times(each: Identity) -> Hashable:
    """Rounded, since an op's time is a difference between two readings of a clock."""
    return each.op.runs, f"{each.op.step_seconds:.5e}"


def _named(each: Identity) -> Hashable:
    """Its scope, unless that is only an opcode."""
    return each.scope if each.op.instruction.mentions("op_name") or each.line else None


# Ops pair up when a round gives them the same key. A key that holds None pairs nothing.
_ROUNDS: tuple[Callable[[Identity], tuple[Hashable, ...]], ...] = (
    # The same op.
    lambda t: (t.lineage, t.scope, t.line or "", _times(t)),
    lambda t: (t.structure, t.scope, t.line or "", _times(t)),
    # Its line has moved, or its scope has another name.
    lambda t: (t.structure, t.scope, _times(t)),
    lambda t: (t.lineage, _times(t)),
    # It runs more often, or waits longer.
    lambda t: (t.lineage, t.scope, t.line or ""),
    lambda t: (t.structure, _named(t), t.line),
    lambda t: (t.structure, _named(t)),
    lambda t: (t.structure, _times(t)),
    # The same work, in another type, layout or fusion.
    lambda t: (t.family, t.size, t.scope, t.line, t.op.runs),
    lambda t: (t.family, t.size, _named(t), t.op.runs),
    lambda t: (t.family, t.size, t.scope.phase, t.line),
    lambda t: (t.family, t.size, _named(t)),
    lambda t: (t.structure, t.op.runs),
    # The same place in the program, at another size.
    lambda t: (t.family, t.position, t.scope, t.line or ""),
    lambda t: (t.family, t.scope, t.line, t.op.runs),
    lambda t: (t.family, _named(t), t.op.runs),
    lambda t: (t.family, t.scope, t.line),
    # With no source to go by, or none in common.
    lambda t: (t.family, t.size, t.op.runs, None if t.family == "vector op" and t.line else ""),
    lambda t: (t.structure,),
    lambda t: (t.family, t.op.cost.transfer and t.op.cost.transfer.size_bytes),
    lambda t: (t.family, t.position),
)


@dataclass(eq=False)
class Group:
    """Ops that do the same work on the two sides. Several on a side were fused differently on the other."""

    before: list[Identity]
    after: list[Identity]

    @property
    def is_same_op(self) -> bool:
        if len(self.before) != 1 or len(self.after) != 1:
            return False
        return self.before[0].structure == self.after[0].structure


def match(before: list[Identity], after: list[Identity]) -> list[Group]:
    """Each op is in exactly one group."""
    groups: list[Group] = []
    for key in _ROUNDS:
        waiting = _buckets(after, key)
        pairs = [
            Group([old], [new])
            for likeness, olds in _buckets(before, key).items()
            for old, new in zip(olds, waiting.get(likeness, ()), strict=False)
        ]
        paired = {each for pair in pairs for each in (*pair.before, *pair.after)}
        before, after = [t for t in before if t not in paired], [t for t in after if t not in paired]
        groups += pairs
    groups += [Group([old], []) for old in before] + [Group([], [new]) for new in after]
    for origin_key in (lambda origin: origin, lambda origin: replace(origin, line=None)):
        for side, other in (("before", "after"), ("after", "before")):
            groups = _absorb(groups, side, other, origin_key)
    return _join_pieces(_join_pieces(groups, "before", "after"), "after", "before")


def _buckets(
    ops: list[Identity], key: Callable[[Identity], tuple[Hashable, ...]]
) -> dict[Hashable, list[Identity]]:
    """Within a bucket the costliest come first, so that like meets like."""
    buckets: dict[Hashable, list[Identity]] = defaultdict(list)
    for each in sorted(ops, key=lambda t: (-t.op.runs * t.op.cost.seconds, -t.op.step_seconds)):
        if None not in (likeness := key(each)):
            buckets[likeness].append(each)
    return buckets


def _absorb(groups: list[Group], side: str, other: str, key: Callable[[Origin], Origin]) -> list[Group]:
    """Moves each op without a partner to a group whose other side has taken in its work."""

    def origins(group: Group, of: str) -> set[Hashable]:
        return {(key(origin), t.op.runs) for t in getattr(group, of) for origin in t.origins}

    hosts: dict[Hashable, list[Group]] = defaultdict(list)
    for group in reversed(groups):
        if getattr(group, other) and not group.is_same_op:
            for origin in origins(group, other) - origins(group, side):
                hosts[origin].append(group)
    kept = []
    for group in groups:
        lone = None if getattr(group, other) else getattr(group, side)[0]
        if lone and (found := hosts.get((key(lone.origins[0]), lone.op.runs))):
            getattr(found.pop(), side).append(lone)
        else:
            kept.append(group)
    return kept


def _join_pieces(groups: list[Group], side: str, other: str) -> list[Group]:
    """A matmul that was cut up, as around a ring of permutes, takes pieces until its FLOPs are made up."""

    def flops(group: Group, of: str) -> float:
        return float(sum(t.op.runs * t.op.cost.matmul_flops for t in getattr(group, of)))

    wholes: dict[Hashable, list[Group]] = defaultdict(list)
    for group in groups:
        if group.before and group.after and not group.is_same_op:
            whole = getattr(group, other)[0]
            wholes[whole.scope, whole.line].append(group)
    kept = []
    for group in groups:
        if not getattr(group, other) and (work := flops(group, side)):
            piece = getattr(group, side)[0]
            lacking = (
                g for g in wholes[piece.scope, piece.line] if flops(g, side) + work / 2 < flops(g, other)
            )
            if host := next(lacking, None):
                getattr(host, side).extend(getattr(group, side))
                continue
        kept.append(group)
    return kept
