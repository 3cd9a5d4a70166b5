"""`hlotool.diff`: what changed between two dumps, and what it costs."""

from __future__ import annotations

from typing import Unpack

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.machine.options import ModelOptions, takes
from hlotool.tools.analyze import estimate
from hlotool.tools.analyze.call_names import custom_call_names
from hlotool.tools.diff.identity import identities
from hlotool.tools.diff.matching import match
from hlotool.tools.diff.result import Change, Diff, describe

__all__ = ["Change", "Diff", "diff"]


@takes(ModelOptions)
def diff(
    before: Module | Estimate,
    after: Module | Estimate,
    *,
    as_is: bool = False,
    **options: Unpack[ModelOptions],
) -> Diff:
    """Matches ops by structure and source, never by name.

    A module is estimated with `options`, which are those of `estimate`. An estimate is taken as it is,
    so the two sides can be on different machines.
    """
    with gc_paused():
        old, new = (
            side
            if isinstance(side, Estimate)
            else estimate(side, as_is=as_is, **options_for_side(options, side, other))
            for side, other in ((before, after), (after, before))
        )
        changes = [describe(group) for group in match(identities(old), identities(new))]
    changed = sorted(filter(None, changes), key=lambda change: -abs(change.delta_seconds))
    return Diff(before=old, after=new, changes=tuple(changed), unchanged_ops=len(changes) - len(changed))


def options_for_side(options: ModelOptions, module: Module, other: Module | Estimate) -> ModelOptions:
    """The options for one side. Names differ between dumps, so one that only the other has is left out."""
    own = options.copy()
    if not options.get("chip") and "chip" not in module.hints:
        if isinstance(other, Module):
            own["chip"] = other.hints.get("chip")
        elif not other.machine.chip_is_assumed:
            own["chip"] = other.machine.chip
    if isinstance(other, Module) and (options.get("trip_counts") or options.get("custom_calls")):
        foreign = _names(other) - _names(module)
        trips, costs = options.get("trip_counts") or {}, options.get("custom_calls") or {}
        own["trip_counts"] = {name: n for name, n in trips.items() if name.lstrip("%") not in foreign}
        own["custom_calls"] = {name: cost for name, cost in costs.items() if name.lstrip("%") not in foreign}
    return own


def _names(module: Module) -> set[str]:
    return {loop.name for loop in module.find("while")} | custom_call_names(module)
