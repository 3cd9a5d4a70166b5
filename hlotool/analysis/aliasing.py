"""Aliasing: when a result is in the place of an operand, or may be written over it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum

from hlotool.hlo import Computation, Instruction, Module, Shape, opcodes

Path = tuple[int, ...]  # into nested tuples

_ALIAS = re.compile(r"\{([\d, ]*)\}\s*:\s*\(\s*(\d+)\s*(?:,\s*\{([\d, ]*)\})?")
_DONOR = re.compile(r"\(\s*(\d+)\s*,\s*\{([\d, ]*)\}")
_RECORDED = re.compile(r'\{"indices": ?\[([\d", ]*)\]')  # operands and then results, numbered together
_OPERAND_BY_OPERAND = {"all-reduce", "scatter", "sort"}  # result i takes the place of operand i
_SAME_POSITIONS = opcodes.ELEMENTWISE | {"bitcast-convert", "tuple"}


class CopyReason(Enum):
    """Why the predicted compiler copied an array."""

    NOT_DONATED = "not_donated"
    """It is an argument that is updated or returned, and that the caller keeps."""
    READ_LATER = "read_later"
    """It is updated in place, but the old value is read afterwards."""
    CARRY = "carry"
    """It is a loop's next state, and the present one is still read while it is made."""
    DONATED_IN_USE = "donated_in_use"
    """It replaces a donated argument that is still read while it is made, as a scan's stacked result does."""
    SHARED = "shared"
    """It is a constant, or one value that is returned or carried twice."""

    @property
    def attribute(self) -> str:
        return f'{{copy_reason="{self.value}"}}'


def copy_reason(copy: Instruction) -> CopyReason | None:
    """None for any other instruction, and for a copy that changes layout or that a real compiler made."""
    note = copy.attr("frontend_attributes") if copy.opcode == "copy" else None
    return next((reason for reason in CopyReason if note == reason.attribute), None)


def arrays_of(shape: Shape, path: Path = ()) -> Iterator[tuple[Path, Shape]]:
    if not shape.is_tuple:
        yield path, shape
    for index, element in enumerate(shape.elements):
        yield from arrays_of(element, (*path, index))


def _path(text: str) -> Path:
    return tuple(map(int, text.replace(",", " ").split()))


def aliases(text: str | None) -> list[tuple[Path, Path]]:
    """Reads `{{0}: (1, {2})}` as pairs of a path into the result and one into the operands."""
    return [(_path(out), (int(number), *_path(inner))) for out, number, inner in _ALIAS.findall(text or "")]


def donated_arguments(module: Module) -> dict[Path, Path]:
    """For each array of the output that takes the place of an argument, the path into the arguments."""
    outputs = dict(arrays_of(module.entry.root.shape))
    arguments = dict(arrays_of(Shape.tuple_of(parameter.shape for parameter in module.entry.parameters)))

    def within(arrays: dict[Path, Shape], path: Path) -> list[Path]:
        return [path] if path in arrays else [inner for inner in arrays if inner[: len(path)] == path]

    donated: dict[Path, Path] = {}
    for output, argument in aliases(module.attrs.get("input_output_alias")):
        donated.update(zip(within(outputs, output), within(arguments, argument), strict=False))
    # Before compiling, a donor may have no output yet: XLA gives it the first of its own size.
    spare: dict[int, list[Path]] = {}
    for output in reversed(outputs):
        if output not in donated:
            spare.setdefault(outputs[output].size_bytes, []).append(output)
    taken = set(donated.values())
    for number, inner in _DONOR.findall(module.attrs.get("buffer_donor", "")):
        for argument in within(arguments, (int(number), *_path(inner))):
            if argument not in taken and spare.get(arguments[argument].size_bytes):
                donated[spare[arguments[argument].size_bytes].pop()] = argument
    return donated


def written_operands(instruction: Instruction) -> list[tuple[Path, Path]]:
    """Each result that has to be in the place of an operand, with the path into the operands."""
    pairs = dict(aliases(instruction.attr("output_to_operand_aliasing")))
    for index in range(len(instruction.shape.elements) or 1):
        number = updated_operand(instruction, index)
        if number is not None and number < len(instruction.operands):
            pairs[(index,) if instruction.shape.is_tuple else ()] = (number,)
    return list(pairs.items())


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
    opcode = instruction.opcode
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
    if opcode == "fusion" and instruction.callee("calls").find("convolution", "dot"):
        return False  # nor a matmul's, in any dump that records the choice
    return opcode != "copy" and reads_in_step(instruction, result, number)


def reads_in_step(instruction: Instruction, result: Shape, number: int) -> bool:
    """Whether it has read each element of an operand for good once it writes that element of the result."""
    opcode, operand = instruction.opcode, instruction.operands[number].shape
    if operand.dims != result.dims or operand.minor_to_major != result.minor_to_major:
        return False
    if opcode == "fusion":
        parameters = instruction.callee("calls").parameters
        return number < len(parameters) and _read_in_step(parameters[number])
    return opcode in _SAME_POSITIONS or opcode in _OPERAND_BY_OPERAND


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
