"""Text to instructions: everything between a computation's braces."""

from __future__ import annotations

import re

from hlotool.hlo import opcodes
from hlotool.hlo.computation import Computation
from hlotool.hlo.cursor import Cursor
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.limits import MAX_NESTING
from hlotool.hlo.module import Module
from hlotool.hlo.shape import Shape, shape_from_text
from hlotool.hlo.shape_rules import UNKNOWN, check_shape, infer_shape
from hlotool.hlo.syntax import CUT_SHORT, INDEX_COMMENT, NAME, SyntaxFault

# One instruction on one line, as XLA prints it, with another or the closing brace on the next.
_PLAIN_LINE = re.compile(
    rf"\n( +)(ROOT )?%?({NAME}) = (\w+\[[^ \n]*+|\([^\n]*?\)) ([a-z][a-z0-9\-]*+)"
    rf"\(([^()\n]*+(?=\))|(?:[^%\n]++%{NAME})+?)\)"
    r"((?:, [^\n]*+)?)(?<!,)(?=\n(?: +[%\w][\w.\-]*+ [=%\w]|\}))"
)
# Older dumps put each operand's shape before its name.
_SHAPED_OPERAND = re.compile(rf"(?:, |\A)(?:/\*index=\d+\*/)?([^%]+) %({NAME})")
_PARAMETER_NUMBER = re.compile(r"[0-9]{1,9}")
_ROOT = re.compile(r"ROOT\s+(?!=)")
_OPCODE_CALL = re.compile(r"(?!b\()[a-z][a-z0-9\-]*\s*\(")
_TUPLE_INDEX = re.compile(r"#(\d{1,9})")
_INLINE_COMPUTATION = re.compile(rf"\{{(?=(?:\s|//[^\n]*+)*+(?:ROOT\s+)?%?{NAME}\s*=)")
_NAMES = re.compile(NAME)
_CONTROL = "control-predecessors"
_SHORT_ATTRIBUTES = 160  # as written by hand, where a second instruction may follow on the line


