"""Finds the modules in text: a dump, a log, a paste, a test file or a string literal."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from hlotool.hlo.errors import HloError
from hlotool.inputs import converted, extent, protos, wrappers
from hlotool.inputs.choice import Candidate, Dump
from hlotool.inputs.oom import labelled_instructions
from hlotool.inputs.raw import FORMS_HINT
from hlotool.inputs.span import Span

MAX_MODULES = 100_000
_LONGEST_INSTRUCTION = 1 << 17
_Item = TypeVar("_Item")

_PYTHON = re.compile(r"^(?:import|from) (?:jax|flax)\b", re.MULTILINE)
_SEPARATOR = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)
_NAMED_HEADER = re.compile(r"HloModule[ \t\xa0]+%?([\w.\-]+)(?=[ \t]*(?:,|$|\\+[rn]))", re.MULTILINE)
_HEADER_ATTRIBUTE = re.compile(r", (?:entry_computation_layout|is_scheduled|num_partitions)=")
# A header's origin_recovery_table quotes whole modules.
_RECOVERY_TABLE_ENTRY = re.compile(r'\},\n\s*"\n\s*\Z')
_TEST_DIRECTIVE = re.compile(r"\s*(?://|#|;).*\b(?:CHECK|RUN\b|[A-Z\-]+: *$)")
# The comments of an HLO test may quote MLIR.
_LANDMARK = re.compile(
    r"^(?![ \t]*(?://|# *CHECK)).*?"
    r"(?:(?P<mlir>module (?:@|attributes )|func\.func)|(?P<hlo>(?<![A-Z_])ENTRY ))",
    re.MULTILINE,
)
_MLIR_START = re.compile(r'^[ \t]*(?:#\w+ = |module\b.*\{|"builtin\.module"|"?func\.func)', re.MULTILINE)
_MLIR_NAME = re.compile(r'module @"?([\w.\-]+)')
_PROTO_TEXT = re.compile(r"computations:? *[{<]\s*name:")
_PROTO_TEXT_NAME = re.compile(r'\bname: "([^"]*)"')


def modules_in_text(text: str, source: str | None) -> list[Candidate]:
    text = wrappers.normalise(text)
    found = _limited(_modules(Span(text, 0, len(text), source)), source)
    if not found:
        raise _nothing_found(text, source)
    return found


def _limited(modules: Iterator[_Item], source: str | None) -> list[_Item]:
    found = list(itertools.islice(modules, MAX_MODULES + 1))
    if len(found) > MAX_MODULES:
        hint = "Give a file with only the module that you want."
        raise HloError(f"holds more than the limit of {MAX_MODULES:,} modules", source=source, hint=hint)
    return found


def _nothing_found(text: str, source: str | None) -> HloError:
    position = extent.skip_comments(text, 0, len(text))
    if position == len(text):
        message = "is empty but for comments" if "/" in text else "is empty"
        return HloError(f"the input {message}", source=source, line=1, column=1, hint=FORMS_HINT)
    if '"traceEvents"' in text[:4096]:
        hint = "Give the .xplane.pb beside it, or pass this one to `hlotool compare`."
        return HloError("a trace holds times but no module", source=source, hint=hint)
    if _PYTHON.search(text, 0, 4096):
        hint = "Make HLO of it with `hlotool dump SCRIPT.py -o step.hlo`, and give that."
        return HloError("this is a Python script, not HLO", source=source, line=1, column=1, hint=hint)
    sample = text[position : position + 40].partition("\n")[0]
    return HloError(
        f"found no HLO: the text starts with {sample!r}",
        source=source,
        line=text.count("\n", 0, position) + 1,
        column=position - extent.line_start(text, position) + 1,
        hint=FORMS_HINT,
    )


def _modules(whole: Span) -> Iterator[Candidate]:
    for section in _limited(_sections(whole), whole.source):
        yield from _with_headers(section) or _without_header(section)


def _sections(span: Span) -> Iterator[Span]:
    """The parts of a test file, which has `// -----` between them."""
    start = span.start
    # Test files are small, so a large dump needn't be searched to its end.
    if (first := span.text.find("// -----", 0, 1 << 18)) >= 0:
        for separator in _SEPARATOR.finditer(span.text, extent.line_start(span.text, first)):
            yield replace(span, start=start, end=separator.start())
            start = separator.end()
    yield replace(span, start=start)


def _with_headers(section: Span) -> list[Candidate]:
    text = section.text
    words = _limited(_header_words(section), section.source)
    starts = [position for position in reversed(words) if _starts_module(section, position)]
    found: list[Candidate] = []
    mentions: list[Candidate] = []
    quoted_until, line = 0, 1
    for start, end in itertools.pairwise([*starts, section.end]):
        if start < quoted_until:
            continue
        if replace(section, end=end).is_escaped_at(start):
            line += text.count("\n", quoted_until, start)
            inner, quoted_until = replace(section, start=max(section.start, quoted_until)).unquoted(
                start, line
            )
            found += _modules(inner)
            continue
        if end != section.end:
            end = max(start, text.rfind("\n", start, end) + 1)
        header = _NAMED_HEADER.match(text, start)
        module = Candidate(
            header[1] if header else "unnamed", end - start, replace(section, start=start, end=end).read_hlo
        )
        # A log may name a module that it doesn't print.
        has_body = text.find("=", text.find("\n", start, end), end) >= 0
        (found if has_body else mentions).append(module)
    return found or mentions


def _header_words(span: Span) -> Iterator[int]:
    """Where `HloModule` stands, from the last: `rfind` is twice as quick as `find`."""
    position = span.end
    while (position := span.text.rfind("HloModule", span.start, position)) >= 0:
        yield position


def _starts_module(span: Span, position: int) -> bool:
    before = span.text[max(0, position - 400) : position]
    if _RECOVERY_TABLE_ENTRY.search(before):
        return False
    prefix = before.rpartition("\n")[2]
    if not prefix.strip():
        return True
    return bool(_NAMED_HEADER.match(span.text, position)) and _is_wrapper(span, position, prefix)


def _is_wrapper(span: Span, position: int, prefix: str) -> bool:
    """Whether what precedes `HloModule` on its line wraps a module, rather than being part of one."""
    horizon = max(0, position - _LONGEST_INSTRUCTION)  # a JSON file of many modules is all one line
    line = max(horizon, span.text.rfind("\n", horizon, position) + 1)
    if _TEST_DIRECTIVE.match(prefix) or extent.SHAPED_INSTRUCTION.match(span.text, line):
        return False
    # Among live instructions a comment is only a comment; a paste is commented all the way down.
    is_comment = prefix.lstrip().startswith(("//", "/*")) and "*/" not in prefix
    return not is_comment or extent.last_instruction(span.text, span.start, span.end) is None


def _without_header(section: Span) -> list[Candidate]:
    if section.search(_PROTO_TEXT):
        return [_convertible(section, _PROTO_TEXT_NAME, protos.read_proto_text)]
    landmark = section.search(_LANDMARK)
    if landmark is None:
        labels = labelled_instructions(section.text, section.start, section.end, section.source)
        return labels or _headerless_module(section)
    position = landmark.start("mlir" if landmark["mlir"] else "hlo")
    if section.is_escaped_at(position):
        return list(_modules(section.unquoted(position, section.line_of(position))[0]))
    # A brace before it means that the landmark follows HLO on its line, not a log's prefix.
    if not any(brace in section.prefix_at(position) for brace in "{}"):
        section = section.without_prefixes_like(position)
    first = section.search(_MLIR_START) if landmark["mlir"] else None
    if first is None:
        return _headerless_module(section)
    end = extent.end_of_fence(section.text, first.start(), section.end)
    return [
        _convertible(replace(section, start=first.start(), end=end), _MLIR_NAME, converted.from_stablehlo)
    ]


def _convertible(span: Span, name: re.Pattern[str], convert: Callable[[str, str | None], Dump]) -> Candidate:
    def read() -> Dump:
        dump = convert(span.in_place(span.text[span.start : span.end]), span.source)
        before, after = span.text[: span.start], span.text[span.end :]
        return replace(dump, is_excerpt=bool(span.quoting or before.strip() or after.strip()))

    named = span.search(name)
    return Candidate(named[1] if named else "unnamed", span.end - span.start, read)


def _headerless_module(section: Span) -> list[Candidate]:
    text = section.text
    start = extent.first_line_of_hlo(text, section.start, section.end)
    if start is None or all(text.find(sign, start, section.end) < 0 for sign in ("=", "ENTRY")):
        return []
    # Going on without the header would time the module as unscheduled, or on one device.
    if stump := _HEADER_ATTRIBUTE.search(text, extent.skip_comments(text, section.start, start), start):
        raise HloError(
            "this looks like the module's header, but it doesn't start with `HloModule NAME`",
            source=section.source,
            line=section.line_of(stump.start()),
            column=1,
            hint="Copy the dump again from its first character.",
        )
    return [Candidate("unnamed", section.end - start, replace(section, start=start).read_hlo)]
