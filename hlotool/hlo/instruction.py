"""An instruction: one node of the graph, and the value that it computes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from hlotool.hlo import opcodes
from hlotool.hlo.errors import HloError
from hlotool.hlo.shape import Shape, join_indexed
from hlotool.hlo.syntax import NAME, SyntaxFault, early_attribute, scan_attributes, unquote

if TYPE_CHECKING:
    from hlotool.hlo.computation import Computation

_NAMES = re.compile(NAME)
_NAMING = frozenset({"calls", "metadata", "origin", "sharding", "to_apply"})
_ALWAYS_PURE = opcodes.NEVER_CALLS - opcodes.SIDE_EFFECTING - opcodes.COLLECTIVE


class Instruction:
    """Compared by identity. Operands change only through methods, which keep `users` in step.

    Attributes stay undecoded text until they are asked for: most of a dump's bytes are in
    attributes that nobody reads.
    """

    __slots__ = (
        "_attributes",
        "_control_predecessors",
        "_operands",
        "_users",
        "column",
        "computation",
        "line",
        "name",
        "opcode",
        "payload",
        "shape",
    )

    def __init__(
        self,
        computation: Computation,
        name: str,
        opcode: str,
        shape: Shape,
        operands: tuple[Instruction, ...] = (),
        attributes: str | dict[str, str] = "",
        payload: str = "",
        line: int | None = None,
        column: int | None = None,
    ) -> None:
        """Not for passes: they make instructions with a `Builder`."""
        self.computation = computation
        self.name = name
        self.opcode = opcode
        self.shape = shape
        self.payload = payload
        """What stands in the parentheses of a `parameter` or a `constant`."""
        self.line = line
        self.column = column
        self._attributes = attributes
        self._operands = operands
        self._users: dict[Instruction, None] = {}
        self._control_predecessors: tuple[Instruction, ...] = ()
        for operand in operands:
            operand._users[self] = None

    # Edges

    @property
    def operands(self) -> tuple[Instruction, ...]:
        return self._operands

    @property
    def users(self) -> tuple[Instruction, ...]:
        """Each user once, however often it reads this value."""
        return tuple(self._users)

    @property
    def control_predecessors(self) -> tuple[Instruction, ...]:
        return self._control_predecessors

    @property
    def is_root(self) -> bool:
        return self.computation._root is self

    def set_operands(self, operands: Iterable[Instruction]) -> None:
        operands = self.computation._own(operands)
        for operand in self._operands:
            operand._users.pop(self, None)
        self._operands = operands
        for operand in operands:
            operand._users[self] = None
        self.computation._edited(self)

    def set_operand(self, index: int, operand: Instruction) -> None:
        operands = list(self._operands)
        operands[index] = operand
        self.set_operands(operands)

    def set_control_predecessors(self, predecessors: Iterable[Instruction]) -> None:
        self._control_predecessors = self.computation._own(dict.fromkeys(predecessors))
        if self._control_predecessors:
            self.computation._controlled[self] = None
        self.computation._edited(self)

    def replace_uses_with(self, replacement: Instruction) -> None:
        """Points every user but `replacement` itself, and the root, at `replacement`."""
        for user in self.users:
            if user is not replacement:  # its other operands aren't touched: it may be a tuple of thousands
                self.computation._own([replacement])
                user._operands = tuple([replacement if x is self else x for x in user._operands])
                replacement._users[user] = self._users.pop(user)
                self.computation._edited(user)
        if self.is_root:
            self.computation.root = replacement

    def depends_on(self, *others: Instruction) -> bool:
        """Whether it is one of them, or waits for one by operands or control edges. Quick between edits."""
        ancestry = self.computation.ancestry
        wanted = sum(map(ancestry.bit, set(others)))
        return bool(ancestry.of(self) & wanted)

    # Attributes

    @property
    def attrs(self) -> dict[str, str]:
        """All attributes by name, each as its HLO text. Edit this dict to change them."""
        if isinstance(self._attributes, str):
            try:
                self._attributes = dict(scan_attributes(self._attributes))
            except SyntaxFault as fault:
                raise self.error(f"its attributes are damaged: {fault}") from None
        return self._attributes

    def set_attrs(self, **values: Any) -> None:
        """Numbers, booleans, computations, nested lists of those, or HLO text. None removes one."""
        for name, value in values.items():
            if value is None:
                self.attrs.pop(name, None)
            else:
                self.attrs[name] = self.attribute_text(name, value)

    def attribute_text(self, name: str, value: Any) -> str:
        """`slice` and `padding` are given as `attributes` reads them: three numbers for each dimension."""
        if isinstance(value, str):
            return value
        if isinstance(value, type(self.computation)):
            return f"%{value.name}"
        if not isinstance(value, Iterable):
            return str(value).lower() if isinstance(value, bool) else str(value)
        if name == "slice":
            return "{" + ", ".join(f"[{a}:{b}{f':{step}' if step > 1 else ''}]" for a, b, step in value) + "}"
        if name == "padding":
            return "x".join("_".join(map(str, amounts)) for amounts in value)
        return "{" + ",".join([str(v) if type(v) is int else self.attribute_text("", v) for v in value]) + "}"

    def attr(self, name: str) -> str | None:
        """One attribute's text. Cheaper than `attrs`, since it reads no further than it must."""
        text = self._attributes
        if not isinstance(text, str):
            return text.get(name)
        if name in text:
            if early := early_attribute(name).match(text):
                return early.group(1)
            try:
                for key, value in scan_attributes(text):
                    if key == name:
                        return value
            except SyntaxFault as fault:
                raise self.error(f"its attributes are damaged: {fault}") from None
        return None

    @property
    def settings(self) -> tuple[tuple[str, str], ...]:
        """Its attributes but for those that only name something, in which a model's layers differ."""
        text = self._attributes
        return _settings_in(text) if isinstance(text, str) else _settings(text.items())

    def mentions(self, fragment: str) -> bool:
        """Whether any attribute's value holds `fragment`: a quick test before decoding."""
        text = self._attributes
        return fragment in text if isinstance(text, str) else any(fragment in v for v in text.values())

    def required(self, name: str) -> str:
        value = self.attr(name)
        if value is None:
            raise self.error(f"{self.opcode} needs the attribute {name}")
        return value

    def string(self, name: str) -> str:
        """An attribute without its quotes and escapes, or "" if it is absent."""
        return unquote(self.attr(name) or "")

    def flag(self, name: str) -> bool:
        return self.attr(name) == "true"

    def integer(self, name: str, default: int | None = None) -> int:
        value = self.required(name) if default is None else self.attr(name) or str(default)
        try:
            return int(value)
        except ValueError:
            raise self.error(f"{name}={value[:40]} is not an integer") from None

    def ints(self, name: str) -> tuple[int, ...]:
        """A list such as `dimensions={0,2}`, or () if it is absent."""
        value = self.attr(name) or ""
        try:
            return _ints(value)
        except ValueError:
            raise self.error(f"{name}={value[:40]} is not a list of integers") from None

    @property
    def backend_config(self) -> dict[str, Any]:
        """A fresh copy of the config, or {} if it is absent or isn't JSON."""
        try:
            config = json.loads(self.string("backend_config") or "{}")
        except (ValueError, RecursionError):
            return {}
        return config if isinstance(config, dict) else {}

    @property
    def parameter_number(self) -> int:
        return int(self.payload)

    # Called computations

    def callees_of(self, name: str) -> tuple[Computation, ...]:
        """The computations that the attribute `name` lists."""
        by_name = self.computation.module._computations
        try:
            return tuple([by_name[callee] for callee in _names(self.attr(name) or "")])
        except KeyError as missing:
            raise self.error(
                f"it calls the computation {missing.args[0]}, which the module doesn't define",
                hint="If the dump was cut or edited, dump it again whole.",
            ) from None

    def callee(self, name: str) -> Computation:
        found = self.callees_of(name)
        if len(found) != 1:
            raise self.error(f"{self.opcode} needs one computation in {name}")
        return found[0]

    @property
    def callees(self) -> tuple[Computation, ...]:
        """Every computation that it calls. A conditional's are in the order of its operands."""
        if self.opcode in opcodes.NEVER_CALLS:
            return ()
        if self.opcode == "fusion":
            return self.callees_of("calls")
        return tuple([callee for name in self.callee_attributes for callee in self.callees_of(name)])

    @property
    def callee_attributes(self) -> list[str]:
        """Which of the attributes that name computations it may have."""
        text = self._attributes
        return [name for name in opcodes.CALLEE_ATTRIBUTES if name in text]

    @property
    def has_side_effect(self) -> bool:
        """Whether it, or anything that it calls, does more than compute its value."""
        return Effects().of(self)

    def error(self, message: str, hint: str | None = None) -> HloError:
        """An error that points at this instruction in the user's file."""
        return HloError(
            f"{self.name}: {message}",
            hint=hint or "Correct this instruction, or dump the module again.",
            source=self.computation.module.source,
            line=self.line,
            column=self.column,
        )

    def __str__(self) -> str:
        arguments = self.payload or join_indexed([f"%{operand.name}" for operand in self._operands])
        attributes = self._attributes
        if not isinstance(attributes, str):
            attributes = "".join([f", {name}={value}" for name, value in attributes.items()])
        if self._control_predecessors:
            names = ", ".join(f"%{other.name}" for other in self._control_predecessors)
            attributes = f", control-predecessors={{{names}}}{attributes}"
        return f"%{self.name} = {self.shape} {self.opcode}({arguments}){attributes}"

    def __repr__(self) -> str:
        return f"<Instruction %{self.name} = {self.shape.bare} {self.opcode}>"


