"""The instructions that an out-of-memory report names after `XLA label:`."""

from __future__ import annotations

import re
from functools import partial

from hlotool.hlo.errors import HloError
from hlotool.inputs import extent
from hlotool.inputs.choice import Candidate, Dump

_LABEL = re.compile(r"XLA label: *(%?([\w.\-]+) = .*)")
_OPERANDS = re.compile(r" [a-z][a-z\-]*\(")
_PUNCTUATION = re.compile(r'"(?:[^"\\]|\\.)*+"?|[(){}\[\],]')


def labelled_instructions(text: str, start: int, end: int, source: str | None) -> list[Candidate]:
    # The report lists the largest allocation first.
    labels = list(_LABEL.finditer(text, start, end))
    return [
        Candidate(label[2], len(labels) - rank, partial(_read, label, source))
        for rank, label in enumerate(labels)
    ]


def _read(label: re.Match[str], source: str | None) -> Dump:
    text, start = label.string, label.start(1)
    lines_before, column = text.count("\n", 0, start), start - extent.line_start(text, start)
    instruction = label[1].rstrip()
    notes = [f"Took the instruction on line {lines_before + 1}."]
    if instruction.endswith("..."):
        whole = _up_to_last_whole_attribute(instruction.removesuffix("..."))
        if whole is None:
            raise HloError(
                f"the report cuts {label[2]} short before its operands end",
                source=source,
                line=lines_before + 1,
                column=column + len(instruction) - 2,
                hint="Dump the module with XLA_FLAGS=--xla_dump_to=FOLDER, and give that folder.",
            )
        instruction = whole
        notes.append("The report cuts the instruction short, so its last attributes are missing.")
    return Dump("\n" * lines_before + " " * column + instruction, source, notes=notes, is_excerpt=True)


def _up_to_last_whole_attribute(stump: str) -> str | None:
    operands = _OPERANDS.search(stump)
    depth, end = 0, None
    for mark in _PUNCTUATION.finditer(stump, operands.start() if operands else len(stump)):
        depth += (mark[0] in "({[") - (mark[0] in ")}]")
        if depth == 0 and mark[0] == ")" and end is None:
            end = mark.end()
        elif depth == 0 and mark[0] == ",":
            end = mark.start()
    return stump[:end] if end else None
