"""Which line of the user's program, or which argument, stands behind an op or a buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import chain, islice, zip_longest

from hlotool.analysis.arguments import arguments_of
from hlotool.analysis.callers import Callers, callers_among
from hlotool.analysis.values import COPIES, Value, ValueFlow
from hlotool.hlo import Instruction, Module, opcodes
from hlotool.hlo.sources import SourceLocation, op_name, source_location

_PASSES_ON = opcodes.MOVES | opcodes.COLLECTIVE | COPIES | {"convert", "bitcast", "bitcast-convert"}
_HOLDS_OTHERS = opcodes.CONTROL_FLOW | {"tuple", "parameter", "get-tuple-element", "opt-barrier"}
_MOST_STEPS = 120


class Origins:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._flow = ValueFlow(module)
        self._sources = cache(self._flow.sources)
        self._described: dict[Instruction, Instruction] = {}

    def described(self, instruction: Instruction) -> Instruction:
        """Itself, or for a copy or a collective that the compiler added, the nearest op that JAX wrote."""
        if instruction not in self._described:
            is_told = self._tells(instruction) or instruction.opcode == "tuple"
            found = instruction if is_told else self._nearest(Value(instruction))
            self._described[instruction] = found or instruction
        return self._described[instruction]

    def source(self, instruction: Instruction) -> SourceLocation | None:
        return source_location(self.described(instruction))

    def maker(self, value: Value) -> Instruction:
        """What computed a buffer's contents, before any copy, and before a loop stacked or carried them."""
        if value.instruction.opcode == "while":
            value = Value(value.instruction.callee("body").root, value.path)
        makers = (each.instruction for each in _walk(value, self._contents_or_terms))
        made = [each for each in makers if _computes(each) and self._tells(each)]
        return min(made, key=_is_librarys_sum, default=None) or self._nearest(value) or value.instruction

    def argument(self, value: Value) -> str:
        """JAX's name for the argument that this is, or is a copy, a slice or a gathered form of."""
        forms = list(_walk(value, self._contents))
        if any(_computes(each.instruction) for each in forms):
            return ""
        return next(filter(None, map(self._arguments.get, forms)), "")

    def is_one_hot(self, value: Value) -> bool:
        """Whether it is a test of equality made into numbers, as `jax.nn.one_hot` gives."""
        forms = (each.instruction for each in _walk(value, self._contents))
        return any(each.opcode == "compare" and each.attr("direction") == "EQ" for each in forms)

    @cached_property
    def _arguments(self) -> dict[Value, str]:
        return {each.value: each.name for each in arguments_of(self._module)}

    @cached_property
    def _has_lines(self) -> bool:
        return any(source_location(each) for c in self._module.control_computations() for each in c)

    def _tells(self, instruction: Instruction) -> bool:
        return bool(source_location(instruction)) if self._has_lines else "/" in op_name(instruction)

    def _nearest(self, value: Value) -> Instruction | None:
        """A sum between devices belongs to what made its parts, and all else to what needs it."""
        sides = [_walk(value, self._after), _walk(value, self._before)]
        if value.instruction.opcode.startswith(("all-reduce", "reduce-scatter")):
            sides.reverse()
        near = (each.instruction for each in chain.from_iterable(zip_longest(*sides)) if each)
        return next((each for each in near if each.opcode not in _HOLDS_OTHERS and self._tells(each)), None)

    def _before(self, value: Value) -> Iterable[Value]:
        if value.instruction.opcode == "opt-barrier":
            return [Value(value.instruction.operands[0], value.path)]
        return self._sources(value) or map(Value, value.instruction.operands)

    def _after(self, value: Value) -> Iterator[Value]:
        for user in value.instruction.users:
            if user.opcode == "opt-barrier":
                yield Value(user, value.path)
            elif user.opcode not in _HOLDS_OTHERS:
                yield Value(user)
        yield from self._flow.destinations(value)

    def _contents_or_terms(self, value: Value) -> Iterable[Value]:
        instruction = value.instruction
        return map(Value, instruction.operands) if _is_librarys_sum(instruction) else self._contents(value)

    def _contents(self, value: Value) -> Iterable[Value]:
        """One step back, as long as the numbers stay the same."""
        instruction = value.instruction
        if instruction.opcode in ("async-done", "async-update"):
            start = instruction.operands[0]
            return [Value(start.callees[0].root if start.opcode == "async-start" else start, value.path)]
        if instruction.opcode == "opt-barrier" or self._sources(value):
            return self._before(value)
        if instruction.opcode == "parameter":  # of what an async-start wraps
            starts = self._async_starts.get(instruction.computation, ())
            return [Value(start.operands[instruction.parameter_number]) for start in starts]
        if _computes(instruction):
            return []
        written = 1 if instruction.opcode == "dynamic-update-slice" else sum(value.path[:1])
        return map(Value, instruction.operands[written : written + 1] or instruction.operands[:1])

    @cached_property
    def _async_starts(self) -> Callers:
        return callers_among(self._module.find("async-start"))


def _is_librarys_sum(instruction: Instruction) -> bool:
    """Such as that by which Flax's scan gathers a gradient."""
    source = source_location(instruction) if instruction.opcode == "add" else None
    return bool(source and source.is_in_library)


def _computes(instruction: Instruction) -> bool:
    opcode = opcodes.synchronous(instruction.opcode)
    if opcode == "custom-call":  # the compiler's own only allocate, or start and finish transfers
        is_users = instruction.operands and "/" in op_name(instruction)
        return bool(is_users) or instruction.string("custom_call_target") == "tpu_custom_call"
    wraps = opcode in opcodes.WRAPS or opcode == "async"
    return not (wraps or opcode in _PASSES_ON or opcode in _HOLDS_OTHERS or opcode == "constant")


def _walk(start: Value, step: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """The nearest first, and not far."""
    reached, seen = [start], {start}
    for value in islice(reached, _MOST_STEPS):  # which grows
        yield value
        fresh = [each for each in dict.fromkeys(step(value)) if each not in seen]
        seen.update(fresh)
        reached += fresh
