"""Drops instructions that only pass a value on, and joins chains of reshapes and transposes.

No rule here touches arithmetic, so results stay the same to the bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from hlotool.hlo import Builder, Instruction, Module, Shape, stages
from hlotool.hlo.attributes import dot_dimensions
from hlotool.hlo.groups import replica_groups
from hlotool.passes.cleanup.layouts import is_laid_out, needs_its_layout
from hlotool.rewrite import (
    Effects,
    device_groups,
    main_computations,
    remove_dead_instructions,
    replace_each,
    touches_host,
)
from hlotool.rewrite.base import Pass, PassContext
from hlotool.rewrite.replacing import Rule

_SHARDING_NOTES = frozenset(
    {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "xla.sdy.FuncResultSharding"}
)


@dataclass(frozen=True)
class Simplify(Pass):
    """Drop copies, sharding notes and other instructions that only pass a value on."""

    name: ClassVar[str] = "simplify"

    def run(self, module: Module, context: PassContext) -> None:
        simplify(module, context)


def simplify(module: Module, context: PassContext | None = None) -> None:
    if module.is_scheduled or is_laid_out(module):
        if context:
            context.declined(module.name, "its copies and layouts are the compiler's; unfuse it first")
        return
    rules = dict(_RULES)
    if not stages.needs_partitioning(module):
        rules["custom-call"] = _sharding_note

    rewired: list[Instruction] = []

    def apply(instruction: Instruction) -> Instruction | None:
        rule, operands = rules.get(instruction.opcode), instruction.operands
        if rule is None or instruction.shape.dynamic or needs_its_layout(instruction):
            return None
        replacement = rule(instruction)
        if replacement is None and instruction.operands != operands:
            rewired.append(instruction)  # what it read before may be dead, and would still count as a user
        return replacement

    effects = Effects()
    for computation in main_computations(module):
        rewired.clear()
        if count := replace_each(computation, apply) + len(rewired):
            remove_dead_instructions(computation, effects)
            if context:
                context.changed(computation.name, f"simplified {count} instructions")


def _unchanged(instruction: Instruction) -> Instruction | None:
    """For opcodes that do nothing when their result has the type of their first operand."""
    source = instruction.operands[0]
    same = source.shape.bare == instruction.shape.bare
    return source if same and not touches_host(instruction) else None


def _copy(copy: Instruction) -> Instruction | None:
    is_result = copy.is_root or any(user.is_root and user.opcode == "tuple" for user in copy.users)
    if is_result and copy.operands[0].opcode == "parameter":
        return None  # the compiler would have to put it back
    return _unchanged(copy)


def _sharding_note(call: Instruction) -> Instruction | None:
    is_note = call.string("custom_call_target") in _SHARDING_NOTES and len(call.operands) == 1
    return _unchanged(call) if is_note else None


def _alone_in_its_group(collective: Instruction) -> Instruction | None:
    if replica_groups(collective) and all(len(group) == 1 for group in device_groups(collective)):
        return _unchanged(collective)
    return None


def _broadcast(broadcast: Instruction) -> Instruction | None:
    in_order = broadcast.ints("dimensions") == tuple(range(broadcast.shape.rank))
    return _unchanged(broadcast) if in_order else None


def _reshape(reshape: Instruction) -> Instruction | None:
    source = reshape.operands[0]
    if source.opcode == "reshape" and not source.operands[0].shape.dynamic:
        source = source.operands[0]
        if source.shape.bare != reshape.shape.bare:
            reshape.set_operands([source])
            return None
        return source
    return _unchanged(reshape)


def _transpose(transpose: Instruction) -> Instruction | None:
    source, order = transpose.operands[0], transpose.ints("dimensions")
    if source.shape.dtype != transpose.shape.dtype:
        return None
    if source.opcode == "transpose" and source.operands[0].shape.dtype == source.shape.dtype:
        inner = source.ints("dimensions")
        source, order = source.operands[0], tuple(inner[d] for d in order)
        transpose.set_operands([source])
        transpose.set_attrs(dimensions=order)
    if _ascends([d for d in order if source.shape.dims[d] != 1]):
        return Builder(transpose.computation, like=transpose).reshape(source, transpose.shape.dims)
    return _swapped_dot(source, order) if source.opcode == "dot" and len(source.users) == 1 else None


def _swapped_dot(dot: Instruction, order: tuple[int, ...]) -> Instruction | None:
    """`transpose(a @ b)` as `b' @ a'`, where swapping the operands gives just that order."""
    dims = dot_dimensions(dot)
    batch, middle = len(dims.lhs_batch), len(dims.lhs_batch) + len(dims.lhs_free)
    if (
        order != (*range(batch), *range(middle, len(order)), *range(batch, middle))
        or dot.control_predecessors
    ):
        return None
    if len(dot.operands) > 2 or dot.attr("algorithm") or dot.is_root:
        return None
    shape = Shape(dot.shape.dtype, tuple(dot.shape.dims[d] for d in order))
    swapped = Builder(dot.computation).clone(dot, dot.operands[::-1], shape=shape)
    sides = {"lhs": "rhs", "rhs": "lhs"}
    attributes = {sides.get(key[:3], key[:3]) + key[3:]: text for key, text in dot.attrs.items()}
    swapped.attrs.clear()
    swapped.attrs.update(attributes)
    if precision := dot.attr("operand_precision"):
        swapped.set_attrs(operand_precision=precision.strip("{}").split(",")[::-1])
    return swapped


def _dot(dot: Instruction) -> None:
    """Reads through a transposed operand, where the result keeps its order."""
    for index, side in enumerate(("lhs", "rhs")):
        operand = dot.operands[index]
        if operand.opcode != "transpose" or operand.operands[0].shape.dtype != operand.shape.dtype:
            continue
        order, dims = operand.ints("dimensions"), dot_dimensions(dot)
        if len(dot.operands) == 2 and _ascends([order[d] for d in (dims.lhs_free, dims.rhs_free)[index]]):
            for key in (f"{side}_batch_dims", f"{side}_contracting_dims"):
                if key in dot.attrs:
                    dot.set_attrs(**{key: [order[d] for d in dot.ints(key)]})
            dot.set_operand(index, operand.operands[0])


def _ascends(numbers: Sequence[int]) -> bool:
    return list(numbers) == sorted(numbers)


def _element(element: Instruction) -> Instruction | None:
    source = element.operands[0]
    if source.opcode != "tuple":
        return None
    value = source.operands[element.integer("index")]
    return value if value.shape.bare == element.shape.bare else None


_RULES: dict[str, Rule] = {
    "all-gather": _alone_in_its_group,
    "all-reduce": _alone_in_its_group,
    "broadcast": _broadcast,
    "concatenate": _unchanged,
    "convert": _unchanged,
    "copy": _copy,
    "dot": _dot,
    "dynamic-slice": _unchanged,
    "get-tuple-element": _element,
    "reduce-scatter": _alone_in_its_group,
    "reshape": _reshape,
    "slice": _unchanged,
    "transpose": _transpose,
}
