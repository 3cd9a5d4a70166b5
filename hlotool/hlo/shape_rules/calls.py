"""Shapes of tuples, tokens, device ids, and opcodes that call computations."""

from __future__ import annotations

from collections.abc import Sequence

from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape
from hlotool.hlo.shape_rules.table import Mismatch, require, require_same, shape_rule


@shape_rule("tuple")
def _tuple(op: Instruction, *elements: Shape) -> Shape:
    return Shape.tuple_of(elements)


@shape_rule("get-tuple-element")
def _get_tuple_element(op: Instruction, x: Shape) -> Shape:
    index = op.integer("index")
    if not 0 <= index < len(x.elements):
        raise Mismatch(f"{x.bare[:200]} has no element {index}")
    return x.elements[index]


def _called(op: Instruction, attribute: str, arguments: Sequence[Shape], branch: int = 0) -> Shape:
    callee = op.callees[branch] if op.opcode == "conditional" else op.callee(attribute)
    parameters = callee.parameters
    if len(parameters) != len(arguments):
        raise Mismatch(f"it gives {len(arguments)} operands to {callee.name}, which takes {len(parameters)}")
    for argument, parameter in zip(arguments, parameters, strict=True):
        if argument is not parameter.shape:
            require_same(f"an operand differs from parameter {parameter.name}", argument, parameter.shape)
    return callee.root.shape


@shape_rule("fusion", "call")
def _call(op: Instruction, *arguments: Shape) -> Shape:
    return _called(op, "calls" if op.opcode == "fusion" else "to_apply", arguments)


@shape_rule("while")
def _while(op: Instruction, state: Shape) -> Shape:
    require(_called(op, "condition", [state]).bare == "pred[]", "its condition must return pred[]")
    require_same("its body changes the shape of its state", state, _called(op, "body", [state]))
    return state


@shape_rule("conditional")
def _conditional(op: Instruction, index: Shape, *arguments: Shape) -> Shape:
    require(len(op.callees) == len(arguments), "it needs one operand for each branch")
    results = [_called(op, "", [argument], branch) for branch, argument in enumerate(arguments)]
    for result in results[1:]:
        require_same("its branches return different shapes", results[0], result)
    return results[0]


@shape_rule("partition-id", "replica-id")
def _device_id(op: Instruction) -> Shape:
    return Shape("u32")


@shape_rule("after-all")
def _after_all(op: Instruction, *tokens: Shape) -> Shape:
    return Shape("token")
