"""Computes values a second time, instead of keeping them, where the step wouldn't fit otherwise.

Where memory is over the limit, it drops the arrays that free most for the least time, and makes each again
just before its next reader. XLA doesn't weigh the time, but a guess at its choice shouldn't be the dearest.

Evidence: `hlo_rematerialization.cc`, and the defaults of its flags. The compiled steps that have `.remat`
instructions end at 95 to 96% of usable HBM, and none below that has any. Two reach 98 and 99% without.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlotool.analysis.aliasing import written_operands
from hlotool.analysis.effects import Effects, main_computations
from hlotool.costmodel.memory import peak_memory
from hlotool.costmodel.memory.allocation import Allocator
from hlotool.costmodel.memory.liveness import Value, leaves
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Builder, Computation, Instruction, Module, opcodes
from hlotool.machine.machine import Machine
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import EXCERPT, renew_channel
from hlotool.units import brief_bytes

_LEAST_BYTES = 10 << 20
_LONGEST_CHAIN = 8  # instructions repeated for one array
_MOST_ROUNDS = 8
_VIEWS = frozenset({"all-gather-done", "bitcast", "get-tuple-element"})
_NEVER_REPEATED = (
    opcodes.FREE | opcodes.CONTROL_FLOW | opcodes.RANDOM | (opcodes.COLLECTIVE - {"all-gather"})
) | {"copy", "custom-call"}


def limit_of(machine: Machine) -> int:
    return int(machine.usable_hbm_bytes * machine.switches.rematerialization_memory_share)


def run(module: Module, context: PassContext) -> list[str]:
    if "least_hbm_bytes" in module.hints:  # `scheduling` has seen to it, as it can't for `opt`'s output
        return []
    machine, limit = context.machine, limit_of(context.machine)
    first = memory = peak_memory(module)
    if EXCERPT in module.hints or memory.peak_bytes - memory.bytes_of("temporary") > machine.usable_hbm_bytes:
        return []
    repeated = 0
    for _ in range(_MOST_ROUNDS):
        before = repeated
        for computation in reversed(main_computations(module)):
            if max(in_use := memory.profile[computation]) <= limit:
                continue
            if count := _Rematerializer(computation, list(in_use), context.cost).run(limit):
                repeated += count
                memory = peak_memory(module)
        if repeated == before:
            break
    if not repeated:
        return []
    return [
        f"The step would need {brief_bytes(first.peak_bytes)} of HBM, so the compiler is taken to "
        f"rematerialize: {repeated} ops named .remat run a second time, and it needs "
        f"{brief_bytes(memory.peak_bytes)}. The real one may choose others."
    ]


@dataclass(frozen=True)
class _Recipe:
    """How to have `value` again at the place `due`, if it is dropped after `dropped`."""

    value: Value
    dropped: int
    due: int
    steps: list[Instruction]
    sources: list[Value]
    saving: int


class _Rematerializer:
    """One round in one computation. Places are those of the order that it began with."""

    def __init__(self, computation: Computation, in_use: list[int], cost: CostModel) -> None:
        self._cost = cost
        self._computation = computation
        self._in_use = in_use
        self._order = computation.instructions
        self._liveness = Allocator().liveness(computation)
        self._effects = Effects()
        self._reads: dict[Value, list[int]] = {}
        for place, reader in enumerate(self._order):
            if reader.opcode not in _VIEWS:
                for value in dict.fromkeys(leaves(self._liveness.operands(reader))):
                    self._reads.setdefault(value, []).append(place)
        results = set(leaves(self._liveness.root))
        self._large = [v for v in self._reads if v.size >= _LEAST_BYTES and v not in results]
        self._dropped: set[Value] = set()
        self._needed: set[Value] = set()  # by a recipe that was chosen

    def run(self, limit: int) -> int:
        """Returns how many instructions it repeated."""
        in_use = self._in_use
        chosen: list[_Recipe] = []
        while max(in_use) > limit:
            peak = in_use.index(max(in_use))
            found = (self._recipe(v, peak) for v in self._large if v.start < peak < v.end)
            before = len(chosen)
            for recipe in sorted(filter(None, found), key=self._price):
                is_possible = recipe.value not in self._needed and self._dropped.isdisjoint(recipe.sources)
                if in_use[peak] > self._limit_for(recipe, limit) and is_possible:
                    self._account_for(recipe)
                    chosen.append(recipe)
            if len(chosen) == before:
                break
        clones: dict[int, dict[Instruction, Instruction]] = {}  # what comes back together shares its steps
        for recipe in chosen:
            self._apply(recipe, clones.setdefault(recipe.due, {}))
        return sum(old.opcode not in _VIEWS for made in clones.values() for old in made)

    def _limit_for(self, recipe: _Recipe, limit: int) -> int:
        """Our peak isn't sure enough to repeat a matmul on every trip, if the step can run without."""
        is_inner = self._computation is not self._computation.module.entry
        is_dear = is_inner and any(self._cost.op(step).matmul_flops for step in recipe.steps)
        return max(limit, self._cost.machine.usable_hbm_bytes) if is_dear else limit

    def _price(self, recipe: _Recipe) -> tuple[float, int]:
        seconds = sum(self._cost.op(step).seconds for step in recipe.steps)
        return seconds / recipe.saving, -recipe.due

    def _recipe(self, value: Value, peak: int) -> _Recipe | None:
        """The one that saves memory at the peak with fewest steps."""
        earlier = [place for place in self._reads[value] if place <= peak]
        later = self._reads[value][len(earlier) :]
        if value in self._dropped or not later or peak in earlier or not self._may_repeat(value.instruction):
            return None
        trees = self._liveness.trees
        if any(value in leaves(trees[self._order[place]]) for place in earlier):
            return None  # it lives on under another name
        steps = [value.instruction]
        while True:
            read = dict.fromkeys(v for step in steps for v in leaves(self._liveness.operands(step)))
            sources = [v for v in read if v.instruction not in steps]
            gone = [v for v in sources if v.end < peak and v.instruction.opcode not in opcodes.FREE]
            saving = value.size - sum(v.size for v in gone)
            if saving >= value.size // 2:
                return _Recipe(value, max(earlier, default=value.start), later[0], steps, sources, saving)
            largest = max(gone, key=lambda v: v.size).instruction
            if len(steps) == _LONGEST_CHAIN or not self._may_repeat(largest):
                return None
            steps.append(largest)

    def _may_repeat(self, instruction: Instruction) -> bool:
        opcode = instruction.opcode
        if opcode in _NEVER_REPEATED or (
            opcode.endswith(("-start", "-done")) and opcode != "all-gather-start"
        ):
            return False
        return not self._effects.of(instruction) and not written_operands(instruction)

    def _account_for(self, recipe: _Recipe) -> None:
        self._dropped.add(recipe.value)
        self._needed.update(recipe.sources)
        for place in range(recipe.dropped + 1, recipe.due):
            self._in_use[place] -= recipe.value.size
        for source in recipe.sources:
            if source.instruction.opcode not in opcodes.FREE:
                for place in range(source.end + 1, recipe.due + 1):
                    self._in_use[place] += source.size
                source.end = max(source.end, recipe.due)

    def _apply(self, recipe: _Recipe, clones: dict[Instruction, Instruction]) -> None:
        b, module = Builder(self._computation), self._computation.module

        def again(old: Instruction) -> Instruction:
            if old not in clones:
                if old not in recipe.steps and old.opcode not in _VIEWS:
                    return old
                operands = tuple(map(again, old.operands))
                if old.opcode in _VIEWS and operands == old.operands:
                    return old
                clone = clones[old] = b.clone(old, operands)
                clone.name = module.unique_name(f"{old.name}.remat")
                renew_channel(clone)
                if old.opcode == "fusion":
                    clone.attrs["calls"] = f"%{module.clone_computation(old.callee('calls')).name}"
            return clones[old]

        trees = self._liveness.trees
        for reader in (self._order[place] for place in self._reads[recipe.value] if place >= recipe.due):
            reader.set_operands([again(x) if trees.get(x) is recipe.value else x for x in reader.operands])
