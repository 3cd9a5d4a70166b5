"""The difference between two estimates, op by op."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hlotool.compiler import TIMED_AS_WRITTEN
from hlotool.costmodel.confidence import difference_error
from hlotool.costmodel.estimate import Estimate, OpEstimate
from hlotool.hlo import opcodes
from hlotool.hlo.sources import SourceLocation
from hlotool.tools.analyze.breakdowns.totals import source_text
from hlotool.tools.diff.identity import Identity, largest_result
from hlotool.tools.diff.matching import Group
from hlotool.units import bytes_text

SCHEMA = 1
_TOTALS = ("step_seconds", "exposed_collective_seconds", "matmul_flops", "hbm_bytes", "peak_hbm_bytes")
_MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Change:
    kind: str
    """One of "added", "removed", "changed", "regrouped" (fused differently) or "retimed" (the same op)."""
    family: str
    """Such as "matmul", "all-gather" or "vector op"."""
    phase: str
    before: tuple[OpEstimate, ...]
    after: tuple[OpEstimate, ...]
    details: tuple[str, ...]
    parts: tuple[tuple[str, float], ...] = field(repr=False)
    """Each op's own family and its part of the delta: a regrouped matmul may have taken in a collective."""

    @property
    def before_seconds(self) -> float:
        return math.fsum(op.step_seconds for op in self.before)

    @property
    def after_seconds(self) -> float:
        return math.fsum(op.step_seconds for op in self.after)

    @property
    def delta_seconds(self) -> float:
        return self.after_seconds - self.before_seconds

    @property
    def source(self) -> SourceLocation | None:
        return next(filter(None, (op.source for op in (*self.after, *self.before))), None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "family": self.family,
            "phase": self.phase,
            "source": next(filter(None, map(source_text, (*self.after, *self.before))), None),
            "before": [op.name for op in self.before],
            "after": [op.name for op in self.after],
            "before_seconds": self.before_seconds,
            "after_seconds": self.after_seconds,
            "delta_seconds": self.delta_seconds,
            "details": list(self.details),
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class Diff:
    """`to_dict()` is the JSON report. The changes' deltas add up to `delta_seconds`."""

    before: Estimate
    after: Estimate
    changes: tuple[Change, ...] = field(repr=False)
    """The largest first, whether gain or loss."""
    unchanged_ops: int

    @property
    def delta_seconds(self) -> float:
        return self.after.step_seconds - self.before.step_seconds

    @property
    def delta_error_seconds(self) -> float:
        """How far the real difference may be from `delta_seconds`, either way."""
        return difference_error(self.before.errors, self.after.errors, self.before.step_seconds)

    @property
    def by_family(self) -> dict[str, float]:
        """The delta by what ops do. A collective's is the time for which it is waited for."""
        deltas: dict[str, float] = {}
        for family, seconds in (part for change in self.changes for part in change.parts):
            deltas[family] = deltas.get(family, 0) + seconds
        return dict(sorted(deltas.items(), key=lambda item: -abs(item[1])))

    @property
    def notes(self) -> tuple[str, ...]:
        """What makes the two sides less than comparable."""
        sides = {"before": self.before, "after": self.after}
        notes = [
            sentence.format(*values)
            for sentence, read in _UNLIKE
            if len(set(values := [read(side) for side in sides.values()])) > 1
        ]
        if any(side.machine.chip_is_assumed for side in sides.values()):
            notes.append(f"Nothing names the chip, so {self.after.chip} is assumed: use --chip.")
        if sum(TIMED_AS_WRITTEN in side.assumptions for side in sides.values()) == 1:
            notes.append(TIMED_AS_WRITTEN)
        for name, side in sides.items():
            if side.unmodelled:
                first, more = side.unmodelled[0], len(side.unmodelled) - 1
                rest = f" and {more} more" if more else ""
                notes.append(f"Not modelled {name}: {first.name}{rest} ({first.reason}).")
        return tuple(notes)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "before": _side(self.before),
            "after": _side(self.after),
            "delta_seconds": self.delta_seconds,
            "delta_error_seconds": self.delta_error_seconds,
            "by_family": self.by_family,
            "changes": [change.to_dict() for change in self.changes],
            "unchanged_ops": self.unchanged_ops,
            "notes": list(self.notes),
        }


