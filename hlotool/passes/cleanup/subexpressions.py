"""Computes each value once.

Never merged: side effects and random numbers, elided constants (which only look equal), barriers,
transfers in flight, loops and calls, fresh buffers, and either end of a control edge. Nothing is merged
across a barrier either, since what comes out of one is a value of its own.
"""

from __future__ import annotations

from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import ClassVar

from hlotool.hlo import Computation, Instruction, Module, opcodes
from hlotool.hlo.attributes import is_elided
from hlotool.rewrite import Effects, computations_free_to_change, replace_each
from hlotool.rewrite.base import Pass, PassContext

_NEVER_MERGED = opcodes.CONTROL_FLOW | {"after-all", "add-dependency", "domain", "opt-barrier", "parameter"}
_MOST_COMPARED = 16  # instructions of a reducer; larger computations are equal only to themselves


@dataclass(frozen=True)
class CommonSubexpressions(Pass):
    """Merge instructions that compute the same value."""

    name: ClassVar[str] = "cse"

    collectives: bool = True
    """Also merge collectives that differ only in their channel id."""

    def run(self, module: Module, context: PassContext) -> None:
        merge_common_subexpressions(module, context, apart=() if self.collectives else opcodes.COLLECTIVE)


def merge_common_subexpressions(
    module: Module, context: PassContext | None = None, *, apart: Container[str] = ()
) -> None:
    """Instructions whose opcode is in `apart` are not merged."""
    if module.is_scheduled:
        if context:
            context.declined(module.name, "in a scheduled module, repeats are there to save memory")
        return
    for computation in computations_free_to_change(module):
        merged = replace_each(computation, _Values(apart).first_equal)
        if merged and context:
            context.changed(computation.name, f"merged {merged} repeated instructions")


class _Values:
    def __init__(self, apart: Container[str]) -> None:
        self._apart = apart
        self._effects = Effects()
        self._first: dict[Hashable, Instruction] = {}
        self._bodies: dict[Computation, Hashable] = {}

    def first_equal(self, instruction: Instruction) -> Instruction | None:
        if not self._may_merge(instruction):
            return None
        return self._first.setdefault((instruction.operands, self._signature(instruction)), instruction)

    def _may_merge(self, instruction: Instruction) -> bool:
        opcode = instruction.opcode
        if opcode in _NEVER_MERGED or opcodes.synchronous(opcode) != opcode or is_elided(instruction):
            return False
        if opcode == "custom-call" and (not instruction.operands or instruction.mentions("aliasing")):
            return False
        return opcode not in self._apart and not self._effects.of(instruction)

    def _signature(self, instruction: Instruction) -> Hashable:
        attributes: dict[str, Hashable] = {**instruction.attrs}
        attributes.pop("metadata", None)
        if "channel_id" in attributes:
            attributes["channel_id"] = True  # having one changes what the groups count; its value doesn't
        if instruction.opcode not in opcodes.NEVER_CALLS:
            for name in opcodes.CALLEE_ATTRIBUTES:
                if name in attributes:
                    attributes[name] = tuple(map(self._body, instruction.callees_of(name)))
        return instruction.opcode, instruction.shape, instruction.payload, frozenset(attributes.items())

    def _body(self, computation: Computation) -> Hashable:
        """JAX gives each reduction a reducer of its own, so they are compared by what they hold."""
        if computation not in self._bodies:
            members = computation.instructions
            body: Hashable = computation
            if len(members) <= _MOST_COMPARED and not any(map(is_elided, members)):
                body = tuple(
                    (self._signature(member), tuple(map(members.index, member.operands)), member.is_root)
                    for member in members
                )
            self._bodies[computation] = body
        return self._bodies[computation]
