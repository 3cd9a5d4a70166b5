"""Where a ring's steps are emitted: the site's own computation, or the body of a new loop."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from hlotool.hlo import Builder, Computation, Instruction, Shape
from hlotool.hlo.groups import Groups

Index = Instruction | int
State = dict[tuple[object, ...], Instruction]
"""What one step of a ring hands to the next."""
Step = Callable[["Scope", int, State], State]
"""Emits the step whose number is the scope's `counter`, if it has one, plus the given integer."""


class Scope(Builder):
    """A builder that shares index arithmetic, and knows how this computation sees outer values."""

    def __init__(self, computation: Computation, like: Instruction | None) -> None:
        super().__init__(computation, like)
        self.counter: Instruction | None = None
        self._carried: dict[Instruction, Instruction] = {}
        self._shared: dict[Hashable, Instruction] = {}

    def see(self, value: Instruction) -> Instruction:
        """A value of the site's computation, as it is known here."""
        if value.computation is self.computation:
            return value
        if value not in self._carried and _is_scalar_constant(value):
            self._carried[value] = self.clone(value, ())
        return self._carried[value]

    # Indices

    def scalar(self, index: Index) -> Instruction:
        if isinstance(index, Instruction):
            return index
        return self._once(index, lambda: self.constant(index, "s32"))

    def plus(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self._arithmetic("add", a, b)

    def times(self, index: Index, factor: int) -> Index:
        if isinstance(index, int):
            return index * factor
        return index if factor == 1 else self._arithmetic("multiply", index, factor)

    def modulo(self, index: Index, modulus: int) -> Index:
        return self._arithmetic("remainder", index, modulus)

    def lookup(self, table: tuple[int, ...], index: Index) -> Index:
        if len(set(table)) == 1:
            return table[0]
        if table == tuple(range(len(table))):
            return index

        def read() -> Instruction:
            values = self._once(table, lambda: self.constant(table, "s32"))
            return self.reshape(self.dynamic_slice(values, 0, self.scalar(index), 1), ())

        return self._once((table, index), read)

    def device(self) -> Instruction:
        opcode = "partition-id" if self.counts_partitions else "replica-id"
        return self._once(opcode, lambda: self.convert(self.op(opcode), "s32"))

    def _arithmetic(self, opcode: str, a: Index, b: Index) -> Instruction:
        return self._once((opcode, a, b), lambda: self.op(opcode, self.scalar(a), self.scalar(b)))

    def _once(self, key: Hashable, make: Callable[[], Instruction]) -> Instruction:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    # Blocks

    def read(self, x: Instruction, windows: Mapping[int, tuple[Index, int]]) -> Instruction:
        """The part of `x` with these offsets and sizes, and whole along other dimensions."""
        whole = x.shape.dims
        offsets = [windows[d][0] if d in windows and windows[d][1] < n else 0 for d, n in enumerate(whole)]
        sizes = tuple(windows[d][1] if d in windows else n for d, n in enumerate(whole))
        shape = Shape(x.shape.dtype, sizes)
        if sizes == whole:
            return x
        starts = [
            min(at, n - size) for at, n, size in zip(offsets, whole, sizes, strict=True) if type(at) is int
        ]
        if len(starts) == len(whole):
            bounds = ((start, start + size, 1) for start, size in zip(starts, sizes, strict=True))
            return self.op("slice", x, shape=shape, slice=bounds)
        return self.op("dynamic-slice", x, *map(self.scalar, offsets), shape=shape, dynamic_slice_sizes=sizes)

    def write(
        self, x: Instruction, part: Instruction, windows: Mapping[int, tuple[Index, int]]
    ) -> Instruction:
        offsets = [self.scalar(windows[d][0] if d in windows else 0) for d in range(x.shape.rank)]
        return self.op("dynamic-update-slice", x, part, *offsets)

    def join(self, parts: Sequence[Instruction], dimension: int | None) -> Instruction:
        return parts[0] if len(parts) == 1 else self.op("concatenate", *parts, dimensions=(dimension,))

    def permute(self, x: Instruction, pairs: Groups) -> Instruction:
        return self.collective("collective-permute", x, pairs)

    # Steps

    def hold_together(self, state: State) -> State:
        """The same values, none of which can be read until all are ready."""
        barrier = self.op("opt-barrier", self.op("tuple", *state.values()))
        return {key: self.element(barrier, index) for index, key in enumerate(state)}

    def unroll(self, steps: range, step: Step, state: State) -> State:
        for number in steps:
            state = step(self, number, state)
        return state

    def roll(self, steps: range, step: Step, state: State, invariants: Iterable[Instruction]) -> State:
        """The steps as a `while`. A long one does two a trip, so that its two buffers swap back."""
        if not steps:
            return state
        stride = 2 if len(steps) >= 4 else 1
        end = steps.stop - len(steps) % stride
        carried = [value for value in dict.fromkeys(invariants) if not _is_scalar_constant(value)]

        def trip(builder: Builder, counter: Instruction, *values: Instruction) -> list[Instruction]:
            body, unchanged = Scope(builder.computation, self._like), values[len(state) :]
            body.counter, body._carried = counter, dict(zip(carried, unchanged, strict=True))
            after = body.unroll(range(stride), step, dict(zip(state, values, strict=False)))
            return [*map(after.__getitem__, state), *unchanged]

        last = self.loop(range(steps.start, end, stride), [*state.values(), *carried], trip, name="ring")
        return self.unroll(range(end, steps.stop), step, dict(zip(state, last, strict=False)))


def _is_scalar_constant(value: Instruction) -> bool:
    return value.opcode == "constant" and not value.shape.dims