_UNLIKE: tuple[tuple[str, Callable[[Estimate], str]], ...] = (
    (
        "The dumps are of different stages, {} and {}: some changes are those between hlotool's own "
        "fusion and schedule and XLA's.",
        lambda side: side.stage,
    ),
    ("The machines differ: {} and {}. All figures are for one device.", lambda side: str(side.machine)),
    ("The scoped VMEM limits differ: {} and {}.", lambda side: bytes_text(side.machine.vmem_limit, 6)),
)


def _side(estimate: Estimate) -> dict[str, Any]:
    return {
        "module": estimate.module.name,
        **{key: getattr(estimate, key) for key in ("chip", "devices", "stage", *_TOTALS)},
        "assumptions": list(estimate.assumptions),
        "unmodelled": [{"name": item.name, "reason": item.reason} for item in estimate.unmodelled],
    }


def describe(group: Group) -> Change | None:
    """None if nothing changed."""
    before, after = group.before, group.after
    if not before or not after:
        kind = "added" if after else "removed"
        details = [f"makes {largest_result((after or before)[0].main_part).bare}"]
    elif group.is_same_op:
        kind, details = "retimed", _timing(before[0].op, after[0].op)
        if not details:
            return None
    elif len(before) == len(after) == 1:
        kind, details = "changed", _contents(before[0], after[0]) + _timing(before[0].op, after[0].op)[:1]
    else:
        kind, details = "regrouped", [f"{len(before)} -> {len(after)} ops", *_aspects(before[0], after[0])]
    main = max((*after, *before), key=lambda each: each.op.step_seconds)
    return Change(
        kind=kind,
        family=main.family,
        phase=main.scope.phase,
        before=tuple(each.op for each in before),
        after=tuple(each.op for each in after),
        details=tuple(details),
        parts=tuple(
            (each.family, sign * each.op.step_seconds)
            for sign, side in ((-1, before), (1, after))
            for each in side
        ),
    )


def _timing(old: OpEstimate, new: OpEstimate) -> list[str]:
    def differ(a: float, b: float) -> bool:
        return not math.isclose(a, b, rel_tol=1e-7, abs_tol=1e-13)

    details = [f"runs {old.runs:,} -> {new.runs:,}"] if old.runs != new.runs else []
    if old.resource != new.resource:
        details.append(f"limited by {old.resource} -> {new.resource}")
    waits = old.exposed_seconds / old.runs, new.exposed_seconds / new.runs
    if differ(*waits):
        details.append(
            "now hidden" if not waits[1] else "more exposed" if waits[1] > waits[0] else "less exposed"
        )
    if differ(old.seconds, new.seconds):
        tiles = [f"{t.m}x{t.n}x{t.k}" for op in (old, new) if (t := op.cost.tiles)]
        if len(set(tiles)) == 2:
            details.append(f"tiles {' -> '.join(tiles)}")
        cause = "" if differ(old.cost.seconds, new.cost.seconds) else ", because of what runs around it"
        details.append(f"a run is {'slower' if new.seconds > old.seconds else 'faster'}{cause}")
    return details


def _aspects(old: Identity, new: Identity) -> list[str]:
    return [f"{what} {a} -> {b}" for what, read in _ASPECTS if (a := read(old)) != (b := read(new))]


def _contents(old: Identity, new: Identity) -> list[str]:
    """How two ops that do the same job differ, the weightiest first."""
    details = _aspects(old, new)
    was, now = largest_result(old.main_part), largest_result(new.main_part)
    result = [f"makes {was.bare} -> {now.bare}"] if was.bare != now.bare else []
    if (was.dtype, was.element_count) != (now.dtype, now.element_count):
        details += result
    for verb, names in (("gains", _steps(new) - _steps(old)), ("loses", _steps(old) - _steps(new))):
        if names:
            details.append(f"{verb} {_some(sorted(names))}")
    return details or result or ["other operands, layouts or attributes"]


def _steps(each: Identity) -> set[str]:
    return {"matmul" if p.opcode in opcodes.MATMUL else opcodes.synchronous(p.opcode) for p in each.parts}


def _some(items: list[str]) -> str:
    return ", ".join([*items[:_MOST_NAMED], "..."] if len(items) > _MOST_NAMED else items)


def _types(each: Identity) -> str:
    shapes = [leaf for operand in each.main_part.operands for leaf in operand.shape.leaves()]
    return _some(sorted({shape.dtype for shape in shapes if shape.rank})) or "scalars"


_ASPECTS: tuple[tuple[str, Callable[[Identity], str]], ...] = (
    ("reads", _types),
    ("driven by", lambda each: each.op.cost.transfer.driver if each.op.cost.transfer else "nothing"),
)
