"""Shapes and layouts, and the bytes that they take once padded to their tiles."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from hlotool.hlo.errors import HloError
from hlotool.hlo.limits import MAX_ELEMENTS, MAX_NESTING
from hlotool.hlo.syntax import INDEX_COMMENT, SyntaxFault, expected, skip_space

_DTYPE = r"(?:pred|token|opaque|bf16|[suc]\d{1,3}|f\d{1,2}(?:e\d+m\d+\w*)?)"
_LAYOUT = r"\{[\d, ]*(?::(?:[^{}]++|\{[^{}]*+\})*+)?\}"
_ARRAY = re.compile(rf"({_DTYPE}) ?\[([^\[\]\n]*+)\](?: ?({_LAYOUT}))?")
_COMMENT = re.compile(r"/\*.*?\*/")
_INNER_TUPLE = re.compile(r"[( /]\(")
_DIMENSION = re.compile(r"(<=)?\s*(\d{1,19})|\?")
_LAYOUT_FIELD = re.compile(r"([A-Z]+|[#*])((?:\([^()]*\))+)")
_BITS_OF_UNSIZED_TYPES = {"pred": 8, "token": 0, "opaque": 0, "tuple": 0}


@lru_cache(maxsize=256)
def dtype_bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    return int(width.group()) if width else _BITS_OF_UNSIZED_TYPES[dtype]


def is_float(dtype: str) -> bool:
    return dtype.startswith(("f", "bf"))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """`{1,0:T(8,128)S(1)}`: the order of dimensions, then `details`, which are kept as written."""

    minor_to_major: tuple[int, ...]
    details: str = ""

    @cached_property
    def _fields(self) -> dict[str, list[list[int]]]:
        own = self.details.partition("P(")[0]
        return {
            key: [
                [int(n) if n.isdigit() else -1 for n in part.split(",")] for part in value[1:-1].split(")(")
            ]
            for key, value in _LAYOUT_FIELD.findall(own.replace(" ", ""))
        }

    @property
    def tiles(self) -> tuple[tuple[int, ...], ...]:
        """Outermost first. -1 stands for `*`, a dimension that is merged into the next."""
        return tuple(tuple(tile) for tile in self._fields.get("T", ()))

    @property
    def memory_space(self) -> int:
        return self._fields.get("S", [[0]])[0][0]

    @property
    def element_bits(self) -> int:
        """The packed size of an element, or 0 where the layout doesn't give one."""
        return max(self._fields.get("E", [[0]])[0][0], 0)

    def __str__(self) -> str:
        order = ",".join(map(str, self.minor_to_major))
        return f"{{{order}:{self.details}}}" if self.details else f"{{{order}}}"


