"""Finds the modules in text: a dump, a log, a paste, a test file or a string literal.

What is not HLO is blanked rather than removed, so the parser's lines and columns are the user's.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from hlotool.hlo.errors import HloError
from hlotool.inputs import converted, extent, protos, wrappers
from hlotool.inputs.choice import Candidate, Dump
from hlotool.inputs.machine import hints_in_comment
from hlotool.inputs.oom import labelled_instructions
from hlotool.inputs.raw import FORMS_HINT

MAX_MODULES = 100_000
_MAX_QUOTING = 3

_SEPARATOR = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)
_NAMED_HEADER = re.compile(r"HloModule[ \t]+%?([\w.\-]+)(?=[ \t]*(?:[,:]|$|\\r|\\n))", re.MULTILINE)
_TEST_DIRECTIVE = re.compile(r"\s*(?://|#|;).*\b(?:CHECK|RUN\b|[A-Z\-]+: *$)")
_HEADER_ATTRIBUTE = re.compile(r", (?:entry_computation_layout|is_scheduled|num_partitions)=")
_MLIR_START = re.compile(r'^[ \t]*(?:#\w+ = |module\b.*\{|"builtin\.module"|func\.func )', re.MULTILINE)
# The comments of an HLO test may quote MLIR.
_MLIR_SIGN = re.compile(r"^(?![ \t]*(?://|# *CHECK)).*(?:func\.func|module @)", re.MULTILINE)
_MLIR_NAME = re.compile(r'module @"?([\w.\-]+)')
_PROTO_TEXT = re.compile(r"^[ \t]*computations:? *[{<]\s*name:", re.MULTILINE)
_PROTO_TEXT_NAME = re.compile(r'^\s*name: "([^"]*)"', re.MULTILINE)


@dataclass(frozen=True, slots=True)
class _Span:
    """A stretch of the user's text. It is not copied until it has to be changed."""

    text: str
    start: int
    end: int
    source: str | None
    quoting: int = 0

    def find(self, word: str) -> int:
        return self.text.find(word, self.start, self.end)

    def line_of(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def in_place(self, body: str) -> str:
        """`body`, moved to the line and column at which this span starts."""
        column = self.start - extent.line_start(self.text, self.start)
        return "\n" * (self.line_of(self.start) - 1) + " " * column + body

    def without_prefixes(self) -> str:
        """The span's text, less whatever leads its first line and is repeated on the next."""
        prefix = self.text[extent.line_start(self.text, self.start) : self.start]
        body = self.text[self.start : self.end]
        if not prefix.strip():
            return body
        following = re.search(r"\n(.*\S.*)", body)
        first, newline, rest = body.partition("\n")
        return first + newline + wrappers.blank_prefixes(rest, prefix, following[1] if following else "")


def modules_in_text(text: str, source: str | None) -> list[Candidate]:
    text = wrappers.normalise(text)
    found = list(itertools.islice(_modules(_Span(text, 0, len(text), source)), MAX_MODULES + 1))
    if len(found) > MAX_MODULES:
        hint = "Give a file with only the module that you want."
        raise HloError(f"holds more than the limit of {MAX_MODULES:,} modules", source=source, hint=hint)
    if not found:
        raise _nothing_found(text, source)
    return found


def _nothing_found(text: str, source: str | None) -> HloError:
    position = extent.skip_comments(text, 0, len(text))
    if position == len(text):
        message = "is empty but for comments" if text.strip() else "is empty"
        return HloError(f"the input {message}", source=source, line=1, column=1, hint=FORMS_HINT)
    if '"traceEvents"' in text[:4096]:
        hint = "Give the .xplane.pb beside it, or pass this one to `hlotool compare`."
        return HloError("a trace holds times but no module", source=source, hint=hint)
    sample = text[position : position + 40].partition("\n")[0]
    return HloError(
        f"found no HLO: the text starts with {sample!r}",
        source=source,
        line=text.count("\n", 0, position) + 1,
        column=position - extent.line_start(text, position) + 1,
        hint=FORMS_HINT,
    )


def _modules(whole: _Span) -> Iterator[Candidate]:
    for section in _sections(whole):
        yield from _with_headers(section) or _without_header(section)


def _sections(span: _Span) -> Iterator[_Span]:
    """The parts of a test file, which has `// -----` between them."""
    start = span.start
    if (first := span.find("// -----")) >= 0:
        for separator in _SEPARATOR.finditer(span.text, extent.line_start(span.text, first)):
            yield replace(span, start=start, end=separator.start())
            start = separator.end()
    yield replace(span, start=start)


def _with_headers(section: _Span) -> list[Candidate]:
    text = section.text
    starts = list(itertools.islice(_headers(section), MAX_MODULES + 1))
    found: list[Candidate] = []
    mentions: list[Candidate] = []
    quoted_until = 0
    for start, following in itertools.pairwise([*starts, None]):
        if start < quoted_until:
            continue
        if _is_escaped(section, start):
            inner, quoted_until = _unquoted(section, start)
            found += _modules(inner)
            continue
        span = replace(
            section, start=start, end=extent.line_start(text, following) if following else section.end
        )
        header = _NAMED_HEADER.match(text, start)
        candidate = Candidate(header[1] if header else "unnamed", span.end - start, partial(_read_hlo, span))
        # A log may name a module that it doesn't print.
        has_body = text.find("=", extent.line_end(text, start), span.end) >= 0
        (found if has_body else mentions).append(candidate)
    return found or mentions


def _headers(span: _Span) -> Iterator[int]:
    text, position = span.text, span.start
    while (position := text.find("HloModule", position, span.end)) >= 0:
        # Only the near part of the line matters, and a JSON file is one line.
        prefix = text[max(0, position - 400) : position].rpartition("\n")[2]
        if not prefix.strip() or (
            _NAMED_HEADER.match(text, position) and _is_wrapper(span, position, prefix)
        ):
            yield position
        position += 1


def _is_wrapper(span: _Span, position: int, prefix: str) -> bool:
    """Whether what precedes `HloModule` wraps a module, rather than being part of one."""
    text = span.text
    if _TEST_DIRECTIVE.match(prefix) or extent.SHAPED_INSTRUCTION.match(
        text, extent.line_start(text, position)
    ):
        return False
    # One line that is commented out is a comment; a paste is commented all the way down.
    is_comment = prefix.lstrip().startswith(("//", "/*")) and "*/" not in prefix
    return not is_comment or extent.last_instruction(text, span.start, span.end) is None


def _is_escaped(span: _Span, position: int) -> bool:
    """Whether the module at `position` opens a computation without leaving its line."""
    opening = re.compile(r"\{(?:\\+r)?\\+n")
    end = min(span.end, extent.line_end(span.text, position))
    return span.quoting < _MAX_QUOTING and opening.search(span.text, position, end) is not None


def _unquoted(span: _Span, position: int) -> tuple[_Span, int]:
    value, end = wrappers.string_literal(span.text, extent.line_start(span.text, position), position)
    value = wrappers.normalise(value)
    source = (
        span.source
        if span.quoting
        else f"{span.source or 'text'} (the string on line {span.line_of(position)})"
    )
    return _Span(value, 0, len(value), source, span.quoting + 1), end


def _read_hlo(span: _Span) -> Dump:
    text = span.text
    hints = hints_in_comment(text, span.start)
    is_bare = span.end == len(text) and extent.skip_comments(text, 0, span.end) >= span.start
    if is_bare and extent.end_of_hlo(text, span.start, span.end) == span.end:
        return Dump(text, span.source, hints)
    body = span.without_prefixes()
    body = wrappers.blank_chatter(body[: extent.end_of_fence(body, 0, len(body))])
    body = body[: extent.end_of_hlo(body, 0, len(body))].rstrip()
    first = span.line_of(span.start)
    last = first + body.count("\n")
    return Dump(span.in_place(body), span.source, hints, [f"Took the HLO on lines {first} to {last}."])


def _without_header(section: _Span) -> list[Candidate]:
    text = section.text
    if section.find("computations") >= 0 and _PROTO_TEXT.search(text, section.start, section.end):
        name = _PROTO_TEXT_NAME.search(text, section.start, section.end)
        return [_convertible(section, name, protos.read_proto_text)]
    if section.find("XLA label:") >= 0 and section.find("ENTRY ") < 0:
        return labelled_instructions(text, section.start, section.end, section.source)
    is_mlir = (
        _MLIR_SIGN.search(text, section.start, min(section.end, section.start + extent.SEARCH_CHARACTERS))
        is not None
    )
    landmarks = ("module @", "module {", "func.func") if is_mlir else ("ENTRY ",)
    landmark = next((position for word in landmarks if (position := section.find(word)) >= 0), None)
    if landmark is not None:
        if _is_escaped(section, landmark):
            return list(_modules(_unquoted(section, landmark)[0]))
        section = _without_prefix_of(section, landmark)
    return _mlir_modules(section) if is_mlir else _headerless_module(section)


def _without_prefix_of(section: _Span, landmark: int) -> _Span:
    text = section.text
    prefix = text[extent.line_start(text, landmark) : landmark]
    if not prefix.strip() or prefix.lstrip().startswith("//") or _TEST_DIRECTIVE.match(prefix):
        return section
    following = extent.line_end(text, landmark) + 1
    body = wrappers.blank_prefixes(
        text[section.start : section.end], prefix, text[following : following + 400]
    )
    if "}" not in prefix:  # else the landmark follows HLO on its line
        offset = landmark - section.start
        body = body[: offset - len(prefix)] + " " * len(prefix) + body[offset:]
    return replace(section, text=text[: section.start] + body + text[section.end :])


def _mlir_modules(section: _Span) -> list[Candidate]:
    text = section.text
    first = _MLIR_START.search(text, section.start, section.end)
    if first is None:
        return _headerless_module(section)
    span = replace(section, start=first.start(), end=extent.end_of_fence(text, first.start(), section.end))
    return [_convertible(span, _MLIR_NAME.search(text, span.start, span.end), converted.from_stablehlo)]


def _convertible(
    span: _Span, name: re.Match[str] | None, convert: Callable[[str, str | None], Dump]
) -> Candidate:
    def read() -> Dump:
        return convert(span.in_place(span.text[span.start : span.end]), span.source)

    return Candidate(name[1] if name else "unnamed", span.end - span.start, read)


def _headerless_module(section: _Span) -> list[Candidate]:
    text = section.text
    start = extent.first_line_of_hlo(text, section.start, section.end)
    if start is None or all(text.find(sign, start, section.end) < 0 for sign in ("=", "ENTRY")):
        return []
    # Going on without the header would time the module as unscheduled, or on one device.
    before = extent.skip_comments(text, section.start, start)
    if stump := _HEADER_ATTRIBUTE.search(text, before, start):
        raise HloError(
            "this looks like the module's header, but it doesn't start with `HloModule NAME`",
            source=section.source,
            line=section.line_of(stump.start()),
            column=1,
            hint="Copy the dump again from its first character.",
        )
    return [Candidate("unnamed", section.end - start, partial(_read_hlo, replace(section, start=start)))]
