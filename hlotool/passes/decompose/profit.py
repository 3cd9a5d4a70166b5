"""What a site takes alone, as it is and under each plan.

This is arithmetic on the cost model's figures for one step, which is quick enough to rank every
plan. Whether the rest of the program would have hidden the collective anyway is for `trials`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from hlotool.hlo import Builder, Instruction, Module, Shape
from hlotool.hlo.groups import Groups, device_groups
from hlotool.passes.decompose.pieces import operand_cuts, piece_dims, piece_shape
from hlotool.passes.decompose.rings import Route
from hlotool.passes.decompose.sites import Plan, Site
from hlotool.passes.sums import sum_dtype

if TYPE_CHECKING:
    from hlotool.costmodel.model import CostModel

_DOT_ATTRIBUTES = (
    "lhs_batch_dims",
    "lhs_contracting_dims",
    "rhs_batch_dims",
    "rhs_contracting_dims",
    "operand_precision",
    "algorithm",
)


class Profit:
    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._known: dict[Hashable, float] = {}

    def seconds_as_is(self, site: Site) -> float:
        matmuls = sum(
            self._matmul(dot, [x.shape for x in dot.operands], dot.shape, None) for dot in site.dots
        )
        return matmuls + sum(
            self._cost.collective(c.opcode, c.operands[0].shape.unpadded_bytes, device_groups(c))
            for c in site.collectives
        )

    def seconds(self, plan: Plan, route: Route) -> float:
        return self._gather(plan, route) if plan.site.gathers else self._scatter(plan, route)

    def _gather(self, plan: Plan, route: Route) -> float:
        site, lanes = plan.site, plan.lanes
        blocks = [piece_shape(site, lanes, gather) for gather in site.collectives]
        sums = {dot: sum_dtype(dot.shape.dtype) for dot in site.dots if site.dimension(dot) is None}
        work = lanes.count * sum(self._partial_matmul(plan, dot, sums.get(dot)) for dot in site.dots)
        transfers = [self._transfer(plan, route, side, block) for side, block in enumerate(blocks)]
        # Rings along different axes of a mesh have links of their own.
        transfer = max(transfers) if route.is_skewed else sum(transfers)
        skew = max(
            self._permute(b.unpadded_bytes * lanes.count, route.skew(s, 0)[0]) for s, b in enumerate(blocks)
        )
        # Outputs are cleared and then written, and lanes are copied out of the shard.
        copies = sum(self._copy(output.shape) for output in site.outputs if output not in site.dots)
        copies += sum(self._copy(dot.shape) / 2 for dot in site.dots if dot in site.outputs)
        copies += sum(plan.kept_terms(dot) * self._copy(dot.shape.with_dtype(sums[dot])) for dot in sums)
        if lanes.count > 1:
            copies += sum(self._copy(gather.operands[0].shape) for gather in site.collectives)
        return skew + copies + work + (site.blocks - 1) * max(work, transfer)

    def _scatter(self, plan: Plan, route: Route) -> float:
        site, lanes, (reduction,) = plan.site, plan.lanes, plan.site.collectives
        block = Shape(plan.wire_dtype, piece_shape(site, lanes, site.outputs[0]).dims)
        work = lanes.count * sum(self._partial_matmul(plan, dot, None) for dot in site.dots)
        adding = lanes.count * 1.5 * self._copy(block)  # two reads and a write
        step = max(work, self._transfer(plan, route, 0, block)) + adding
        seconds = work + (site.blocks - 1) * step + (lanes.count > 1) * lanes.count * self._copy(block)
        if reduction.opcode == "all-reduce":
            own = reduction.shape.unpadded_bytes // site.blocks
            seconds += self._cost.collective("all-gather", own, device_groups(reduction))
        return seconds

    def _transfer(self, plan: Plan, route: Route, side: int, block: Shape) -> float:
        """One step's permutes. They are costed as one, so that directions which share links contend."""
        return self._permute(block.unpadded_bytes, route.rings[side].pairs(plan.lanes.directions))

    def _permute(self, size: int, pairs: Groups) -> float:
        return self._cost.collective("collective-permute", size, pairs) if pairs else 0.0

    def _partial_matmul(self, plan: Plan, dot: Instruction, added_to: str | None) -> float:
        site, lanes = plan.site, plan.lanes
        operands = [
            Shape(x.shape.dtype, tuple(piece_dims(site, lanes, x.shape, along, lane_along)))
            for x, along, lane_along in operand_cuts(site, lanes, dot)
        ]
        return self._matmul(dot, operands, piece_shape(site, lanes, dot), added_to)

    def _matmul(self, like: Instruction, operands: list[Shape], result: Shape, added_to: str | None) -> float:
        """Fused, if `added_to` names a type, with adding its result to an array of that type."""
        attributes = {name: like.attr(name) for name in _DOT_ATTRIBUTES}
        key = (*attributes.values(), *(shape.bare for shape in (*operands, result)), added_to)
        if key not in self._known:
            builder = _scratch()
            parameters = [builder.parameter(shape) for shape in operands]
            shape = result.with_dtype(added_to or result.dtype)
            members = [builder.op("dot", *parameters, shape=shape, name=None, **attributes)]
            if added_to:
                members.append(builder.op("add", members[0], builder.parameter(shape)))
            builder.computation.root = members[-1]
            self._known[key] = self._cost.fused(members).seconds
        return self._known[key]

    def _copy(self, shape: Shape) -> float:
        """Reading an array and writing it once."""
        if shape.bare not in self._known:
            builder = _scratch()
            builder.computation.root = builder.op("negate", builder.parameter(shape))
            self._known[shape.bare] = self._cost.op(builder.computation.root).seconds
        return self._known[shape.bare]


def _scratch() -> Builder:
    module = Module("scratch")
    module.entry = module.add_computation("scratch")
    return Builder(module.entry)
