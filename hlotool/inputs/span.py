"""A stretch of the user's text, and the HLO in it.

What is not HLO is blanked rather than removed, so the parser's lines and columns are the user's.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from hlotool.inputs import extent, wrappers
from hlotool.inputs.choice import Dump
from hlotool.inputs.machine import hints_in_comment

_MAX_QUOTING = 3
_ESCAPED_OPENING = re.compile(r"\{(?:\\+r)?\\+n")
_NEXT_FILLED_LINE = re.compile(r"\n(.*\S.*)")


@dataclass(frozen=True, slots=True)
class Span:
    """The text is not copied until it has to be changed."""

    text: str
    start: int
    end: int
    source: str | None
    quoting: int = 0  # how many string literals it was inside

    def find(self, word: str) -> int:
        return self.text.find(word, self.start, self.end)

    def search(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Looks only at the start, so that a large file of something else is refused quickly."""
        return pattern.search(self.text, self.start, min(self.end, self.start + extent.SEARCH_CHARACTERS))

    def line_of(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def prefix_at(self, position: int) -> str:
        return self.text[extent.line_start(self.text, position) : position]

    def in_place(self, body: str) -> str:
        """`body`, moved to the line and column at which this span starts."""
        return "\n" * (self.line_of(self.start) - 1) + " " * len(self.prefix_at(self.start)) + body

    def is_escaped_at(self, position: int) -> bool:
        """Whether the module at `position` opens a computation with a written-out newline."""
        newline = self.text.find("\n", position, self.end)
        opening = _ESCAPED_OPENING.search(self.text, position, newline if newline >= 0 else self.end)
        return opening is not None and self.quoting < _MAX_QUOTING

    def unquoted(self, position: int, line: int) -> tuple[Span, int]:
        """The value of the string literal that `position`, on `line`, is in, and where the literal ends."""
        start = max(self.start, self.text.rfind("\n", self.start, position) + 1)
        value, end = wrappers.string_literal(self.text, start, position)
        value = wrappers.normalise(value)
        source = self.source
        if not self.quoting:
            source = f"{source or 'the text'} (the string on line {line})"
        return Span(value, 0, len(value), source, self.quoting + 1), end

    def without_prefixes_like(self, position: int) -> Span:
        """Less what stands before `position` on its line, and as much of that as leads other lines."""
        prefix = self.prefix_at(position)
        if not prefix.strip():
            return self
        text = self.text
        following = _NEXT_FILLED_LINE.search(text, position, self.end)
        start = min(self.start, position - len(prefix))
        body = text[start : position - len(prefix)] + " " * len(prefix) + text[position : self.end]
        body = wrappers.blank_prefixes(body, prefix, following[1] if following else "")
        lines_before = "\n" * (self.line_of(start) - 1)
        return replace(self, text=lines_before + body, start=len(lines_before), end=len(lines_before + body))

    def read_hlo(self) -> Dump:
        """The module that starts where this span does."""
        text, start, end = self.text, self.start, self.end
        hints = hints_in_comment(text, start)
        is_first = extent.skip_comments(text, 0, end) == extent.skip_comments(text, start, end)
        if is_first and extent.end_of_hlo(text, start, end) == len(text):
            return Dump(text, self.source, hints, is_excerpt=self.quoting > 0)
        bare = self.without_prefixes_like(start)
        body = wrappers.blank_chatter(
            bare.text[bare.start : extent.end_of_fence(bare.text, bare.start, bare.end)]
        )
        body = bare.in_place(body[: extent.end_of_hlo(body, 0, len(body))].rstrip())
        last = body.count("\n") + 1
        note = f"Took the HLO on lines {self.line_of(start)} to {last}."
        return Dump(body, self.source, hints, [note], is_excerpt=True)
