"""Finds instructions by the shape of the graph around them, and says why another isn't one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hlotool.hlo import Computation, HloError, Instruction, Module, opcodes
from hlotool.hlo.attributes import padding, slice_bounds
from hlotool.hlo.groups import device_groups
from hlotool.rewrite.base import PassContext

_Captures = dict[str, Instruction]
_TRIPLES = {"padding": padding, "slice": slice_bounds}
_SPELLING = str.maketrans("", "", ' "%')


@dataclass(frozen=True)
class Match:
    """True if it matched. `match["x"]` is what the pattern captured as "x"."""

    root: Instruction
    why_not: str | None = None
    captures: _Captures = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.why_not is None

    def __getitem__(self, name: str) -> Instruction:
        return self.captures[name]


class Pattern:
    """An opcode, or any of several, over operands that are patterns or names. With none, over any.

    >>> Pattern("add", Pattern("dot", name="matmul", only_user=True), "bias")  # doctest: +SKIP

    A name stands for anything, and for the same instruction wherever it recurs, except for "_".
    The operands of a commutative opcode match in either order.
    """

    def __init__(
        self,
        opcode: str | Collection[str],
        *operands: Pattern | str,
        name: str = "_",
        only_user: bool = False,
        where: Callable[[Instruction], object] | None = None,
        **attributes: Any,
    ) -> None:
        """`only_user` wants nothing else to read it. `replica_groups` are device numbers, however spelt."""
        self._opcodes = frozenset([opcode] if isinstance(opcode, str) else opcode)
        self._operands, self._name, self._only_user = operands, name, only_user
        self._where, self._attributes = where, attributes
        if not all(isinstance(operand, Pattern | str) for operand in operands):
            raise HloError("a pattern's operands are patterns or names", hint="Test for others in `where`.")
        for each in self._opcodes:  # a misspelling would silently match nothing
            row = opcodes.ROWS.get(opcodes.synchronous(each))
            if row is None:
                raise HloError(f"a pattern names {each!r}, which is no opcode")
            if unknown := attributes.keys() - row.attributes:
                raise HloError(f"a pattern gives {each} the attribute {min(unknown)}, which it doesn't have")

    def match(self, instruction: Instruction) -> Match:
        return self._try(instruction)[0]

    def find(self, within: Module | Computation, context: PassContext | None = None) -> Iterator[Match]:
        """Each is matched when its turn comes, so the graph may be edited meanwhile.

        Where the opcodes fit and a condition doesn't, `context` is told why.
        """
        for instruction in within.find(*self._opcodes):
            if instruction in instruction.computation:
                match, fits = self._try(instruction)
                if match:
                    yield match
                elif fits and context:
                    context.declined(instruction, match.why_not or "")

    def _try(self, root: Instruction) -> tuple[Match, bool]:
        """The match, and whether the opcodes fit."""
        misfits: list[tuple[int, str]] = []
        unmet = None
        for way in _ways([(self, root)], [], misfits):
            reasons = (pattern._unmet(value) for pattern, value in way if isinstance(pattern, Pattern))
            reason = next(filter(None, reasons), None)
            if reason is None:
                return Match(root, None, {_name(p): value for p, value in way if _name(p) != "_"}), True
            unmet = unmet or reason
        return Match(root, unmet or max(misfits, key=lambda misfit: misfit[0])[1]), unmet is not None

    def _misfit(self, value: Instruction) -> str | None:
        if value.opcode not in self._opcodes:
            return f"%{value.name} is {value.opcode}, not {' or '.join(sorted(self._opcodes))}"
        if self._operands and len(value.operands) != len(self._operands):
            return f"%{value.name} has {len(value.operands)} operands, not {len(self._operands)}"
        return None

    def _unmet(self, value: Instruction) -> str | None:
        if self._only_user and len(value.users) + value.is_root > 1:
            return f"something else needs %{value.name} too"
        for key, wanted in self._attributes.items():
            if not _has(value, key, wanted):
                return f"%{value.name} doesn't have {key}={value.attribute_text(key, wanted)}"
        if self._where and not self._where(value):
            test = getattr(self._where, "__name__", "")
            return f"%{value.name} fails {test if test.isidentifier() else 'its `where`'}"
        return None


_Pairs = Sequence[tuple[Pattern | str, Instruction]]


def _ways(pending: _Pairs, paired: _Pairs, misfits: list[tuple[int, str]]) -> Iterator[_Pairs]:
    """Each way to pair the rest of a pattern with instructions. A dead end says how far it got, and why."""
    if not pending:
        yield paired
        return
    (pattern, value), *rest = pending
    name = _name(pattern)
    misfit = pattern._misfit(value) if isinstance(pattern, Pattern) else None
    if other := next((v for p, v in paired if _name(p) == name != "_" and v is not value), None):
        misfit = f"{name} would be both %{other.name} and %{value.name}"
    if misfit:
        misfits.append((len(paired), misfit))
        return
    below = pattern._operands if isinstance(pattern, Pattern) else ()
    is_swappable = below and value.opcode in opcodes.COMMUTATIVE
    for operands in (value.operands, value.operands[::-1]) if is_swappable else (value.operands,):
        yield from _ways([*zip(below, operands, strict=False), *rest], [*paired, (pattern, value)], misfits)


def _name(pattern: Pattern | str) -> str:
    return pattern if isinstance(pattern, str) else pattern._name


def _has(value: Instruction, key: str, wanted: Any) -> bool:
    """An attribute that is absent is an empty list, false or None."""
    if isinstance(wanted, Iterable) and not isinstance(wanted, str):
        if key in ("replica_groups", "source_target_pairs"):
            return set(device_groups(value)) == set(map(tuple, wanted))
        if key in _TRIPLES:
            return _TRIPLES[key](value) == list(map(tuple, wanted))
    text, found = value.attribute_text(key, wanted), value.attr(key)
    if found is None:
        return text in ("{}", "false", "None")
    return found.translate(_SPELLING) == text.translate(_SPELLING)
