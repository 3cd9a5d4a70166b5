"""Makes new instructions, with fresh names and inferred shapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hlotool.hlo.computation import Computation
from hlotool.hlo.errors import HloError
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape
from hlotool.hlo.shape_rules import UNKNOWN, check_shape, infer_shape


class Builder:
    """Adds instructions to a computation. With `like`, they inherit that one's source location.

    >>> b = Builder(computation, like=divide)  # doctest: +SKIP
    >>> computation.replace(divide, b.op("multiply", x, b.op("rsqrt", y)))  # doctest: +SKIP
    """

    def __init__(self, computation: Computation, like: Instruction | None = None) -> None:
        self.computation = computation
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
        texts = {key: attribute_text(value) for key, value in attributes.items() if value is not None}
        if self._metadata:
            texts.setdefault("metadata", self._metadata)
        declared = Shape.parse(shape) if isinstance(shape, str) else shape
        return self._add(name or opcode, opcode, declared, operands, texts)

    def clone(
        self, original: Instruction, operands: Iterable[Instruction], *, shape: Shape | None = None
    ) -> Instruction:
        """`original` over other operands, with all its attributes. Its shape too, unless one is given.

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
        return computation._append(copy)

    def parameter(self, shape: Shape, *, number: int | None = None, name: str = "param") -> Instruction:
        """By default the computation's next parameter."""
        number = len(self.computation.parameters) if number is None else number
        return self._add(name, "parameter", shape, (), {}, payload=str(number))

    def constant(self, value: float | Sequence[float], dtype: str) -> Instruction:
        """A scalar, or a vector."""
        if isinstance(value, Sequence):
            dims, payload = (len(value),), "{" + ", ".join(_literal(item, dtype) for item in value) + "}"
            return self._add("constant", "constant", Shape(dtype, dims), (), {}, payload)
        return self._add("constant", "constant", Shape(dtype), (), {}, _literal(value, dtype))

    def full(self, shape: Shape, value: float) -> Instruction:
        scalar = self.constant(value, shape.dtype)
        return self.op("broadcast", scalar, shape=shape, dimensions=()) if shape.dims else scalar

    def convert(self, x: Instruction, dtype: str) -> Instruction:
        return x if x.shape.dtype == dtype else self.op("convert", x, shape=x.shape.with_dtype(dtype))

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        shape = Shape(x.shape.dtype, tuple(dims))
        return x if shape.dims == x.shape.dims else self.op("reshape", x, shape=shape)

    def slice(self, x: Instruction, dimension: int, start: int, limit: int) -> Instruction:
        bounds = [f"[{start}:{limit}]" if d == dimension else f"[0:{n}]" for d, n in enumerate(x.shape.dims)]
        return self.op("slice", x, slice="{" + ", ".join(bounds) + "}")

    def dynamic_slice(self, x: Instruction, dimension: int, offset: Instruction, size: int) -> Instruction:
        sizes = x.shape.with_dim(dimension, size).dims
        return self.op("dynamic-slice", x, *self._offsets(x, dimension, offset), dynamic_slice_sizes=sizes)

    def dynamic_update_slice(
        self, x: Instruction, update: Instruction, dimension: int, offset: Instruction
    ) -> Instruction:
        return self.op("dynamic-update-slice", x, update, *self._offsets(x, dimension, offset))

    def element(self, of: Instruction, index: int) -> Instruction:
        return self.op("get-tuple-element", of, index=index)

    def _offsets(self, x: Instruction, dimension: int, offset: Instruction) -> list[Instruction]:
        zero = self.constant(0, offset.shape.dtype) if x.shape.rank > 1 else offset
        return [offset if d == dimension else zero for d in range(x.shape.rank)]

    def _add(
        self,
        name: str,
        opcode: str,
        shape: Shape | None,
        operands: tuple[Instruction, ...],
        attributes: dict[str, str],
        payload: str = "",
    ) -> Instruction:
        computation = self.computation
        operands, name = computation._own(operands), computation.module.unique_name(name)
        instruction = Instruction(computation, name, opcode, shape or UNKNOWN, operands, attributes, payload)
        computation._append(instruction)
        try:
            if shape is None:
                instruction.shape = infer_shape(instruction)
            else:
                check_shape(instruction)
        except HloError:
            computation.remove(instruction)
            raise
        return instruction


def attribute_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Computation):
        return f"%{value.name}"
    if isinstance(value, Iterable):
        return "{" + ",".join(map(attribute_text, value)) + "}"
    return str(value)


def _literal(value: float, dtype: str) -> str:
    if dtype == "pred":
        return "true" if value else "false"
    if dtype.startswith("c"):
        return f"({value}, 0)"
    return str(int(value)) if dtype[0] in "su" else str(value)
