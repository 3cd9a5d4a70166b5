"""Times a site by itself, as it is or as a ring, in a module that holds nothing else.

Whether the rest of the program would have hidden the collective anyway is for `trials`.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from hlotool.hlo import Builder, Instruction, Shape
from hlotool.passes.decompose.gather import GatherRing
from hlotool.passes.decompose.pieces import operand_cuts, piece_dims, piece_shape
from hlotool.passes.decompose.rings import Route
from hlotool.passes.decompose.scatter import ScatterRing
from hlotool.passes.decompose.sites import RingPlan, Site
from hlotool.rewrite import device_groups, scratch_module
from hlotool.rewrite.base import PassContext


def ring_for(plan: RingPlan, route: Route) -> GatherRing | ScatterRing:
    return GatherRing(plan, route) if plan.site.gathers else ScatterRing(plan, route)


class SiteTimer:
    """Times each distinct site and plan once: a model's layers repeat."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._known: dict[Hashable, float] = {}
        self._bounds: dict[Hashable, float] = {}

    def as_is(self, site: Site) -> float:
        key = _signature(site)
        if key not in self._known:
            twins = _isolate(site)
            self._known[key] = self._context.seconds_once_compiled(twins[site.dots[0]].computation)
        return self._known[key]

    def as_ring(self, plan: RingPlan, route: Route) -> float:
        key = _plan_signature(plan)
        if key not in self._known:
            twins = _isolate(site := plan.site)
            for old, new in ring_for(_moved(plan, twins), route).emit().items():
                old.replace_uses_with(new)
            self._known[key] = self._context.seconds_once_compiled(twins[site.dots[0]].computation)
        return self._known[key]

    def at_least(self, plan: RingPlan, route: Route) -> float:
        """Its matmuls or its transfers, by themselves: near enough a bound, which spares trials."""
        key = _plan_signature(plan)
        if key not in self._bounds:
            self._bounds[key] = self._bound(plan, route)
        return self._bounds[key]

    def _bound(self, plan: RingPlan, route: Route) -> float:
        site, split, cost = plan.site, plan.split, self._context.cost
        builder = Builder(scratch_module(site.dots[0].computation.module).entry)
        step = 0.0
        for dot in site.dots:
            operands = [
                builder.parameter(
                    Shape(_narrowest(x.shape.dtype), tuple(piece_dims(site, split, x.shape, *cuts)))
                )
                for x, *cuts in operand_cuts(site, split, dot)
            ]
            piece = builder.clone(dot, operands, shape=piece_shape(site, split, dot))
            step += split.count * cost.op(piece).seconds
        sent = piece_shape(site, split, site.collectives[0] if site.gathers else site.outputs[0])
        size = sent.with_dtype(_narrowest(sent.dtype) if site.gathers else plan.wire_dtype)
        transfer = cost.collective(
            "collective-permute", size.unpadded_bytes, route.rings[0].pairs(split.directions)
        )
        seconds = step + (site.blocks - 1) * max(step, transfer)
        if (total := site.collectives[0]).opcode == "all-reduce":
            own = total.shape.unpadded_bytes // site.blocks
            seconds += cost.collective("all-gather", own, device_groups(total))
        return seconds


def _narrowest(dtype: str) -> str:
    """The compiler may store and send a matmul's f32 operand as bf16."""
    return "bf16" if dtype == "f32" else dtype


def _members(site: Site) -> list[Instruction]:
    """Operands first. Broadcasts come along, since they cost nothing once fused."""
    work = [*site.collectives, *site.axis] if site.gathers else [*site.axis, *site.collectives]
    return [*(x for x in site.inputs if x.opcode == "broadcast"), *work]


def _signature(site: Site) -> Hashable:
    numbers: dict[Instruction, int] = {}
    return tuple(
        (
            member.opcode,
            member.settings,
            tuple((numbers.setdefault(x, len(numbers)), x.shape) for x in (*member.operands, member)),
            member in site.outputs,
        )
        for member in _members(site)
    )


def _plan_signature(plan: RingPlan) -> Hashable:
    site, split = plan.site, plan.split
    cuts = tuple(site.axis.values()), tuple((split.axis or {}).values()), split.directions
    return _signature(site), cuts, plan.rolled, tuple(map(plan.kept_terms, site.dots))


def _isolate(site: Site) -> dict[Instruction, Instruction]:
    """The twin of each of its instructions, in a new module."""
    module = scratch_module(site.dots[0].computation.module)
    for reducer in site.collectives[0].callees:
        module.clone_computation(reducer)
    builder = Builder(module.entry)
    twins: dict[Instruction, Instruction] = {}
    for member in _members(site):
        for operand in member.operands:
            if operand not in twins:
                twins[operand] = builder.parameter(operand.shape)
        twins[member] = builder.clone(member, [twins[operand] for operand in member.operands])
    results = site.outputs if site.gathers else site.collectives
    module.entry.root = builder.op("tuple", *(twins[result] for result in results))
    return twins


def _moved(plan: RingPlan, twins: dict[Instruction, Instruction]) -> RingPlan:
    site, split = plan.site, plan.split
    moved = Site(
        tuple(twins[collective] for collective in site.collectives),
        {twins[node]: link for node, link in site.axis.items()},
        tuple(twins[output] for output in site.outputs),
        site.blocks,
    )
    if split.axis:
        split = replace(split, axis={twins[node]: link for node, link in split.axis.items()})
    return replace(plan, site=moved, split=split, replicated=frozenset(twins[dot] for dot in plan.replicated))
