"""Chooses the plan for a collective."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from hlotool.analysis.replication import Replication
from hlotool.hlo import Instruction
from hlotool.hlo.groups import Groups
from hlotool.machine.torus import Torus
from hlotool.passes.decompose.alone import SiteTimer
from hlotool.passes.decompose.axes import Link
from hlotool.passes.decompose.neighbours import shortest_ring
from hlotool.passes.decompose.options import Choices
from hlotool.passes.decompose.rings import Ring, Route, form_a_grid
from hlotool.passes.decompose.sites import RingPlan, Site
from hlotool.rewrite import device_groups
from hlotool.rewrite.base import PassContext

_LEAST_SHARE_HIDDEN = 0.1  # of a collective's time. Less only reflects how the smaller matmuls happen to tile
_SHARE_IN_COMMON = 0.5  # of what a bound leaves out, such as adding up, that any plan for the site pays too
_WORTH_THE_COMPLEXITY = 1.001  # how much slower than the fastest an earlier, simpler plan may be


@dataclass(frozen=True)
class Choice:
    plan: RingPlan
    route: Route
    seconds_before: float
    seconds_after: float
    """Only a lower bound, where that already shows that it doesn't pay."""
    pays: bool

    @property
    def gain(self) -> float:
        """For the site alone."""
        return self.seconds_before - self.seconds_after


class Planner:
    def __init__(self, context: PassContext, choices: Choices, replication: Replication) -> None:
        self._replication, self._context = replication, context
        self._torus, self._choices, self._timer = Torus(context.machine), choices, SiteTimer(context)
        self._rings: dict[Groups, Ring] = {}

    def best(self, sites: Iterable[Site], gathered: Container[tuple[Instruction, Link]] = ()) -> Choice:
        """Among ways to rewrite the same collectives.

        If it can, it cuts no matmul along a dimension that another collective has `gathered`: the
        pieces could not start on that one's first shard.
        """
        plans = [plan for site in sites for plan in self._plans(site)]
        sparing = [plan for plan in plans if not any(cut in gathered for cut in _new_cuts(plan))]
        route = self._route(plans[0].site)
        site = plans[0].site
        before = self._timer.as_is(site)
        bar = before - _LEAST_SHARE_HIDDEN * sum(self._context.cost.op(c).seconds for c in site.collectives)
        bounds = {plan: self._timer.at_least(plan, route) for plan in sparing or plans}
        seconds: dict[RingPlan, float] = {}
        for plan in sorted(bounds, key=bounds.__getitem__):
            left_out = min((timed - bounds[other] for other, timed in seconds.items()), default=0.0)
            hope = bounds[plan] + _SHARE_IN_COMMON * max(left_out, 0.0)
            if hope < min([*seconds.values(), math.inf if self._context.force else bar]):
                seconds[plan] = self._timer.as_ring(plan, route)
        seconds = seconds or bounds
        good_enough = min(seconds.values()) * _WORTH_THE_COMPLEXITY
        best = next(plan for plan in bounds if seconds.get(plan, math.inf) <= good_enough)
        return Choice(best, route, before, seconds[best], pays=seconds[best] < bar)

    def _plans(self, site: Site) -> list[RingPlan]:
        # A reduction's sums are each finished on one device, and integers add up alike in any order.
        dots = [dot for dot in site.dots if site.gathers and dot.shape.dtype[0] not in "su"]
        groups = tuple(group for collective in site.collectives for group in device_groups(collective))
        replicated = frozenset(dot for dot in dots if self._replication.is_repeated(dot, groups))
        return [replace(plan, replicated=replicated) for plan in self._choices.plans(site)]

    def _route(self, site: Site) -> Route:
        rings = [self._ring(device_groups(collective)) for collective in site.collectives]
        first, last = rings[0], rings[-1]
        if set(first.groups) == set(last.groups):
            return Route((first,) * len(rings))
        if form_a_grid(first.orders, last.orders):
            return Route((first, last))
        return Route(tuple(Ring(ring.groups, ring.groups) for ring in rings))

    def _ring(self, groups: Groups) -> Ring:
        if groups not in self._rings:
            self._rings[groups] = shortest_ring(groups, self._torus)
        return self._rings[groups]


def _new_cuts(plan: RingPlan) -> list[tuple[Instruction, Link]]:
    return [*(plan.split.axis or {}).items(), *(() if plan.site.gathers else plan.site.axis.items())]
