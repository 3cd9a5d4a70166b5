"""Puts the body of a call, or of a fusion, in the place of its caller."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from hlotool.analysis.divergence import Divergence
from hlotool.hlo import Builder, Computation, Instruction, Module
from hlotool.hlo.shape import is_float
from hlotool.hlo.sources import inlined_metadata
from hlotool.rewrite import caller_counts, main_computations, ordered_by_hand, renew_channel
from hlotool.rewrite.base import Pass, PassContext

# Calls that call calls twice can double a module at every level.
_MOST_REPEATED_INSTRUCTIONS = 300_000
_MEANINGFUL_ATTRIBUTE = re.compile(
    r'inlineable="false"|_xla_compute_type|_xla_stream_annotation|_scheduling_group_id|MUST_FUSE'
)

Objection = Callable[[Instruction], str | None]


@dataclass(frozen=True)
class Inline(Pass):
    """Replace calls by their bodies, but for those that carry a meaning of their own."""

    name: ClassVar[str] = "inline"

    def run(self, module: Module, context: PassContext) -> None:
        inline_calls(module, context)


def inline_calls(module: Module, context: PassContext | None = None) -> None:
    fixed = Divergence(module).answered_elsewhere
    inliner = Inliner(module, "call", lambda call: _objection_to_call(call, fixed), context)
    if sum(map(inliner.flatten, main_computations(module))):
        module.remove_unused_computations()


def _objection_to_call(call: Instruction, fixed: set[Computation]) -> str | None:
    if call.callees[0] in fixed:
        return "devices may meet in it by different ways, and its copies would be on different channels"
    if call.flag("is_composite"):
        return "it is a composite, which the compiler may replace as a whole"
    if found := _MEANINGFUL_ATTRIBUTE.search(call.attr("frontend_attributes") or ""):
        return f"it is marked {found.group()}"
    if call.callee("to_apply").attrs != call.computation.attrs:
        return "it runs on another execution thread"
    if any(value for value in call.backend_config.values()):
        return "it has a backend_config"
    return None


def _inlined_size(module: Module, opcode: str) -> int:
    sizes: dict[Computation, int] = {}
    for computation in module.callees_first():
        callees = (callee for caller in computation.find(opcode) for callee in caller.callees)
        sizes[computation] = len(computation.instructions) + sum(sizes[callee] for callee in callees)
    return max(sizes.values(), default=0)


class Inliner:
    """Inlines the instructions of one opcode. Give it computations callees first."""

    def __init__(
        self, module: Module, opcode: str, objection: Objection, context: PassContext | None
    ) -> None:
        self._module, self._opcode, self._objection, self._context = module, opcode, objection, context
        self._callers = caller_counts(module)
        self._repeated = 0
        # Where it could never all be inlined, the first few levels give what gain there is.
        is_hopeless = _inlined_size(module, opcode) > 100 * _MOST_REPEATED_INSTRUCTIONS
        self._most_repeated = _MOST_REPEATED_INSTRUCTIONS // (300 if is_hopeless else 1)

    def flatten(self, computation: Computation) -> int:
        if not computation.find(self._opcode):
            return 0
        pinned = ordered_by_hand(computation)
        names = {instruction.name for instruction in computation.instructions}
        results: dict[Instruction, Instruction] = {}
        order: list[Instruction] = []
        for instruction in computation.instructions:
            if not results.keys().isdisjoint(instruction.operands):
                instruction.set_operands([results.get(operand, operand) for operand in instruction.operands])
            if instruction.opcode == self._opcode and self._may_inline(instruction, pinned):
                results[instruction] = self._expand(instruction, order, names)
            else:
                order.append(instruction)
        computation.root = results.get(computation.root, computation.root)
        for caller in results:
            computation.remove(caller)
        computation.reorder(order)
        return len(results)

    def _may_inline(self, caller: Instruction, pinned: set[Instruction]) -> bool:
        reason = "it has control edges" if caller in pinned else self._objection(caller)
        reason = reason or self._objection_to_repeating(caller.callees[0])
        if self._context and reason:
            self._context.declined(caller, reason)
        elif self._context:
            self._context.changed(caller, f"inlined %{caller.callees[0].name}")
        return reason is None

    def _objection_to_repeating(self, callee: Computation) -> str | None:
        if self._callers[callee] == 1:
            return None
        for member in callee.instructions:
            if member.opcode in ("send", "recv", "async-start"):
                return f"%{callee.name} has several callers, and its {member.opcode} can't be repeated"
        if self._repeated + len(callee.instructions) > self._most_repeated:
            return f"inlining has already added {self._repeated:,} instructions"
        self._repeated += len(callee.instructions)
        return None

    def _expand(self, caller: Instruction, order: list[Instruction], names: set[str]) -> Instruction:
        callee, builder = caller.callees[0], Builder(caller.computation)
        is_shared = self._callers[callee] > 1

        def fitted(value: Instruction, wanted: Instruction) -> Instruction:
            # A compiled module may change a float's width on the way in or out.
            if value.shape.dtype != wanted.shape.dtype and is_float(wanted.shape.dtype):
                order.append(builder.convert(value, wanted.shape.dtype))
                return order[-1]
            return value

        copies = {p: fitted(caller.operands[p.parameter_number], p) for p in callee.parameters}
        for member in callee.instructions:
            if member.opcode == "parameter":
                continue
            copy = copies[member] = builder.clone(member, [copies[operand] for operand in member.operands])
            order.append(copy)
            copy.line, copy.column = member.line, member.column
            if caller.opcode == "call" and (metadata := inlined_metadata(member, caller)):
                copy.attrs["metadata"] = metadata
            if member.control_predecessors:
                copy.set_control_predecessors(copies[other] for other in member.control_predecessors)
            if is_shared:
                self._make_distinct(copy)
            elif member.name not in names:
                copy.name = member.name
            names.add(copy.name)
        return fitted(copies[callee.root], caller)

    def _make_distinct(self, copy: Instruction) -> None:
        renew_channel(copy)
        if copy.opcode == "fusion":  # a fused computation has one caller
            copy.attrs["calls"] = f"%{self._module.clone_computation(copy.callees[0]).name}"
            for inner in copy.callees[0].find("fusion"):
                self._make_distinct(inner)
        else:
            self._callers.update(copy.callees)
