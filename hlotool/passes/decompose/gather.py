"""Rewrites all-gathers and their matmuls: the shards travel, and each is used as it passes."""

from __future__ import annotations

from hlotool.hlo import Instruction, Shape
from hlotool.passes.decompose.find import source_of
from hlotool.passes.decompose.pieces import Piece, carried_inputs, piece_shape
from hlotool.passes.decompose.rings import Route
from hlotool.passes.decompose.scope import Index, Scope, State
from hlotool.passes.decompose.sites import RingPlan
from hlotool.passes.sums import sum_dtype


class GatherRing:
    """The state holds `(gather, half, place)`, a queue of the blocks that a device has in hand, and
    `(output, part)`, the results so far.
    """

    def __init__(self, plan: RingPlan, route: Route) -> None:
        self._plan, self._site, self._split, self._route = plan, plan.site, plan.split, route
        self._sums = [output for output in self._site.outputs if self._site.dimension(output) is None]
        self._widened = {dot for dot in self._sums if _needs_wider_terms(dot)}
        self._scope = Scope(self._site.collectives[0].computation, self._site.collectives[0])
        self._place = route.locate(self._scope)
        self.settled: list[Instruction] = []
        """The partial matmuls that another collective's ring should leave alone."""

    def emit(self) -> dict[Instruction, Instruction]:
        """The replacement for each of the site's outputs."""
        scope, blocks = self._scope, self._site.blocks
        state = self._first_blocks() | self._empty_outputs()
        if self._plan.rolled:
            # The last steps send nothing. The first stays outside if another gather's ring could feed it.
            first = int(any(source_of(value).opcode == "all-gather" for value in self._site.inputs))
            last = blocks - max(self._route.held)
            invariants = [*carried_inputs(self._site), *self._place.values]
            state = scope.unroll(range(first), self._step, state)
            state = scope.roll(range(first, last), self._step, state, invariants)
            state = scope.unroll(range(last, blocks), self._step, state)
        else:
            state = scope.unroll(range(blocks), self._step, state)
        return {output: self._finished(output, state) for output in self._site.outputs}

    def _first_blocks(self) -> State:
        scope, site, split, route = self._scope, self._site, self._split, self._route
        state: State = {}
        for side, gather in enumerate(site.collectives):
            for half, direction in enumerate(split.directions):
                for place in range(route.held[side]):
                    pairs, own_blocks = route.skew(side, direction * place)
                    own: Index = scope.lookup(own_blocks, scope.device()) if pairs else 0
                    block = scope.read(
                        gather.operands[0], Piece(scope, site, split, own, half).place_in(gather)
                    )
                    state[gather, half, place] = scope.permute(block, pairs) if pairs else block
        return state

    def _empty_outputs(self) -> State:
        state: State = {}
        for output in self._site.outputs:
            if output not in self._sums:
                state[output, 0] = self._scope.full(output.shape.without_layout(), 0)
            elif (terms := self._plan.kept_terms(output)) or self._plan.rolled:
                dims = piece_shape(self._site, self._split, output).dims
                shape = Shape(sum_dtype(output.shape.dtype), (terms, *dims) if terms else dims)
                state |= {
                    (output, part): self._scope.full(shape, 0) for part in range(self._plan.parts(output))
                }
        return state

    def _step(self, scope: Scope, number: int, before: State) -> State:
        site, state = self._site, dict(before)
        for half, direction in enumerate(self._split.directions):
            in_hand = {gather: before[gather, half, 0] for gather in site.collectives}
            for side, (gather, held) in enumerate(zip(site.collectives, self._route.held, strict=True)):
                state |= {(gather, half, place - 1): before[gather, half, place] for place in range(1, held)}
                if number + held < site.blocks:
                    pairs = self._route.rings[side].pairs((direction,))
                    state[gather, half, held - 1] = scope.permute(in_hand[gather], pairs)
            piece = Piece(scope, site, self._split, self._place.block(scope, direction, number), half)
            values = piece.compute(in_hand, self._widened)
            for output in site.outputs:
                self._deliver(scope, piece, output, values[output], state)
            # A later reduction can overlap the last step of two gathers; a later gather, the first of one.
            # That step differs from device to device, so a replicated matmul must not be cut again.
            is_open = number == (site.blocks - 1 if len(site.collectives) > 1 else 0)
            self.settled += [values[dot] for dot in site.dots if not is_open or dot in self._plan.replicated]
        return state | self._fence(scope, state)

    def _fence(self, scope: Scope, state: State) -> State:
        """Ends a step. Without it, XLA may run the transfers back to back, and the matmuls after them."""
        arriving = {key: value for key, value in state.items() if value.opcode == "collective-permute"}
        results = {key: value for key, value in state.items() if key[0] in self._site.axis}
        return scope.hold_together(arriving | results) if arriving else {}

    def _deliver(
        self, scope: Scope, piece: Piece, output: Instruction, value: Instruction, state: State
    ) -> None:
        part = piece.half % self._plan.parts(output)
        so_far = state.get((output, part))
        if terms := self._plan.kept_terms(output):
            halves = terms // self._site.blocks
            slot = scope.plus(scope.times(piece.block, halves), piece.half % halves)
            term = scope.reshape(scope.convert(value, sum_dtype(value.shape.dtype)), (1, *value.shape.dims))
            state[output, part] = scope.write(state[output, part], term, {0: (slot, 1)})
        elif output in self._sums:
            term = scope.convert(value, sum_dtype(value.shape.dtype))
            state[output, part] = scope.op("add", so_far, term) if so_far else term
        else:
            state[output, part] = scope.write(state[output, part], value, piece.place_in(output))

    def _finished(self, output: Instruction, state: State) -> Instruction:
        scope = self._scope
        parts = [state[output, part] for part in range(self._plan.parts(output))]
        if self._plan.kept_terms(output):
            parts = [scope.reduce(terms, [0]) for terms in parts]
        parts = [scope.convert(part, output.shape.dtype) for part in parts]
        return scope.join(parts, self._split.dimension_in(self._site, output))


def _needs_wider_terms(dot: Instruction) -> bool:
    """Whether a term could overflow the result's type where the sum doesn't, as in f16 and f8.

    bf16 has the range of f32, and XLA on CPU fails on some dots from bf16 to f32. A dot that names
    its algorithm has chosen its types.
    """
    return all(x.shape.dtype != "bf16" for x in (dot, *dot.operands)) and dot.attr("algorithm") is None
