"""Keeps the names of loops and custom calls, by which users give their lengths and costs.

The partitioner and inlining both rename instructions. What lasts is the place in the user's file.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

from hlotool.hlo import Instruction, Module

_NAMED = ("while", "custom-call", "custom-call-start")
_TAG = re.compile(r"hlotool_place_(\d+)/")


def original_names(module: Module) -> Callable[[Instruction], str]:
    """For an instruction of a rewritten copy, its name in `module` if it is a loop or a custom call."""

    @cache
    def names() -> dict[object, str]:
        return {_place(named): named.name for named in module.find(*_NAMED)}

    def name_of(instruction: Instruction) -> str:
        if instruction.computation.module is module or instruction.line is None:
            return instruction.name
        return names().get(_place(instruction), instruction.name)

    return name_of


def _place(instruction: Instruction) -> object:
    return instruction.opcode, instruction.line, instruction.column


def tagged_text(module: Module) -> str:
    """The module with a number in the `op_name` of each loop and custom call, which XLA passes on."""
    tagged = module.copy()
    for number, named in enumerate(tagged.find(*_NAMED)):
        metadata = named.attr("metadata") or "{}"
        if 'op_name="' not in metadata:
            metadata = f'{{op_name="{named.name}" {metadata[1:]}'
        named.attrs["metadata"] = metadata.replace('op_name="', f'op_name="hlotool_place_{number}/', 1)
    return str(tagged)


def restore_names(result: Module, module: Module) -> None:
    """Takes the tags out of what XLA made of `tagged_text(module)`, and gives back names and places."""
    originals = {str(number): named for number, named in enumerate(module.find(*_NAMED))}
    by_name = {instruction.name: instruction for instruction in result.instructions()}
    restored = set()
    for instruction in result.instructions():
        if instruction.opcode in _NAMED:
            instruction.line = instruction.column = None  # not to be taken for a place in `module`
        metadata = instruction.attr("metadata") if instruction.mentions("hlotool_place_") else None
        if not metadata or not (tags := _TAG.findall(metadata)):
            continue
        instruction.attrs["metadata"] = _TAG.sub("", metadata)
        original = originals.get(tags[-1])
        if original is None or _kind(original) != _kind(instruction):
            continue
        instruction.line, instruction.column = original.line, original.column
        if original.name not in restored:
            holder = by_name.get(original.name, instruction)
            holder.name, instruction.name = instruction.name, original.name
            by_name |= {holder.name: holder, instruction.name: instruction}
            restored.add(original.name)


def _kind(instruction: Instruction) -> tuple[str, str | None]:
    return instruction.opcode, instruction.attr("custom_call_target")
