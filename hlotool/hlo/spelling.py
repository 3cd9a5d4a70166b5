"""Refuses opcodes and attributes that a rewrite made up. Unknown ones that it was given may stay."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from functools import cache

from hlotool.hlo import opcodes
from hlotool.hlo.errors import HloError
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.module import Module
from hlotool.hlo.syntax import SyntaxFault, scan_attributes

_ASYNC_ATTRIBUTES = {"async_execution_thread", "output_to_operand_aliasing"}


def check_attributes_are_text(module: Module) -> None:
    """Nothing else can be trusted to read, or print, a module until this holds."""
    tables = [(module.name, module.attrs), *((each.name, each.attrs) for each in module.computations)]
    tables += [(i.name, i.attrs) for c in module.computations for i in c._members if not _is_undecoded(i)]
    for owner, attributes in tables:
        for name, value in attributes.items():
            if not isinstance(value, str):
                raise HloError(
                    f'{owner}: its attribute {name} must be HLO text, such as "{{0,1}}", not {value!r:.60}'
                )


def check_spelling(module: Module, given: Module) -> None:
    # Most instructions still have the very text that they came with, and needn't be decoded.
    untouched = {(i.opcode, i._attributes) for i in given.instructions() if _is_undecoded(i)}
    edited = [
        i for i in module.instructions() if not _is_undecoded(i) or (i.opcode, i._attributes) not in untouched
    ]
    suspects = [i for i in edited if _unknown_names(i)]
    inherited = {name for i in given.instructions() for name in _unknown_names(i)} if suspects else set()
    for instruction in suspects:
        if instruction.opcode not in inherited:
            check_opcode(instruction)
        for name in sorted(_unknown_names(instruction) - inherited):
            nearest = _nearest(name, _attributes_of(instruction.opcode))
            raise instruction.error(f"{instruction.opcode} has no attribute {name}{nearest}")


def check_opcode(instruction: Instruction) -> None:
    if not _attributes_of(instruction.opcode):
        stem = opcodes.synchronous(instruction.opcode)
        raise instruction.error(f"there is no opcode {instruction.opcode}{_nearest(stem, opcodes.ROWS)}")


def _is_undecoded(instruction: Instruction) -> bool:
    return isinstance(instruction._attributes, str)


def _unknown_names(instruction: Instruction) -> set[str]:
    """Its opcode if that is unknown, or else the attributes that the opcode doesn't take."""
    known, written = _attributes_of(instruction.opcode), instruction._attributes
    if not known:
        return {instruction.opcode}
    try:
        return set(dict(scan_attributes(written)) if isinstance(written, str) else written) - known
    except SyntaxFault:
        return set()  # damaged text is refused where it is read


@cache
def _attributes_of(opcode: str) -> frozenset[str]:
    """Empty for an unknown opcode."""
    stem = opcodes.synchronous(opcode)
    if stem not in opcodes.ROWS or opcode == "async":
        return frozenset()
    return opcodes.ROWS[stem].attributes | (set() if stem == opcode else _ASYNC_ATTRIBUTES)


def _nearest(name: str, known: Iterable[str]) -> str:
    return "".join(f" (did you mean {match}?)" for match in difflib.get_close_matches(name, known, 1))
