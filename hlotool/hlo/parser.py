"""Text to module: the header, the source tables and the computations."""

from __future__ import annotations

import copyreg
import re
from typing import Any

from hlotool.hlo.body_parser import BodyParser
from hlotool.hlo.cursor import Cursor
from hlotool.hlo.errors import HloError
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.module import Module
from hlotool.hlo.syntax import CUT_SHORT, NAME, STRING, SyntaxFault, expected

_HEADER = re.compile(r"HloModule\b")
_MODULE_NAME = re.compile(r"%?([^\s,]+)")
_TABLE = re.compile(
    rf"(?:FileNames|FunctionNames|FileLocations|StackFrames)(?![\w.\-]|\s*[{{(])"
    rf"(?:\s*+\d+\s*+(?:{STRING}|\{{[^{{}}]*+\}}))*+"
)
_ENTRY = re.compile(r"ENTRY\s")
_PLAIN_OPENING = re.compile(rf"(ENTRY )?%?({NAME}) (?:\{{|\([^\n{{]*+(?<= )\{{)(?=\n)")
_BARE_INSTRUCTION = re.compile(rf"(?:ROOT\s+)?%?{NAME}\s*=")
_RESULT_TYPE = re.compile(r"->[^\n]*?(?=\s*\{\s*(?:\n|//|/\*|ROOT\s|%?[\w.\-]+\s*=|\Z))")


def parse(text: str, source: str | None = None) -> Module:
    """Reads one module. The header may be missing, and so may all but a few instructions.

    This checks the grammar, that operands exist and that no instruction depends on itself.
    `verify` checks the rest.
    """
    cursor = Cursor(text)
    try:
        with gc_paused():
            return _module(cursor, Module("module", source))
    except SyntaxFault as fault:
        raise _located(fault, cursor, source) from None


def _located(fault: SyntaxFault, cursor: Cursor, source: str | None) -> HloError:
    line, column = cursor.place(fault.position)
    message, hint = str(fault), fault.hint or "Correct the text here, or dump the module again."
    on_unfinished_last_line = line > 1 and cursor.text.find("\n", fault.position) < 0
    if message.startswith(CUT_SHORT) or on_unfinished_last_line:
        hint = "The dump looks cut short. Copy or dump it again, whole."
    return HloError(message, hint=hint, source=source, line=line, column=column)


def _module(cursor: Cursor, module: Module) -> Module:
    if cursor.at_end():
        raise SyntaxFault("there is no HLO here: the text is empty", 0, "Give the text of an HLO module.")
    bodies = BodyParser(cursor, module)
    has_header = cursor.take(_HEADER) is not None
    if has_header:
        name = cursor.take(_MODULE_NAME)
        if not name:
            raise expected("the module's name", cursor.text, cursor.position)
        module.name = name.group(1)
        module.attrs = cursor.attributes()
    elif cursor.peek(_BARE_INSTRUCTION):
        module.entry = bodies.fragment()
        return module
    tables = []
    while table := cursor.take(_TABLE):
        tables.append(table.group())
    module.source_tables = "\n\n".join(tables)

    _computation(cursor, module, bodies)
    while not cursor.at_end():
        _computation(cursor, module, bodies)
    if module._entry is None:
        if "entry_computation_layout" in module.attrs or module.is_scheduled:
            # XLA printed this header, and it always marks the entry.
            raise SyntaxFault(f"{CUT_SHORT} before the ENTRY computation", len(cursor.text.rstrip()))
        module.entry = module.computations[-1]
    if not has_header:
        module.name = f"module_{module.entry.name}"
    return module


def _computation(cursor: Cursor, module: Module, bodies: BodyParser) -> None:
    start = cursor.skip()
    is_entry, name = _opening(cursor)
    if name in module._computations:
        raise SyntaxFault(f"the computation {name} is defined twice", start)
    if is_entry and module._entry is not None:
        raise SyntaxFault("a second computation is marked ENTRY", start)
    computation = bodies.computation(name)
    computation.attrs = cursor.attributes()
    if is_entry:
        module.entry = computation


def _opening(cursor: Cursor) -> tuple[bool, str]:
    """Whether it is the entry, and its name. The signature only repeats what the body says."""
    if plain := _PLAIN_OPENING.match(cursor.text, cursor.position):
        cursor.position = plain.end()
        return plain.group(1) is not None, plain.group(2)
    if cursor.peek(_HEADER):
        hint = "Use hlotool.load, which can choose one."
        raise SyntaxFault("a second module starts here", cursor.position, hint)
    is_entry = cursor.take(_ENTRY) is not None
    name = cursor.name("a computation")
    if cursor.at("("):
        cursor.bracketed()
        if not cursor.take(_RESULT_TYPE):
            cursor.expect("->")
            cursor.shape()
    cursor.expect("{", f"'{{' to open the computation {name}")
    return is_entry, name


def _pickled(module: Module) -> tuple[Any, ...]:
    """As text: following operands would recurse as deep as the longest chain."""
    return parse, (str(module), module.source), {"hints": module.hints, "notes": module.notes}


copyreg.pickle(Module, _pickled)
