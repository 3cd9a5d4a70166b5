"""Just enough of protobuf's wire format to look inside a message whose schema we don't ship."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_EMPTY = memoryview(b"")


class WireError(ValueError):
    """The bytes are not a whole protobuf message."""


class Message:
    """One level of a message, by field number. Nested bytes are views, never copies."""

    __slots__ = ("_fields",)

    def __init__(self, data: bytes | memoryview, most_fields: int | None = None) -> None:
        self._fields: dict[int, list[int | memoryview]] = {}
        fields = _fields(memoryview(data))
        for number, value in itertools.islice(fields, most_fields):
            self._fields.setdefault(number, []).append(value)
        if next(fields, None):
            raise WireError(f"it has over {most_fields:,} fields")

    def integer(self, number: int) -> int:
        value = self._fields.get(number, (0,))[-1]
        return value if isinstance(value, int) else 0

    def blobs(self, number: int) -> list[memoryview]:
        return [value for value in self._fields.get(number, ()) if not isinstance(value, int)]

    def blob(self, number: int) -> memoryview:
        return (self.blobs(number) or [_EMPTY])[-1]

    def text(self, number: int) -> str:
        return str(self.blob(number), "utf-8", "replace")

    def messages(self, number: int) -> Iterator[Message]:
        return map(Message, self.blobs(number))


def varints(packed: memoryview) -> Iterator[int]:
    position = 0
    while position < len(packed):
        value, position = _varint(packed, position)
        yield value


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position, end = 0, len(data)
    while position < end:
        tag, position = _varint(data, position)
        number, kind = tag >> 3, tag & 7
        if number == 0:
            raise WireError("a field has no number")
        if kind == _VARINT:
            value, position = _varint(data, position)
            yield number, value
            continue
        if kind == _LENGTH_DELIMITED:
            length, position = _varint(data, position)
        elif kind in _FIXED_WIDTHS:
            length = _FIXED_WIDTHS[kind]
        else:
            raise WireError("a field is of no known type")
        if position + length > end:
            raise WireError("a field runs past the end")
        yield number, data[position : position + length]
        position += length


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return value, position
        shift += 7
    raise WireError("a number runs past the end")
