"""The loop of a windowed einsum, as the TPU's partitioner writes it.

In a group of 4n devices whole shards go both ways, and each matmul takes the two that are in hand.
Any other group has the one-way ring of `decompose-collectives`. A gather's result starts in a buffer
that nothing fills: XLA masks it on the first trip, and here it is taken to hold zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hlotool.hlo import Instruction
from hlotool.hlo.groups import device_groups
from hlotool.passes.decompose.alone import ring_for
from hlotool.passes.decompose.pieces import Piece, Windows
from hlotool.passes.decompose.rings import Ring, Route
from hlotool.passes.decompose.scope import Index, Scope, State, Step
from hlotool.passes.decompose.sites import BlockSplit, RingPlan, Site
from hlotool.passes.sums import sum_dtype

_WAYS = (1, -1)


def emit_loop(site: Site) -> None:
    """The ring follows the group's own order, whether or not that joins neighbours."""
    (collective,), (output,) = site.collectives, site.outputs
    if metadata := site.dots[0].attr("metadata"):  # all that is made takes the collective's
        collective.attrs["metadata"] = metadata
    groups = device_groups(collective)
    ring = Ring(groups, groups)
    if site.blocks % 4:
        plan = RingPlan(site, BlockSplit(), rolled=True, wire_dtype=collective.shape.dtype)
        replacements = ring_for(plan, Route((ring,))).emit()
    elif site.gathers:
        replacements = {output: _BothWays(site, ring).gather()}
    else:
        replacements = {collective: _BothWays(site, ring).scatter()}
    for old, new in replacements.items():
        old.replace_uses_with(new)


class _BothWays:
    """The state holds what travels each way, and under () a gather's result so far."""

    def __init__(self, site: Site, ring: Ring) -> None:
        (self._collective,), (self._output,) = site.collectives, site.outputs
        self._site, self._ring, self._steps = site, ring, site.blocks // 2
        self._along = self._collective.ints("dimensions")[0]
        self._scope = Scope(self._collective.computation, self._collective)
        self._place = Route((ring,)).locate(self._scope)

    def gather(self) -> Instruction:
        scope, own = self._scope, self._collective.operands[0]
        blank = scope.op("custom-call", shape=self._output.shape, custom_call_target='"AllocateBuffer"')
        state: State = {(1,): own, (-1,): self._sent(scope, own, -1), (): blank}
        return self._run(self._gather_step, state)[()]

    def _gather_step(self, scope: Scope, number: int, before: State) -> State:
        blocks = self._place.block(scope, 1, number), self._place.block(scope, -1, number + 1)
        in_hand = _joined(scope, [before[way,] for way in _WAYS], self._along)
        terms, total = self._matmul(scope, blocks, {self._collective: in_hand}), before[()]
        state: State = {(way,): self._sent(scope, before[way,], way) for way in _WAYS}
        if (along := self._site.dimension(self._output)) is not None:
            for block, half in zip(blocks, _halves(scope, terms, along), strict=True):
                total = scope.write(total, half, self._window(scope, total, along, block))
        elif number % 2:  # the second matmul of a trip adds both terms
            total = scope.op("add", scope.op("add", total, before["term",]), terms)
        else:
            state["term",] = terms
        return scope.hold_together(state | {(): total})

    def scatter(self) -> Instruction:
        scope = self._scope
        zeros: State = {(way,): scope.full(self._collective.shape, 0) for way in _WAYS}
        sums = self._run(self._scatter_step, zeros)
        return scope.op("add", sums[1,], self._sent(scope, sums[-1,], -1))

    def _scatter_step(self, scope: Scope, number: int, before: State) -> State:
        to_go = self._steps - number
        blocks = self._place.block(scope, 1, 1 - to_go), self._place.block(scope, -1, -to_go)
        # Fused with the adds, the matmul would wait for the permutes.
        terms = scope.op("opt-barrier", self._matmul(scope, blocks, {}))
        return {
            (way,): scope.op("add", self._sent(scope, before[way,], way), term)
            for way, term in zip(_WAYS, _halves(scope, terms, self._along), strict=True)
        }

    def _run(self, step: Step, state: State) -> State:
        """Two steps make a trip, and XLA removes a loop of one."""
        if self._steps == 2:
            return self._scope.unroll(range(2), step, state)
        return self._scope.roll(range(self._steps), step, state, [*self._site.inputs, *self._place.values])

    def _matmul(
        self, scope: Scope, blocks: Sequence[Index], received: dict[Instruction, Instruction]
    ) -> Instruction:
        """The site's output for two blocks at once."""
        (dot,), pieces = self._site.dots, dict(received)
        for operand, along in zip(dot.operands, self._site.axis[dot].operands, strict=True):
            if operand in self._site.inputs:
                pieces[operand] = whole = scope.see(operand)
                if along is not None:
                    parts = [scope.read(whole, self._window(scope, whole, along, block)) for block in blocks]
                    pieces[operand] = _joined(scope, parts, along)
        in_pairs = replace(self._site, blocks=self._steps)
        return Piece(scope, in_pairs, BlockSplit(), 0, 0).compute(pieces)[self._output]

    def _window(self, scope: Scope, whole: Instruction, along: int, block: Index) -> Windows:
        size = whole.shape.dims[along] // self._site.blocks
        return {along: (scope.times(block, size), size)}

    def _sent(self, scope: Scope, value: Instruction, way: int) -> Instruction:
        return scope.permute(value, self._ring.pairs((way,)))


def _joined(scope: Scope, parts: Sequence[Instruction], along: int) -> Instruction:
    """XLA concatenates by padding both and merging them, which the matmul then takes in."""
    shape, padded = parts[0].shape, []
    size, zero = shape.dims[along], scope.constant(0, shape.dtype)
    for part, edges in zip(parts, (f"0_{size}", f"{size}_0"), strict=True):
        padding = "x".join(edges if d == along else "0_0" for d in range(shape.rank))
        wide = scope.op("pad", part, zero, shape=shape.with_dim(along, 2 * size), padding=padding)
        padded.append(scope.convert(wide, sum_dtype(shape.dtype)))
    return scope.convert(scope.op("add", *padded), shape.dtype)


def _halves(scope: Scope, both: Instruction, along: int) -> list[Instruction]:
    size = both.shape.dims[along] // 2
    return [scope.read(both, {along: (start, size)}) for start in (0, size)]
