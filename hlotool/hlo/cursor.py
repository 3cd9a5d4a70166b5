"""A position in HLO text, with the small steps that the parser takes through it."""

from __future__ import annotations

import re

from hlotool.hlo.shape import Shape, scan_shape, starts_array_shape
from hlotool.hlo.syntax import NAME, bracket_end, expected, next_attribute, skip_space, value_end

_NAME = re.compile(rf"%?({NAME})")


class Cursor:
    """Every step first skips white space and comments."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self._counted_to = 0
        self._line = 1

    def place(self, position: int) -> tuple[int, int]:
        """The line and column of an offset. Cheap when offsets are asked for in order."""
        if position >= self._counted_to:
            self._line += self.text.count("\n", self._counted_to, position)
        else:
            self._line -= self.text.count("\n", position, self._counted_to)
        self._counted_to = position
        return self._line, position - self.text.rfind("\n", 0, position)

    def jump(self, position: int, line: int) -> None:
        """Moves to an offset whose line the caller has counted."""
        self.position = self._counted_to = position
        self._line = line

    def skip(self) -> int:
        self.position = skip_space(self.text, self.position)
        return self.position

    def at_end(self) -> bool:
        return self.skip() >= len(self.text)

    def at(self, literal: str) -> bool:
        return self.text.startswith(literal, self.skip())

    def at_shape(self) -> bool:
        return self.at("(") or self.at("b(") or starts_array_shape(self.text, self.position)

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.skip())

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = self.peek(pattern)
        if match:
            self.position = match.end()
        return match

    def accept(self, literal: str) -> bool:
        found = self.at(literal)
        if found:
            self.position += len(literal)
        return found

    def expect(self, literal: str, what: str | None = None) -> None:
        if not self.accept(literal):
            raise expected(what or repr(literal), self.text, self.position)

    def name(self, what: str) -> str:
        match = self.take(_NAME)
        if not match:
            raise expected(what, self.text, self.position)
        return match.group(1)

    def shape(self) -> Shape:
        shape, self.position = scan_shape(self.text, self.skip())
        return shape

    def bracketed(self) -> str:
        """What is between the bracket here and the one that closes it."""
        start = self.skip()
        self.position = bracket_end(self.text, start)
        return self.text[start + 1 : self.position - 1]

    def attribute_name(self) -> str | None:
        """Steps over `, name=` if that comes next."""
        found = next_attribute(self.text, self.position)
        if not found:
            return None
        name, self.position = found
        return name

    def attribute_value(self, name: str) -> str:
        start, self.position = self.position, value_end(self.text, self.position, name)
        return self.text[start : self.position]

    def attributes(self) -> dict[str, str]:
        found = {}
        while name := self.attribute_name():
            found[name] = self.attribute_value(name)
        return found