class _Scope:
    """One computation while it is being read."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.by_name: dict[str, Instruction] = {}
        # Stand-ins for names that were used before any definition, with the offset of that use.
        self.undefined: dict[str, tuple[Instruction, int]] = {}
        self.waits: list[tuple[Instruction, list[str]]] = []


class BodyParser:
    def __init__(self, cursor: Cursor, module: Module) -> None:
        self._cursor = cursor
        self._module = module
        self._depth = 0
        self._shapes: dict[str, Shape] = {}
        self._invented_names: dict[str, int] = {}
        self._written_names: set[str] | None = None

    def computation(self, name: str) -> Computation:
        """Reads from just inside the opening brace to just past the closing one."""
        cursor, scope = self._cursor, _Scope(Computation(self._module, name))
        while True:
            self._plain_lines(scope)
            if cursor.accept("}"):
                return self._finish(scope)
            if cursor.at_end():
                raise SyntaxFault(f"{CUT_SHORT} inside the computation {name}", len(cursor.text.rstrip()))
            self._statement(scope)

    def fragment(self) -> Computation:
        """Reads loose instructions, as quoted in an error or a profile. Their inputs become parameters."""
        scope = _Scope(Computation(self._module, "main"))
        while not self._cursor.at_end():
            self._statement(scope)
            self._cursor.accept("...")
        computation = scope.computation
        inputs = [
            stand_in
            for name, (stand_in, _) in scope.undefined.items()
            if stand_in.shape is not UNKNOWN and name not in scope.by_name
        ]
        first_free = len(computation.parameters)
        for number, stand_in in enumerate(inputs, first_free):
            stand_in.payload = str(number)
            del scope.undefined[stand_in.name]
        computation._members = {**dict.fromkeys(inputs), **computation._members}
        return self._finish(scope)

    def _plain_lines(self, scope: _Scope) -> None:
        """The fast path, which takes nearly every line of a real dump. It stops at anything unusual."""
        cursor, computation, by_name, shapes = self._cursor, scope.computation, scope.by_name, self._shapes
        text, position, members = cursor.text, cursor.position, computation._members
        line = cursor.place(position)[0]
        operands: tuple[Instruction, ...]
        while match := _PLAIN_LINE.match(text, position):
            indent, is_root, name, shape_text, opcode, arguments, attributes = match.groups()
            if name in by_name or (is_root and computation._root):
                break
            if attributes and _needs_care(opcode, attributes):
                break
            operands, payload = (), ""
            try:
                shape = shapes.get(shape_text) or shapes.setdefault(shape_text, shape_from_text(shape_text))
                if opcode == "parameter":
                    payload = arguments
                    if not payload.isdecimal() or len(payload) > 9:
                        break
                elif opcode == "constant":
                    payload = arguments
                    if not payload or payload.count("{") != payload.count("}"):
                        break
                elif "%" in arguments and arguments[0] != "%":
                    written = _SHAPED_OPERAND.findall(arguments)
                    operands = tuple([by_name[used] for _, used in written])
                    is_whole = len(written) == arguments.count("%") and arguments.endswith(
                        f"%{written[-1][1]}"
                    )
                    if not is_whole or any(shapes[own] is not by_name[used].shape for own, used in written):
                        break
                elif arguments:
                    if "/" in arguments:
                        arguments = INDEX_COMMENT.sub("", arguments)
                    operands = tuple([by_name[used] for used in arguments.replace("%", "").split(", ")])
            except (LookupError, SyntaxFault):
                break
            line += 1
            instruction = by_name[name] = Instruction(
                computation, name, opcode, shape, operands, attributes, payload, line, len(indent) + 1
            )
            members[instruction] = None
            if is_root:
                computation._root = instruction
            if opcode == "reshape":
                check_shape(instruction)
            position = match.end()
        cursor.jump(position, line)

    def _statement(self, scope: _Scope) -> None:
        cursor = self._cursor
        start = cursor.skip()
        is_root = cursor.take(_ROOT) is not None
        name = cursor.name("an instruction or '}'")
        cursor.expect("=", f"'=' after {name}")
        if name in scope.by_name:
            raise SyntaxFault(f"{name} is already defined on line {scope.by_name[name].line}", start)
        if is_root and scope.computation._root:
            raise SyntaxFault(f"{scope.computation.name} has a second ROOT", start)
        shape = None if cursor.peek(_OPCODE_CALL) else cursor.shape()
        instruction = scope.by_name[name] = self._operation(scope, name, shape, start)
        if is_root:
            scope.computation._root = instruction

    def _operation(self, scope: _Scope, name: str | None, shape: Shape | None, start: int) -> Instruction:
        """`opcode(operands), attributes`. With no name, it is nested in another's operands."""
        cursor = self._cursor
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise SyntaxFault(f"instructions nest more than {MAX_NESTING} deep", start)
        line, column = cursor.place(start)
        opcode = cursor.name("an opcode")
        operands, payload = self._arguments(scope, opcode)
        attributes = self._attributes()
        waits = _NAMES.findall(attributes.pop(_CONTROL, ""))
        name = name or self._invent_name(f"{opcode}.anon")
        instruction = Instruction(
            scope.computation, name, opcode, shape or UNKNOWN, operands, attributes, payload, line, column
        )
        scope.computation._members[instruction] = None
        if waits:
            scope.waits.append((instruction, waits))
        if shape is None:
            instruction.shape = infer_shape(instruction)
        elif opcode == "reshape" and not scope.undefined:
            check_shape(instruction)  # XLA's parser aborts on this one, so we must never print it
        self._depth -= 1
        return instruction

    def _arguments(self, scope: _Scope, opcode: str) -> tuple[tuple[Instruction, ...], str]:
        cursor = self._cursor
        start = cursor.skip()
        cursor.expect("(", f"'(' after the opcode {opcode}")
        if opcode in ("parameter", "constant"):
            cursor.position = start
            payload = cursor.bracketed().strip()
            if opcode == "parameter" and not _PARAMETER_NUMBER.fullmatch(payload):
                raise SyntaxFault("a parameter needs its number", start + 1)
            if not payload:
                raise SyntaxFault("a constant needs its value", start + 1)
            return (), payload
        operands: list[Instruction] = []
        while not cursor.accept(")"):
            if operands:
                cursor.expect(",", "',' or ')' after an operand")
            operands.append(self._operand(scope))
        return tuple(operands), ""

    def _operand(self, scope: _Scope) -> Instruction:
        cursor = self._cursor
        start = cursor.skip()
        shape = cursor.shape() if cursor.at_shape() else None
        if cursor.peek(_OPCODE_CALL):
            return self._operation(scope, None, shape, start)
        name = cursor.name("an operand")
        operand = scope.by_name.get(name)
        if operand is None:
            stand_in = Instruction(scope.computation, name, "parameter", shape or UNKNOWN)
            return scope.undefined.setdefault(name, (stand_in, start))[0]
        while index := cursor.take(_TUPLE_INDEX):
            element = self._invent_name("get-tuple-element")
            line, column = cursor.place(start)
            attributes = {"index": index.group(1)}
            operand = Instruction(
                scope.computation,
                element,
                "get-tuple-element",
                UNKNOWN,
                (operand,),
                attributes,
                "",
                line,
                column,
            )
            operand.shape = infer_shape(operand)
            scope.computation._members[operand] = None
        if shape and (shape.dims != operand.shape.dims or shape.is_tuple != operand.shape.is_tuple):
            raise SyntaxFault(f"{name} is {operand.shape.bare}, but is written here as {shape.bare}", start)
        return operand

    def _attributes(self) -> dict[str, str]:
        cursor, attributes = self._cursor, {}
        while name := cursor.attribute_name():
            if name in attributes:
                raise SyntaxFault(f"the attribute {name} is given twice", cursor.position)
            if name in opcodes.CALLEE_ATTRIBUTES and cursor.take(_INLINE_COMPUTATION):
                attributes[name] = "%" + self.computation(self._invent_name("_")).name
            else:
                attributes[name] = cursor.attribute_value(name)
        return attributes

    def _invent_name(self, stem: str) -> str:
        """A name that the text doesn't use, spelled as XLA's parser would."""
        if self._written_names is None:
            # Only from the start of a word, or a kernel's long body would be read again from each letter.
            written = re.finditer(rf"(?<![\w.-])({NAME})\s*(?:= |\{{|\([^\n()]*:)", self._cursor.text)
            self._written_names = {match.group(1) for match in written}
        while True:
            count = self._invented_names[stem] = self._invented_names.get(stem, -1) + 1
            name = f"{stem}.{count}" if count else stem
            if name not in self._written_names:
                return name

    def _finish(self, scope: _Scope) -> Computation:
        computation = scope.computation
        if not computation._members:
            raise SyntaxFault(f"the computation {computation.name} is empty", self._cursor.position - 1)
        computation._root = computation._root or next(reversed(computation._members))
        written_order = tuple(computation._members)
        for name, (stand_in, position) in scope.undefined.items():
            if name not in scope.by_name:
                raise SyntaxFault(f"the operand {name} is not defined in {computation.name}", position)
            for user in stand_in.users:
                user._operands = tuple(scope.by_name[name] if o is stand_in else o for o in user._operands)
                scope.by_name[name]._users[user] = None
        for instruction, names in scope.waits:
            if missing := [name for name in names if name not in scope.by_name]:
                raise instruction.error(f"its control predecessor {missing[0]} is not defined")
            instruction.set_control_predecessors(scope.by_name[name] for name in names)
        if scope.undefined or scope.waits:
            # Sorting finds cycles. A schedule is kept as written, for the verifier to judge.
            sorted_order = computation.instructions
            computation.reorder(written_order if self._module.is_scheduled else sorted_order)
        else:
            computation._order = written_order
        self._module._computations[computation.name] = computation
        return computation


def _needs_care(opcode: str, attributes: str) -> bool:
    """Whether a line's attributes go on below, are damaged, or hold instructions or control edges."""
    return (
        attributes.count("{") != attributes.count("}")
        or (attributes.count('"') % 2 == 1 and '\\"' not in attributes)
        or _CONTROL in attributes
        or (
            (len(attributes) < _SHORT_ATTRIBUTES or opcode not in opcodes.NEVER_CALLS) and " = " in attributes
        )
    )
