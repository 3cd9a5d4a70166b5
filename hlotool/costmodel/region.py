"""Instructions that run as one op, with nested fusions opened up into a single flat graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hlotool.hlo import Instruction, Shape, opcodes

_NO_SIDES: frozenset[str] = frozenset()
_TOKEN = Shape("token")


class Node:
    """An instruction inside a region, or with the opcode "input", a value that comes from outside."""

    __slots__ = ("demand", "group_ends", "instruction", "opcode", "operands", "shape", "sides", "target")

    def __init__(self, instruction: Instruction, opcode: str, shape: Shape, operands: list[Node]) -> None:
        self.instruction = instruction
        self.opcode = opcode
        self.shape = shape
        self.operands = operands
        self.target = instruction.string("custom_call_target") if opcode == "custom-call" else ""
        self.demand = 0.0
        """The fraction of its elements that the region needs."""
        self.sides: frozenset[str] = _NO_SIDES
        """The main matmul's operands that it feeds: "lhs", "rhs", both or neither."""
        self.group_ends: Sequence[int] = ()
        """Of a `ragged-dot` whose routing is known."""


@dataclass(frozen=True)
class Region:
    nodes: list[Node]
    """Operands first."""
    outputs: list[tuple[Node, Shape]]
    """Each array that it produces, with the shape that says where it is stored."""


def region_of(instructions: Sequence[Instruction], outputs: Iterable[Instruction] | None = None) -> Region:
    """By default the outputs are the instructions that something outside uses."""
    nodes: list[Node] = []
    made: dict[Instruction, Node] = {}
    for instruction in instructions:
        for operand in instruction.operands:
            if operand not in made:
                made[operand] = Node(operand, "input", operand.shape, [])
                nodes.append(made[operand])
        made[instruction] = _open(instruction, [made[operand] for operand in instruction.operands], nodes)
    if outputs is None:
        inside = set(instructions)
        outputs = [i for i in instructions if i.is_root or not i.users or not inside.issuperset(i.users)]
    arrays: list[tuple[Node, Shape]] = []
    for output in outputs:
        _collect(made[output], _result_shape(output), arrays)
    return Region(nodes, arrays)


def _result_shape(instruction: Instruction) -> Shape:
    shape = instruction.shape
    if opcodes.is_async_start(instruction.opcode) and len(shape.elements) > 1:
        return shape.elements[0 if instruction.opcode == "copy-start" else 1]
    return shape


def _open(instruction: Instruction, operands: list[Node], nodes: list[Node]) -> Node:
    opcode = instruction.opcode
    if opcode == "get-tuple-element" and operands[0].opcode == "tuple":
        return operands[0].operands[instruction.integer("index")]
    if opcode.endswith("-done") and operands and operands[0].opcode != "input":
        return operands[0]
    shape = instruction.shape
    if opcode.endswith("-start"):
        opcode, shape = opcodes.synchronous(opcode), _result_shape(instruction)
    if opcode in opcodes.WRAPS and instruction.callees:
        body = instruction.callees[0]
        made: dict[Instruction, Node] = {}
        for inner in body.instructions:
            if inner.opcode != "parameter":
                made[inner] = _open(inner, [made[operand] for operand in inner.operands], nodes)
            elif inner.parameter_number < len(operands):
                made[inner] = operands[inner.parameter_number]
            else:
                made[inner] = Node(inner, "input", inner.shape, [])  # bound later, by an async update
                nodes.append(made[inner])
        return made[body.root]
    nodes.append(Node(instruction, opcode, shape, operands))
    return nodes[-1]


def _collect(node: Node, shape: Shape, arrays: list[tuple[Node, Shape]]) -> None:
    if node.opcode == "tuple" and len(node.operands) == len(shape.elements):
        for operand, element in zip(node.operands, shape.elements, strict=True):
            _collect(operand, element, arrays)
    elif leaves := list(shape.leaves()):
        arrays.extend((node, leaf) for leaf in leaves)
    elif node.opcode not in opcodes.FREE:
        arrays.append((node, _TOKEN))  # what runs only for its effect is needed all the same
