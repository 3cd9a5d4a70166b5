"""A small imperative program that can drop what it doesn't need and print itself as Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Line:
    text: str
    uses: tuple[str, ...]
    defines: str | None
    parent: Line | None
    children: list[Line] = field(default_factory=list)
    live: bool = False

    def add(self, text: str, uses: Iterable[object] = (), defines: str | None = None) -> Line:
        """Appends a line to this one's block. One that defines nothing and opens no block is always kept."""
        line = Line(text, tuple(use for use in uses if isinstance(use, str)), defines, self)
        self.children.append(line)
        return line

    def descendants(self) -> Iterator[Line]:
        pending = list(self.children)
        while pending:
            line = pending.pop()
            pending += line.children
            yield line

    def render(self, depth: int = 0) -> Iterator[str]:
        yield " " * depth + self.text
        for child in self.children:
            if child.live:
                yield from child.render(depth + 1)


def mark_live(program: Line) -> None:
    """Marks the lines that have an effect, those that they read from, and the blocks around both."""
    definitions: defaultdict[str | None, list[Line]] = defaultdict(list)
    for line in program.descendants():
        if line.defines or not line.text.endswith(":"):
            definitions[line.defines].append(line)
    pending = definitions.pop(None, [])
    while pending:
        line = pending.pop()
        if not line.live:
            line.live = True
            if line.parent:
                pending.append(line.parent)
            for name in line.uses:
                pending += definitions.pop(name, [])