@dataclass(frozen=True)
class Shape:
    """An array's type, or, with `dtype == "tuple"`, a tuple of `elements`."""

    dtype: str
    dims: tuple[int, ...] = ()
    layout: Layout | None = None
    elements: tuple[Shape, ...] = ()
    dynamic: tuple[str, ...] = ()
    """Empty for a static shape. Else, for each dimension: "", "<=" (bounded) or "?" (counted as 1)."""
    is_buffer: bool = False
    """Written `b(f32[8])`: an array that custom calls update in place."""

    @staticmethod
    def parse(text: str) -> Shape:
        try:
            return shape_from_text(text.strip())
        except SyntaxFault as fault:
            raise HloError(f"{text!r} is not a shape: {fault}", hint="Write one as f32[8,128].") from None

    @staticmethod
    def tuple_of(elements: Iterable[Shape]) -> Shape:
        return Shape("tuple", elements=tuple(elements))

    @property
    def is_tuple(self) -> bool:
        return self.dtype == "tuple"

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        if self.layout and len(self.layout.minor_to_major) == self.rank:
            return self.layout.minor_to_major
        return tuple(reversed(range(self.rank)))

    @cached_property
    def memory_space(self) -> int:
        return self.layout.memory_space if self.layout else 0

    @cached_property
    def element_count(self) -> int:
        return sum(e.element_count for e in self.elements) if self.is_tuple else math.prod(self.dims)

    @cached_property
    def unpadded_bytes(self) -> int:
        if self.is_tuple:
            return sum(element.unpadded_bytes for element in self.elements)
        return -(-self.element_count * dtype_bits(self.dtype) // 8)

    @cached_property
    def size_bytes(self) -> int:
        """The bytes that it takes in memory, with the padding of its layout's tiles."""
        if self.is_tuple:
            return sum(element.size_bytes for element in self.elements)
        if not self.layout or not self.layout.tiles:
            return self.unpadded_bytes
        tile = self.layout.tiles[0]
        sizes = [1] * len(tile) + [self.dims[d] for d in reversed(self.minor_to_major)]
        count, merged = math.prod(sizes[: -len(tile)]), 1
        for size, side in zip(sizes[-len(tile) :], tile, strict=True):
            merged *= size
            if side > 0:
                count, merged = count * round_up(merged, side), 1
        return -(-count * merged * (self.layout.element_bits or dtype_bits(self.dtype)) // 8)

    def leaves(self) -> Iterator[Shape]:
        """The arrays in it, through any tuples."""
        if self.is_tuple:
            for element in self.elements:
                yield from element.leaves()
        else:
            yield self

    def with_dims(self, dims: Iterable[int]) -> Shape:
        """The same type with other dimensions. The layout is kept if the rank is."""
        dims = tuple(dims)
        return Shape(self.dtype, dims, self.layout if len(dims) == self.rank else None)

    def with_dim(self, dimension: int, size: int) -> Shape:
        return self.with_dims(size if d == dimension else old for d, old in enumerate(self.dims))

    def with_dtype(self, dtype: str) -> Shape:
        """The same dimensions and order. Tiles depend on the type, so they don't carry over."""
        if dtype == self.dtype:
            return self
        return replace(self, dtype=dtype, layout=Layout(self.minor_to_major) if self.dims else None)

    def without_layout(self) -> Shape:
        return self._without_layout

    @cached_property
    def _without_layout(self) -> Shape:
        return replace(self, layout=None, elements=tuple(e.without_layout() for e in self.elements))

    @cached_property
    def bare(self) -> str:
        """The text without layouts, as in `f32[8,128]`."""
        if self.is_tuple:
            return f"({join_indexed([element.bare for element in self.elements])})"
        marks = self.dynamic or ("",) * self.rank
        sizes = ("?" if mark == "?" else f"{mark}{n}" for mark, n in zip(marks, self.dims, strict=True))
        return f"{self.dtype}[{','.join(sizes)}]"

    @cached_property
    def _text(self) -> str:
        if self.is_tuple:
            return f"({join_indexed([str(element) for element in self.elements])})"
        text = f"{self.bare}{self.layout}" if self.layout else self.bare
        return f"b({text})" if self.is_buffer else text

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Shape.parse({self._text!r})"

    def __hash__(self) -> int:
        return hash(self._text)


def join_indexed(items: list[str]) -> str:
    """Joins with commas and, as XLA does, marks every fifth item with its index."""
    if len(items) > 5:
        items = [f"/*index={i}*/{item}" if i and i % 5 == 0 else item for i, item in enumerate(items)]
    return ", ".join(items)


@lru_cache(maxsize=1 << 14)
def shape_from_text(text: str) -> Shape:
    """A dump has few distinct shapes, so each is read once and shared."""
    if text.startswith("(") and text.endswith(")") and not _INNER_TUPLE.search(text):
        # A flat tuple, such as a loop's state, mostly holds shapes that have been read already.
        with suppress(SyntaxFault):
            elements = [shape_from_text(part) for part in INDEX_COMMENT.sub("", text[1:-1]).split(", ")]
            return Shape.tuple_of(elements)
    shape, end = scan_shape(text, 0)
    if end < len(text):
        raise expected("the end of the shape", text, end)
    return shape


def starts_array_shape(text: str, position: int) -> bool:
    return _ARRAY.match(text, position) is not None


def scan_shape(text: str, position: int, depth: int = 0) -> tuple[Shape, int]:
    """The shape at `position` and the offset just past it."""
    if match := _ARRAY.match(text, position):
        try:
            return _array(*match.groups()), match.end()
        except ValueError as error:
            raise SyntaxFault(f"bad shape {match.group()[:80]}: {error}", position) from None
    if text.startswith("b(", position) and (match := _ARRAY.match(text, position + 2)):
        array, end = scan_shape(text, match.start())
        if text.startswith(")", end):
            return replace(array, is_buffer=True), end + 1
    if not text.startswith("(", position):
        raise expected("a shape such as f32[8,128]", text, position)
    if depth >= MAX_NESTING:
        raise SyntaxFault(f"tuples nest more than {MAX_NESTING} deep", position)
    elements: list[Shape] = []
    position = skip_space(text, position + 1)
    while not text.startswith(")", position):
        if elements:
            if not text.startswith(",", position):
                raise expected("',' or ')' in a tuple shape", text, position)
            position = skip_space(text, position + 1)
        element, position = scan_shape(text, position, depth + 1)
        elements.append(element)
        position = skip_space(text, position)
    return Shape.tuple_of(elements), position + 1


@lru_cache(maxsize=1 << 14)
def _array(dtype: str, sizes: str, layout_text: str | None) -> Shape:
    dims, marks = _dimensions(sizes)
    return Shape(dtype, dims, _layout(layout_text, len(dims)) if layout_text else None, dynamic=marks)


@lru_cache(maxsize=1 << 12)
def _dimensions(text: str) -> tuple[tuple[int, ...], tuple[str, ...]]:
    dims, marks = [], []
    for size in _COMMENT.sub("", text).split(",") if text.strip() else ():
        match = _DIMENSION.fullmatch(size.strip())
        if not match:
            raise ValueError(f"{size[:24]!r} is not the size of a dimension")
        dims.append(int(match.group(2) or 1))
        marks.append(match.group(1) or "" if match.group(2) else "?")
    if len(dims) > MAX_NESTING or math.prod(dims) >= MAX_ELEMENTS:
        raise ValueError("it has more elements or dimensions than XLA can hold")
    return tuple(dims), tuple(marks) if any(marks) else ()


@lru_cache(maxsize=1 << 12)
def _layout(text: str, rank: int) -> Layout:
    order, _, details = text[1:-1].partition(":")
    layout = Layout(tuple(int(d) for d in order.replace(",", " ").split()), details)
    if sorted(layout.minor_to_major) != list(range(rank)):
        raise ValueError(f"its layout must name each of its {rank} dimensions once")
    return layout
