"""Takes off what terminals, logs and string literals put around each line of a dump."""

from __future__ import annotations

import re

from hlotool.inputs.extent import line_end

_TERMINAL_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Web pages and chat tools put in no-break spaces, zero-width spaces and stray byte order marks.
_LOOKALIKES = {"\xa0": " ", "\u202f": " ", "\u200b": "", "\ufeff": ""}
_LOOKALIKES_OUTSIDE_STRINGS = re.compile(rf'"(?:[^"\\\n]|\\.)*+"|[{"".join(_LOOKALIKES)}]')

_PREFIX_TOKENS = re.compile(r"\d+|[ \t]+|[A-Za-z_]+|.")
_LONGEST_PREFIX = 400
# Rows of the source tables and later lines of an attribute are printed back as they are written.
_PADDING_THAT_WOULD_STAY = re.compile(r'^ +(?=\d+ ["{]|"|\}[},])', re.MULTILINE)
_LOG_LINE = re.compile(r"^(?:[IWEF]\d{4} |\d{4}-\d\d-\d\d[ T])\d\d:\d\d:\d\d.*", re.MULTILINE)
_HASH_COMMENT = re.compile(r"^[ \t]*#(?: .*|#.*|[A-Z]+.*)?$", re.MULTILINE)

# The apostrophe in a word opens no string, but the one in b'...' does.
_STRING = re.compile(r"""(?<!\\)(["`]|(?<!\w\w)')((?:[^\\\n"'`]++|\\.|(?!\1)["'`])*+)\1?""")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))")
_SURROGATES = re.compile("[\ud800-\udbff][\udc00-\udfff]|[\ud800-\udc7f\udd00-\udfff]")
_ESCAPED_LETTERS = {"n": "\n", "r": "\r", "t": "\t"}


def normalise(text: str) -> str:
    """Plain newlines and spaces. Text that has them already is returned uncopied."""
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text:
        text = _TERMINAL_COLOURS.sub("", text)
    if not text.isascii() and any(character in text for character in _LOOKALIKES):
        text = _LOOKALIKES_OUTSIDE_STRINGS.sub(lambda match: _LOOKALIKES.get(match[0], match[0]), text)
    return text.rstrip("\0\x1a")


def blank_prefixes(text: str, prefix: str, other_line: str) -> str:
    """Put spaces for whatever leads every line, so that columns stay true.

    `prefix` is what came before the HLO on one line. As much of it as `other_line` repeats, with any
    numbers, is taken for the log's: no list of log formats is needed.
    """
    shared = []
    for ours, theirs in zip(_token_patterns(prefix), _token_patterns(other_line), strict=False):
        if ours != theirs:
            break
        shared.append(ours)
    # Indentation is the dump's own, and a line number's padding comes and goes.
    pattern = "".join(shared).removesuffix("[ \t]*")
    if not pattern:
        return text
    text = re.sub(f"^[ \t]*{pattern}", lambda match: " " * len(match[0]), text, flags=re.MULTILINE)
    return _PADDING_THAT_WOULD_STAY.sub("", text)


def blank_chatter(text: str) -> str:
    """Empty the lines that another thread logged in between, and `# ` comments."""
    return _HASH_COMMENT.sub("", _LOG_LINE.sub("", text))


def string_literal(text: str, start: int, position: int) -> tuple[str, int]:
    """The value of the JSON, Python or JavaScript string that `position` is in, and where it ends.

    `start` is outside any string on the same line. Without quotes, the string is the rest of the line.
    """
    literal = next((each for each in _STRING.finditer(text, start) if each.end() > position), None)
    if literal and literal.start() < position:
        body, end = literal[2], literal.end()
    else:
        end = line_end(text, position)
        body = text[start:end]
    return _SURROGATES.sub(_join_surrogates, _ESCAPE.sub(_unescape, body)), end


def _token_patterns(line: str) -> list[str]:
    tokens = _PREFIX_TOKENS.findall(line[:_LONGEST_PREFIX].lstrip())
    return [
        r"\d++" if each.isdecimal() else "[ \t]*" if each.isspace() else re.escape(each) for each in tokens
    ]


def _unescape(match: re.Match[str]) -> str:
    if code := match[1] or match[2]:
        return chr(int(code, 16))
    return _ESCAPED_LETTERS.get(match[3], match[3])


def _join_surrogates(match: re.Match[str]) -> str:
    return match[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
