"""Where HLO starts and stops in text that holds other things too."""

from __future__ import annotations

import re

_NAME = r"%?[\w.\-]++"
_SHAPE = r"(?:\(\s*+)*+(?:/\*index=\d+\*/)?(?:[a-z]\w*+\[|(?<=\()\))"
SHAPED_INSTRUCTION = re.compile(rf"[ \t]*+(?:ROOT +)?{_NAME}[ \t]*=[ \t]*{_SHAPE}")
# Hand-written modules leave shapes out, or put a whole computation on a line.
_INSTRUCTION = re.compile(
    rf"[ \t]*+(?:(?:ENTRY +)?{_NAME}[^={{\n]*+\{{[ \t]*)?(?:ROOT +)?{_NAME}[ \t]*="
    rf"[ \t]*(?:{_SHAPE}|[a-z][a-z\-]*\()"
)
_FIRST_LINE = re.compile(
    rf"^[ \t]*+(?:FileNames$|ENTRY\b|{_NAME}[ \t]*(?:\(.*\)[ \t]*->.*)?\{{[ \t]*(?://.*)?$"
    rf"|{_NAME}[ \t]*\([ \t]*(?:{_NAME}:[ \t]*{_SHAPE}|$))|^{_INSTRUCTION.pattern}",
    re.MULTILINE,
)
_CLOSING_BRACE = re.compile(
    r"""^[ \t]*\}(?:, *execution_thread="[^"]*")?(?=[ \t]*(?:$|//|/\*|[`'"]))(?!\s*[},])""", re.MULTILINE
)
_ENTRY = re.compile(r"^[ \t]*ENTRY\b", re.MULTILINE)
_COMPUTATION_OPENING = re.compile(rf"ENTRY\b|{_NAME}[ \t]*(?:[({{]|\Z)|%")
_COMMENTS = re.compile(r"(?:\s++|//.*+|/\*(?s:.*?)\*/)*+")

# How far into a text that has no HloModule line we look for the first line of HLO.
SEARCH_CHARACTERS = 4 << 20


def skip_comments(text: str, start: int, end: int) -> int:
    match = _COMMENTS.match(text, start, end)
    return match.end() if match else start


def line_start(text: str, position: int) -> int:
    return text.rfind("\n", 0, position) + 1


def line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return end if end >= 0 else len(text)


def first_line_of_hlo(text: str, start: int, end: int) -> int | None:
    start = line_start(text, skip_comments(text, start, end))
    match = _FIRST_LINE.search(text, start, min(end, start + SEARCH_CHARACTERS))
    return match.start() if match else None


def last_instruction(text: str, start: int, end: int) -> int | None:
    """Searches from the end, so that a whole dump costs a line or two."""
    while (equals := text.rfind("=", start, end)) >= 0:
        end = max(start, text.rfind("\n", start, equals) + 1)
        if _INSTRUCTION.match(text, end):
            return end
    return None


def end_of_fence(text: str, start: int, end: int) -> int:
    """Where the Markdown block that `start` may be in stops."""
    tick = text.find("`", start, end)  # one character is far quicker to rule out than three
    fence = re.compile(r"^[ \t>]*```|```[ \t]*$", re.MULTILINE)
    match = fence.search(text, max(start, line_start(text, tick)), end) if tick >= 0 else None
    return match.start() if match else end


def end_of_hlo(text: str, start: int, end: int) -> int:
    """Just past the last computation. A module cut short keeps its stump, for the parser to report."""
    instruction = last_instruction(text, start, end)
    closing = None if instruction is None else _CLOSING_BRACE.search(text, instruction, end)
    if closing is None:
        return end
    rest = skip_comments(text, closing.end(), end)
    if rest == end:
        return end
    is_stump = _COMPUTATION_OPENING.match(text, rest, end) and not _ENTRY.search(text, start, rest)
    return end if is_stump else closing.end()
