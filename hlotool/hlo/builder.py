"""Makes new instructions, with fresh names and inferred shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hlotool.hlo import opcodes
from hlotool.hlo.computation import Computation
from hlotool.hlo.errors import HloError
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape, dtype_bits
from hlotool.hlo.shape_rules import UNKNOWN, check_shape, infer_shape

_Sides = tuple[Sequence[int], Sequence[int]]


class Builder:
    """Adds instructions to a computation. With `like`, they inherit that one's source location.

    Except in `op`, a negative dimension counts from the end.

    >>> b = Builder(computation, like=divide)  # doctest: +SKIP
    >>> computation.replace(divide, b.op("multiply", x, b.op("rsqrt", y)))  # doctest: +SKIP
    """

    def __init__(self, computation: Computation, like: Instruction | None = None) -> None:
        self.computation = computation
        self._like = like
        self._metadata = like.attr("metadata") if like else None

    def op(
        self,
        opcode: str,
        *operands: Instruction,
        shape: Shape | str | None = None,
        name: str | None = None,
        **attributes: Any,
    ) -> Instruction:
        """Any opcode. Attributes are numbers, booleans, nested lists, computations or HLO text."""
        if self._metadata and attributes.get("metadata") is None:
            attributes["metadata"] = self._metadata
        declared = Shape.parse(shape) if isinstance(shape, str) else shape
        return self._add(name or opcode, opcode, declared, operands, attributes)

    def clone(
        self,
        original: Instruction,
        operands: Iterable[Instruction],
        *,
        shape: Shape | None = None,
        **changed: Any,
    ) -> Instruction:
        """`original` over other operands, with its shape and attributes, but for those that are given.

        Nothing is checked, so that attributes which depend on the shape can be set afterwards.
        """
        computation = self.computation
        attributes = original._attributes
        copy = Instruction(
            computation,
            computation.module.unique_name(original.name),
            original.opcode,
            shape or original.shape,
            computation._own(operands),
            attributes if isinstance(attributes, str) else dict(attributes),
            original.payload,
            original.line,
            original.column,
        )
        copy.set_attrs(**changed)
        return computation._append(copy)

    def parameter(self, shape: Shape, *, number: int | None = None, name: str = "param") -> Instruction:
        """By default the computation's next parameter."""
        number = len(self.computation.parameters) if number is None else number
        return self._add(name, "parameter", shape, (), {}, payload=str(number))

    def constant(self, value: Any, dtype: str) -> Instruction:
        """A scalar, or an array as nested lists or from NumPy."""
        payload, dims = _literal(value, dtype)
        return self._add("constant", "constant", Shape(dtype, dims), (), {}, payload)

    def full(self, shape: Shape, value: float) -> Instruction:
        scalar = self.constant(value, shape.dtype)
        return self.op("broadcast", scalar, shape=shape, dimensions=()) if shape.dims else scalar

    def convert(self, x: Instruction, dtype: str) -> Instruction:
        return x if x.shape.dtype == dtype else self.op("convert", x, shape=x.shape.with_dtype(dtype))

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        shape = Shape(x.shape.dtype, tuple(dims))
        return x if shape.dims == x.shape.dims else self.op("reshape", x, shape=shape)

    def slice(self, x: Instruction, dimension: int, start: int, limit: int) -> Instruction:
        dimension = _axis(x, dimension)
        bounds = [(start, limit, 1) if d == dimension else (0, n, 1) for d, n in enumerate(x.shape.dims)]
        return self.op("slice", x, slice=bounds)

    def dynamic_slice(self, x: Instruction, dimension: int, offset: Instruction, size: int) -> Instruction:
        sizes = x.shape.with_dim(_axis(x, dimension), size).dims
        return self.op("dynamic-slice", x, *self._offsets(x, dimension, offset), dynamic_slice_sizes=sizes)

    def dynamic_update_slice(
        self, x: Instruction, update: Instruction, dimension: int, offset: Instruction
    ) -> Instruction:
        return self.op("dynamic-update-slice", x, update, *self._offsets(x, dimension, offset))

    def element(self, of: Instruction, index: int) -> Instruction:
        return self.op("get-tuple-element", of, index=index)

    def elements(self, of: Instruction) -> list[Instruction]:
        if of.opcode == "tuple":
            return list(of.operands)
        return [self.element(of, index) for index in range(len(of.shape.elements))]

    def dot(
        self,
        lhs: Instruction,
        rhs: Instruction,
        contracting: _Sides | None = None,
        batch: _Sides = ((), ()),
        *,
        dtype: str | None = None,
        like: Instruction | None = None,
    ) -> Instruction:
        """Dimensions as in `jax.lax.dot_general`. By default it sums the last of `lhs` with the first of
        `rhs` that are not in `batch`, in the type of `lhs`.

        `like` is a dot whose type and precision it takes.
        """
        attributes: dict[str, Any] = {}
        if like:
            dtype = dtype or like.shape.dtype
            attributes = {name: like.attr(name) for name in ("operand_precision", "algorithm")}
        for n, (side, x) in enumerate((("lhs", lhs), ("rhs", rhs))):
            shared = [_axis(x, d) for d in batch[n]]
            others = [d for d in range(x.shape.rank) if d not in shared]
            summed = (
                [_axis(x, d) for d in contracting[n]] if contracting else others[:1] if n else others[-1:]
            )
            attributes |= {f"{side}_batch_dims": shared or None, f"{side}_contracting_dims": summed}
        dot = self.op("dot", lhs, rhs, **attributes)
        dot.shape = dot.shape.with_dtype(dtype or dot.shape.dtype)
        return dot

    def reduce(self, x: Instruction, dimensions: Iterable[int], reducer: str = "add") -> Instruction:
        dimensions = [_axis(x, d) for d in dimensions]
        start = self.constant(_identity(reducer, x.shape.dtype), x.shape.dtype)
        return self.op("reduce", x, start, dimensions=dimensions, to_apply=self._reducer(reducer, x))

    def collective(
        self,
        opcode: str,
        x: Instruction,
        groups: Iterable[Iterable[int]],
        *,
        dimension: int | None = None,
        reducer: str = "add",
        shape: Shape | None = None,
    ) -> Instruction:
        """On a channel of its own. `groups`, or a permute's pairs, hold device numbers."""
        module, takes_global_ids = self.computation.module, opcode in opcodes.HAS_GLOBAL_IDS
        if min(module.num_partitions, module.replica_count) > 1 and not takes_global_ids:
            raise HloError(f"a {opcode} can't name devices in a module with both replicas and partitions")
        if dimension is None and opcode in ("all-gather", "all-to-all", "reduce-scatter"):
            raise HloError(f"a {opcode} needs a dimension")
        # With a channel, a collective's ids count partitions; without one, replicas.
        channel = module.new_channel_id() if self.counts_partitions else None
        attributes: dict[str, Any] = {
            "channel_id": channel,
            "source_target_pairs" if opcode == "collective-permute" else "replica_groups": groups,
            "dimensions": None if dimension is None else [_axis(x, dimension)],
            "use_global_device_ids": True if channel and takes_global_ids else None,
            "to_apply": self._reducer(reducer, x) if opcode in opcodes.REDUCES else None,
        }
        return self.op(opcode, x, shape=shape, **attributes)

    @property
    def counts_partitions(self) -> bool:
        module = self.computation.module
        if module.num_partitions == module.replica_count == 1:  # the header doesn't count the devices
            return self._like is not None and self._like.attr("channel_id") is not None
        return module.num_partitions > 1

    def loop(
        self,
        steps: range,
        state: Sequence[Instruction],
        body: Callable[..., Iterable[Instruction]],
        *,
        name: str = "loop",
    ) -> list[Instruction]:
        """The last state. `body(builder, counter, *state)` builds the next one, from those values alone."""
        initial = self.op("tuple", self.constant(steps.start, "s32"), *state)
        inner, test = self._nested(f"{name}_body"), self._nested(f"{name}_condition")
        counter, *values = inner.elements(inner.parameter(initial.shape, name=f"{name}_state"))
        results = list(body(inner, counter, *values))
        following = inner.op("add", counter, inner.constant(steps.step, "s32"))
        inner.computation.root = inner.op("tuple", following, *results)
        counter = test.element(test.parameter(initial.shape, name=f"{name}_state"), 0)
        end, direction = test.constant(steps.stop, "s32"), "LT" if steps.step > 0 else "GT"
        test.computation.root = test.op("compare", counter, end, direction=direction)
        loop = self.op("while", initial, name=name, condition=test.computation, body=inner.computation)
        return [self.element(loop, 1 + index) for index in range(len(state))]

    def _nested(self, name: str) -> Builder:
        return Builder(self.computation.module.add_computation(name), self._like)

    def _reducer(self, opcode: str, x: Instruction) -> Computation:
        b, scalar = Builder(self.computation.module.add_computation(opcode)), Shape(x.shape.dtype)
        b.computation.root = b.op(opcode, b.parameter(scalar), b.parameter(scalar))
        return b.computation

    def _offsets(self, x: Instruction, dimension: int, offset: Instruction) -> list[Instruction]:
        dimension = _axis(x, dimension)
        if offset.shape.rank or offset.shape.dtype[0] not in "su":
            raise offset.error(f"an offset is one integer, not {offset.shape.bare}", "Convert or reshape it.")
        zero = self.constant(0, offset.shape.dtype) if x.shape.rank > 1 else offset
        return [offset if d == dimension else zero for d in range(x.shape.rank)]

    def _add(
        self,
        name: str,
        opcode: str,
        shape: Shape | None,
        operands: tuple[Instruction, ...],
        attributes: dict[str, Any],
        payload: str = "",
    ) -> Instruction:
        computation = self.computation
        operands, name = computation._own(operands), computation.module.unique_name(name)
        instruction = Instruction(computation, name, opcode, shape or UNKNOWN, operands, {}, payload)
        computation._append(instruction)
        try:
            instruction.set_attrs(**attributes)
            if shape is None:
                instruction.shape = infer_shape(instruction)
            else:
                check_shape(instruction)
        except HloError:
            computation.remove(instruction)
            raise
        return instruction


