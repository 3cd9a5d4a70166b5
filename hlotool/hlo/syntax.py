"""Scanning of HLO text below the level of an instruction: space, strings, brackets, attributes."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from functools import lru_cache

from hlotool.hlo.limits import MAX_NESTING

CUT_SHORT = "the text ends"

STRING = r'"(?:[^"\\]++|\\[\s\S])*+"'
NAME = r"[A-Za-z_][\w.\-]*"
_SPACE = r"(?:\s++|//[^\n]*+|/\*[\s\S]*?\*/)*+"


def _braces(depth: int) -> str:
    inner = f"|{_braces(depth - 1)}" if depth else ""
    return rf'\{{(?:[^{{}}"]++|{STRING}{inner})*+\}}'


INDEX_COMMENT = re.compile(r"/\*index=\d+\*/")

_SKIP_SPACE = re.compile(_SPACE)
_ATTRIBUTE_NAME = re.compile(rf"{_SPACE},{_SPACE}({NAME}){_SPACE}={_SPACE}")
# Nearly every value, in one match. The rest go through the loop in `value_end`.
_PLAIN_VALUE = re.compile(rf"(?:{_braces(8)}|{STRING}|[\w.%?>+\-]++)(?=,|\s|\Z)")
_WORD_OR_STRING = re.compile(rf'(?:[^\s,"(){{}}\[\]/]++|/(?![/*])|{STRING})*+')
_BRACKET = re.compile(rf'{STRING}|/\*[\s\S]*?\*/|["(){{}}\[\]]')
# Values with a space or a comma outside any bracket: replica groups over a mesh, and literals.
_VALUE_GOES_ON = re.compile(r"[ \t]*,[ \t]*device_ids=|[ \t]+(?=\{)")
_SCALAR_LITERAL = re.compile(r"[ \t]+(?=[\w(+\-])")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class SyntaxFault(Exception):
    """Malformed text at an offset. Whoever knows the file turns it into an `HloError`."""

    def __init__(self, message: str, position: int, hint: str | None = None) -> None:
        super().__init__(message)
        self.position = position
        self.hint = hint


def skip_space(text: str, position: int) -> int:
    """The offset of the next character that is neither white space nor in a comment."""
    match = _SKIP_SPACE.match(text, position)
    return match.end() if match else position


def expected(what: str, text: str, position: int) -> SyntaxFault:
    if position >= len(text):
        return SyntaxFault(f"{CUT_SHORT} where {what} should follow", len(text.rstrip()))
    found = text[position : position + 24].split("\n")[0]
    return SyntaxFault(f"expected {what}, found {found!r}", position)


def bracket_end(text: str, start: int) -> int:
    """The offset just past the bracket that closes the one at `start`."""
    opened: list[int] = []
    for match in _BRACKET.finditer(text, start):
        token = match.group()
        if token in _CLOSERS:
            opened.append(match.start())
            if len(opened) > MAX_NESTING:
                raise SyntaxFault(f"brackets nest more than {MAX_NESTING} deep", match.start())
        elif token == '"':
            raise SyntaxFault(f"{CUT_SHORT} inside the string that starts here", match.start())
        elif len(token) == 1:
            opener = opened.pop()
            if _CLOSERS[text[opener]] != token:
                raise SyntaxFault(f"this {text[opener]!r} is closed by a {token!r}", opener)
            if not opened:
                return match.end()
    raise SyntaxFault(f"{CUT_SHORT} before this {text[start]!r} is closed", start)


def value_end(text: str, start: int, name: str) -> int:
    """The offset just past the value of attribute `name`, which begins at `start`."""
    if plain := _PLAIN_VALUE.match(text, start):
        return plain.end()
    position = start
    while True:
        word = _WORD_OR_STRING.match(text, position)
        position = word.end() if word else position
        character = text[position : position + 1]
        if character in _CLOSERS:
            position = bracket_end(text, position)
        elif character == '"':
            raise SyntaxFault(f"{CUT_SHORT} inside the string that starts here", position)
        elif position == start:
            raise expected(f"a value for {name}", text, position)
        elif more := _VALUE_GOES_ON.match(text, position) or (
            name == "literal" and text[position - 1] in "]}" and _SCALAR_LITERAL.match(text, position)
        ):
            position = more.end()
        else:
            return position


def next_attribute(text: str, position: int) -> tuple[str, int] | None:
    """The name of the `, name=` at `position` and the offset of its value, if one is there."""
    match = _ATTRIBUTE_NAME.match(text, position)
    return (match.group(1), match.end()) if match else None


@lru_cache(maxsize=256)
def early_attribute(name: str) -> re.Pattern[str]:
    """Matches a list up to a simple value of `name`, if only such values come before. Most lookups end so."""
    simple = r'(?:[\w.%\-]++|\{[\d,]*+\}|"[\w.$]*+")'
    return re.compile(rf"(?:, [\w\-]++={simple})*?, {re.escape(name)}=({simple})(?=,|\Z)")


def scan_attributes(text: str) -> Iterator[tuple[str, str]]:
    """Each name and undecoded value of a whole `, a=1, b={2}` list."""
    position = 0
    while found := next_attribute(text, position):
        name, start = found
        position = value_end(text, start, name)
        yield name, text[start:position]
    position = skip_space(text, position)
    if position < len(text):
        raise expected("', name=value'", text, position)


def unquote(value: str) -> str:
    """The content of a C-escaped string. Anything that isn't quoted is returned as it is."""
    if not value.startswith('"'):
        return value
    content = value[1:-1]
    if "\\" not in content:
        return content
    try:
        return codecs.escape_decode(content.encode("utf-8", "replace"))[0].decode("utf-8", "replace")
    except ValueError:
        return content
