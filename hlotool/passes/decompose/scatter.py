"""Rewrites a matmul and its reduction: running sums travel, and each device adds its term."""

from __future__ import annotations

from hlotool.hlo import Instruction
from hlotool.passes.decompose.pieces import Piece, carried_inputs
from hlotool.passes.decompose.rings import Route
from hlotool.passes.decompose.scope import Scope, State
from hlotool.passes.decompose.sites import RingPlan
from hlotool.rewrite import device_groups


class ScatterRing:
    """The state holds each half's running sum. A block's sum starts one place past its owner."""

    def __init__(self, plan: RingPlan, route: Route) -> None:
        self._plan, self._site, self._split, self._route = plan, plan.site, plan.split, route
        (self._reduction,), (self._total,) = self._site.collectives, self._site.outputs
        self._scope = Scope(self._reduction.computation, self._reduction)
        self._place = route.locate(self._scope)
        self.settled: list[Instruction] = []
        """The partial matmuls that another collective's ring should leave alone."""
        self.gather: Instruction | None = None
        """The all-gather that completes an all-reduce."""

    def emit(self) -> dict[Instruction, Instruction]:
        """The replacement for the reduction."""
        scope, site = self._scope, self._site
        state, rest = self._step(scope, 0, {}), range(1, site.blocks)
        if self._plan.rolled:
            state = scope.roll(rest, self._step, state, [*carried_inputs(site), *self._place.values])
        else:
            state = scope.unroll(rest, self._step, state)
        sums = [scope.convert(running, self._reduction.shape.dtype) for running in state.values()]
        own = scope.join(sums, self._split.dimension_in(site, self._total))
        return {self._reduction: self._shared(own) if self._reduction.opcode == "all-reduce" else own}

    def _step(self, scope: Scope, number: int, before: State) -> State:
        state: State = {}
        for half, direction in enumerate(self._split.directions):
            block = self._place.block(scope, direction, number + 1)
            values = Piece(scope, self._site, self._split, block, half).compute({})
            term = values[self._total]
            if before:
                received = scope.permute(before[half,], self._route.rings[0].pairs((direction,)))
                # Fused with the add, the matmul would wait for the very transfer that it is to hide.
                term = scope.convert(scope.op("opt-barrier", term), self._plan.wire_dtype)
                state[half,] = scope.op("add", received, term)
                self.settled += [values[dot] for dot in self._site.dots]
            else:
                state[half,] = scope.convert(term, self._plan.wire_dtype)
        return state

    def _shared(self, own: Instruction) -> Instruction:
        """Every device gets each block from its owner, so that all agree to the last bit."""
        scope, along = self._scope, self._site.dimension(self._total)
        assert along is not None
        shape = own.shape.with_dim(along, own.shape.dims[along] * self._site.blocks)
        groups = device_groups(self._reduction)
        self.gather = gathered = scope.collective("all-gather", own, groups, dimension=along, shape=shape)
        # Where blocks don't divide the dimension, the first to reach its end overlaps the one before.
        size = own.shape.dims[along] // (self._split.count if self._split.axis is None else 1)
        whole, left = divmod(self._total.shape.dims[along], size)
        parts = [scope.read(gathered, {along: (0, whole * size)})]
        if left:
            parts.append(scope.read(gathered, {along: ((whole + 1) * size - left, left)}))
        return scope.join(parts, along)