def _axis(x: Instruction, dimension: int) -> int:
    if not -x.shape.rank <= dimension < x.shape.rank:
        raise x.error(f"{x.shape.bare} has no dimension {dimension}", "Dimensions count from 0.")
    return dimension % x.shape.rank


def _extremes(dtype: str) -> tuple[float, float]:
    if dtype != "pred" and dtype[0] not in "su":
        return -math.inf, math.inf
    count = 2 if dtype == "pred" else 1 << dtype_bits(dtype)
    return (-count // 2, count // 2 - 1) if dtype[0] == "s" else (0, count - 1)


def _identity(reducer: str, dtype: str) -> float:
    low, high = _extremes(dtype)
    known = {"add": 0, "or": 0, "xor": 0, "multiply": 1, "maximum": low, "minimum": high}
    known["and"] = -1 if low else high
    # Most narrow floats have no infinity to start from.
    if reducer not in known or (math.isinf(known[reducer]) and dtype_bits(dtype) < 16):
        raise HloError(f"there is no value to start {reducer} of {dtype} from", hint="Build it with `op`.")
    return known[reducer]


def _literal(value: Any, dtype: str) -> tuple[str, tuple[int, ...]]:
    """Its text and its dimensions."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Sequence) and not isinstance(value, str):
        rows = [_literal(row, dtype) for row in value]
        if len({dims for _, dims in rows}) > 1:
            raise HloError("the rows of a constant differ in length")
        return "{" + ", ".join(text for text, _ in rows) + "}", (len(rows), *(rows[0][1] if rows else ()))
    if isinstance(value, int | float | complex) and dtype.startswith("c"):
        return f"({value.real}, {value.imag})", ()
    if isinstance(value, int | float):
        if dtype == "pred":
            return "true" if value else "false", ()
        if dtype[0] not in "su":
            return str(+value), ()  # the sign makes a number of a bool
        low, high = _extremes(dtype)
        if low <= value <= high and value == int(value):
            return str(int(value)), ()
    raise HloError(f"{value!r:.60} is not a value of {dtype}", hint="Give a number that the type can hold.")
