"""Times a rewrite before it is made, on as little of the computation as shows its effect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from hlotool.hlo import Builder, Computation, Instruction, opcodes
from hlotool.rewrite.copies import scratch_copy
from hlotool.rewrite.replacing import remove_dead_instructions

_NESTING = 2  # a loop under this many others takes as long whatever happens here
_FEWEST_LAYERS = 10  # fewer are timed whole: two excerpts would be nearly as long
_SHORT, _LONG = 2, 4  # layers in the two excerpts
_ALIKE = 0.75  # a forward and a backward pass have about as many layers
_PERIODS_TO_TRY = 8
_PICK_A_LAYER = ("index", "slice", "frontend_attributes")


class Rehearsal:
    """Repeated layers are timed in two short excerpts, whose difference is what each further layer adds.

    Deeply nested loops are left out, so compare its times only with each other.
    """

    def __init__(self, computation: Computation, seconds: Callable[[Computation], float]) -> None:
        self._seconds = seconds
        whole = _without_deep_loops(computation)
        self._weights = {whole: 1.0}
        self.excerpt: Computation | None = None
        """The longer one, if layers repeat. Its instructions have their own names."""
        if stacks := _stacks(_work(whole)):
            layers = min(stack.layers for stack in stacks)
            short, self.excerpt = (_shortened(whole, stacks, layers - kept) for kept in (_SHORT, _LONG))
            further = (layers - _LONG) / (_LONG - _SHORT)
            self._weights = {short: -further, self.excerpt: 1 + further}

    def seconds(self, rewrite: Callable[[Computation], object] | None = None) -> float:
        """`rewrite` is given scratch copies, which may lack some layers. It must treat all layers alike."""
        total = 0.0
        for computation, weight in self._weights.items():
            if rewrite:
                rewrite(computation := scratch_copy(computation))
            total += weight * self._seconds(computation)
        return total


def _without_deep_loops(computation: Computation) -> Computation:
    if not _nested_loops(computation, _NESTING):
        return computation
    copy = scratch_copy(computation)
    for loop in _nested_loops(copy, _NESTING):
        loop.computation.replace(loop, Builder(loop.computation).op("opt-barrier", *loop.operands))
    copy.module.remove_unused_computations()
    return copy


def _nested_loops(computation: Computation, depth: int) -> set[Instruction]:
    """Those that only run inside `depth` others."""
    above, level = set(), {computation}
    for _ in range(depth):
        above |= level
        level = {loop.callee("body") for each in level for loop in each.find("while")} - above
    return {loop for each in level for loop in each.find("while")}


@dataclass(frozen=True)
class _Stack:
    """Layers that follow each other in `_work`."""

    start: int
    period: int
    layers: int

    @property
    def places(self) -> range:
        return range(self.start, self.start + self.period * self.layers)


def _work(computation: Computation) -> list[Instruction]:
    return [instruction for instruction in computation.instructions if instruction.operands]


def _stacks(work: Sequence[Instruction]) -> list[_Stack]:
    """The deepest stack, and the others that are about as deep."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(instruction), len(numbers)) for instruction in work]
    last: dict[int, int] = {}
    spans: Counter[int] = Counter()  # what a layer does once recurs at the layer's length
    for place, kind in enumerate(kinds):
        gap, last[kind] = place - last.get(kind, place), place
        spans[gap] += gap
    found = []
    for period, _ in (+spans).most_common(_PERIODS_TO_TRY):
        start = 0
        for place in range(len(kinds) - period + 1):
            if place + period == len(kinds) or kinds[place] != kinds[place + period]:
                found.append(_Stack(start, period, (place - start) // period + 1))
                start = place + 1
    chosen: list[_Stack] = []
    taken: set[int] = set()
    for stack in sorted((s for s in found if s.layers >= _FEWEST_LAYERS), key=lambda s: -len(s.places)):
        if taken.isdisjoint(stack.places) and (not chosen or stack.layers >= _ALIKE * chosen[0].layers):
            chosen.append(stack)
            taken.update(stack.places)
    cut = min((stack.layers for stack in chosen), default=0) - (_SHORT + _LONG) // 2
    return chosen if 2 * cut * sum(stack.period for stack in chosen) > len(work) else []


def _kind(instruction: Instruction) -> Hashable:
    if instruction.opcode in opcodes.CONTROL_FLOW or instruction.control_predecessors:
        return instruction
    settings = (pair for pair in instruction.settings if pair[0] not in _PICK_A_LAYER)
    return instruction.opcode, instruction.shape, *(x.shape for x in instruction.operands), *settings


def _shortened(computation: Computation, stacks: Sequence[_Stack], cut: int) -> Computation:
    """Without the last `cut` layers of each stack. What read those reads the last that is left."""
    copy = scratch_copy(computation)
    work, stand_ins = _work(copy), {}
    for stack in stacks:
        end = stack.places[-cut * stack.period]
        for place in range(end, stack.places.stop):
            stand_ins[work[place]] = work[end - stack.period + (place - end) % stack.period]
    if copy.root.opcode == "tuple" and not copy.root.users:
        # A stand-in is returned once: the compiler would copy it for each further place.
        results = dict.fromkeys(stand_ins.get(result, result) for result in copy.root.operands)
        copy.root = Builder(copy).op("tuple", *results)
        for name in ("entry_computation_layout", "input_output_alias", "buffer_donor"):
            copy.module.attrs.pop(name, None)
    copy.root = stand_ins.get(copy.root, copy.root)
    for instruction in work:
        if instruction not in stand_ins and not stand_ins.keys().isdisjoint(instruction.operands):
            instruction.set_operands([stand_ins.get(x, x) for x in instruction.operands])
    for instruction in reversed(work):
        if instruction in stand_ins:
            copy.remove(instruction)
    remove_dead_instructions(copy)
    return copy