@lru_cache(maxsize=1 << 14)
def _names(text: str) -> tuple[str, ...]:
    return tuple(_NAMES.findall(text))


@lru_cache(maxsize=1024)
def _ints(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.strip("{}").replace(",", " ").split()))


def _settings(attributes: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """Whether a collective has a channel says what its ids count, so that much stays."""
    return tuple(
        [(key, "" if key == "channel_id" else text) for key, text in attributes if key not in _NAMING]
    )


@lru_cache(maxsize=4096)
def _settings_in(text: str) -> tuple[tuple[str, str], ...]:
    return _settings(scan_attributes(text))


class Effects:
    """`Instruction.has_side_effect` for many instructions, looking at each computation once."""

    def __init__(self) -> None:
        self._computations: dict[Computation, bool] = {}

    def of(self, instruction: Instruction) -> bool:
        if instruction.opcode in _ALWAYS_PURE:
            return False
        opcode = opcodes.synchronous(instruction.opcode)
        if opcode in opcodes.SIDE_EFFECTING or opcode not in opcodes.ROWS:  # which might do anything
            return True
        if instruction.flag("custom_call_has_side_effect") or instruction.flag("constrain_layout"):
            return True
        return any(map(self._within, instruction.callees))

    def _within(self, computation: Computation) -> bool:
        if computation not in self._computations:
            self._computations[computation] = any(map(self.of, computation.instructions))
        return self._computations[computation]
