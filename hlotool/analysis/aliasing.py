"""Aliasing: when a result is in the place of an operand, or may be written over it."""

from __future__ import annotations

import re

from hlotool.hlo import Computation, Instruction, Shape, opcodes

Path = tuple[int, ...]  # into nested tuples

_ALIAS = re.compile(r"\{([\d, ]*)\}\s*:\s*\(\s*(\d+)\s*(?:,\s*\{([\d, ]*)\})?")
_DONOR = re.compile(r"\(\s*(\d+)\s*,\s*\{([\d, ]*)\}")
_RECORDED = re.compile(r'\{"indices": ?\[([\d", ]*)\]')  # operands and then results, numbered together
_OPERAND_BY_OPERAND = {"all-reduce", "scatter", "sort"}  # result i takes the place of operand i
_SAME_POSITIONS = opcodes.ELEMENTWISE | {"bitcast-convert", "tuple"}


def _path(text: str) -> Path:
    return tuple(map(int, text.replace(",", " ").split()))


def aliases(text: str | None) -> list[tuple[Path, Path]]:
    """Reads `{{0}: (1, {2})}` as pairs of a path into the result and one into the operands."""
    return [(_path(out), (int(number), *_path(inner))) for out, number, inner in _ALIAS.findall(text or "")]


def donors(text: str | None) -> list[Path]:
    return [(int(number), *_path(inner)) for number, inner in _DONOR.findall(text or "")]


def updated_operand(instruction: Instruction, index: int) -> int | None:
    """The operand of which result `index` changes only a part, also from inside a fusion or an async call."""
    opcode = opcodes.synchronous(instruction.opcode)
    if opcode in opcodes.UPDATES:
        return index
    if opcode == "ragged-all-to-all":
        return 1
    if opcode in opcodes.WRAPS and instruction.callees:
        return _updated_parameter(instruction.callees[0], index)
    return None


def _updated_parameter(computation: Computation, index: int) -> int | None:
    value, updated = computation.root, False
    while value.opcode != "parameter":
        number: int | None = 0
        if value.opcode == "tuple":
            number, index = index, 0
        elif value.opcode == "get-tuple-element":
            index = value.integer("index")
        elif value.opcode != "bitcast":
            number, index, updated = updated_operand(value, index), 0, True
        if number is None or number >= len(value.operands):
            return None
        value = value.operands[number]
    return value.parameter_number if updated else None


def may_overwrite(instruction: Instruction, index: int, result: Shape, number: int) -> bool:
    """Whether result `index` can take the place of an operand of its size that nothing reads later."""
    opcode, operand = instruction.opcode, instruction.operands[number].shape
    if opcode in _OPERAND_BY_OPERAND:
        return number == index
    if opcode == "reshape" or updated_operand(instruction, index) == number:
        return True
    if instruction.mentions('"aliasing_operands"'):  # the compiler has recorded its choice
        lists = _RECORDED.findall(instruction.attr("backend_config") or "")
        wanted = {number, len(instruction.operands) + index}
        return any(wanted <= set(_path(indices.replace('"', ""))) for indices in lists)
    if instruction.operands[number].opcode == "get-tuple-element":
        return False  # the TPU compiler never gives a result the place of a tuple's element
    if operand.dims != result.dims or operand.minor_to_major != result.minor_to_major or opcode == "copy":
        return False
    if opcode == "fusion":
        parameters = instruction.callee("calls").parameters
        return number < len(parameters) and _read_in_step(parameters[number])
    return opcode in _SAME_POSITIONS


def _read_in_step(parameter: Instruction) -> bool:
    """Whether each element is only used to compute results at its own position, or to be reduced."""
    seen, pending = {parameter}, [parameter]
    while pending:
        for user in pending.pop().users:
            if user.opcode == "reduce" and all(last.opcode == "tuple" for last in user.users):
                continue
            if user.opcode not in _SAME_POSITIONS:
                return False
            if user not in seen:
                seen.add(user)
                pending.append(user)
    return True
