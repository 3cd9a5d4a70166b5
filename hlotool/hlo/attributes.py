"""Decoders for the attributes that have a grammar of their own."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from hlotool.hlo.instruction import Instruction

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_SLICE = re.compile(r"\[\s*(-?\d+)\s*:\s*(-?\d+)\s*(?::\s*(\d+)\s*)?\]")
_NUMBER = re.compile(r"[^\s,{}]+")


@dataclass(frozen=True)
class WindowDimension:
    size: int = 1
    stride: int = 1
    pad_low: int = 0
    pad_high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1

    def output_size(self, input_size: int) -> int:
        padded = (input_size - 1) * self.base_dilation + 1 if input_size else 0
        padded += self.pad_low + self.pad_high
        reach = (self.size - 1) * self.window_dilation + 1
        return max((padded - reach) // self.stride + 1, 0)


@dataclass(frozen=True)
class ConvolutionLabels:
    """`b01f_01io->b01f` as three strings. A letter's index is the dimension that it labels."""

    lhs: str
    rhs: str
    output: str

    @property
    def spatial(self) -> list[str]:
        return sorted(label for label in self.lhs if label.isdigit())


@dataclass(frozen=True)
class DotDimensions:
    lhs_batch: tuple[int, ...]
    rhs_batch: tuple[int, ...]
    lhs_contracting: tuple[int, ...]
    rhs_contracting: tuple[int, ...]
    lhs_free: tuple[int, ...]
    rhs_free: tuple[int, ...]


def dot_dimensions(dot: Instruction) -> DotDimensions:
    lhs_batch, rhs_batch = dot.ints("lhs_batch_dims"), dot.ints("rhs_batch_dims")
    lhs_sum, rhs_sum = dot.ints("lhs_contracting_dims"), dot.ints("rhs_contracting_dims")
    lhs_free = tuple(d for d in range(dot.operands[0].shape.rank) if d not in lhs_batch + lhs_sum)
    rhs_free = tuple(d for d in range(dot.operands[1].shape.rank) if d not in rhs_batch + rhs_sum)
    return DotDimensions(lhs_batch, rhs_batch, lhs_sum, rhs_sum, lhs_free, rhs_free)


def convolution_labels(convolution: Instruction) -> ConvolutionLabels:
    text = convolution.required("dim_labels")
    match = re.fullmatch(r"([\dbf?]+)_([\dio?]+)->([\dbf?]+)", text)
    if not match:
        raise convolution.error(f"dim_labels={text[:40]} is not of the form b01f_01io->b01f")
    return ConvolutionLabels(*match.groups())


def window(instruction: Instruction) -> tuple[WindowDimension, ...]:
    text = instruction.attr("window") or "{}"
    try:
        return _window(text)
    except (ValueError, IndexError):
        raise instruction.error(f"window={text[:80]} is not a valid window") from None


@lru_cache(maxsize=4096)
def _window(text: str) -> tuple[WindowDimension, ...]:
    fields = {key: value.split("x") for key, value in re.findall(r"(\w+)\s*=\s*([^\s}]+)", text)}
    rank = len(fields.get("size", ()))
    dimensions = []
    for d in range(rank):
        size, stride, base, dilation = (
            int(fields.get(key, ["1"] * rank)[d]) for key in ("size", "stride", "lhs_dilate", "rhs_dilate")
        )
        low, high = map(int, fields.get("pad", ["0_0"] * rank)[d].split("_"))
        if min(stride, base, dilation) < 1 or size < 0:
            raise ValueError(text)
        dimensions.append(WindowDimension(size, stride, low, high, base, dilation))
    return tuple(dimensions)


def slice_bounds(instruction: Instruction) -> list[tuple[int, int, int]]:
    """Start, limit and stride along each dimension."""
    found = _SLICE.findall(instruction.required("slice"))
    return [(int(start), int(limit), int(stride or 1)) for start, limit, stride in found]


def padding(pad: Instruction) -> list[tuple[int, int, int]]:
    """Low, high and interior padding along each dimension."""
    text = pad.required("padding")
    if not re.fullmatch(r"(?:-?\d+_-?\d+(?:_\d+)?(?:x|$))+", text):
        raise pad.error(f"padding={text[:40]} is not of the form 0_1x2_2")
    parts = ([*map(int, part.split("_")), 0] for part in text.rstrip("x").split("x"))
    return [(part[0], part[1], part[2]) for part in parts]


def frontend_attributes(instruction: Instruction) -> dict[str, str]:
    """Those whose values are quoted text."""
    return dict(re.findall(r'(\w+)="([^"]*)"', instruction.attr("frontend_attributes") or ""))


def reducer_opcode(reduction: Instruction) -> str | None:
    """The opcode of its `to_apply`, if that is one operation on both its parameters."""
    reducer = reduction.callee("to_apply")
    root, parameters = reducer.root, reducer.parameters
    return root.opcode if len(parameters) == 2 and set(root.operands) == set(parameters) else None


def is_elided(constant: Instruction) -> bool:
    """Whether the dump left this constant's values out. Such a constant is unknown, not zero."""
    return constant.opcode == "constant" and "..." in constant.payload


def constant_values(constant: Instruction) -> list[int | float] | None:
    """A constant's elements in row-major order. None if elided, complex, a tuple or not a constant."""
    if constant.opcode != "constant" or is_elided(constant) or constant.shape.is_tuple:
        return None
    words = _NUMBER.findall(_COMMENT.sub("", constant.payload))
    try:
        values = [_number(word) for word in words]
    except ValueError:
        return None
    return values if len(values) == constant.shape.element_count else None


def _number(word: str) -> int | float:
    if word in ("true", "false"):
        return int(word == "true")
    return int(word) if word.lstrip("-").isdigit() and word != "-0" else float(word.partition("(")[0])
