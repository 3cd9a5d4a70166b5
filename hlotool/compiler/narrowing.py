"""Stores in bf16 the f32 values that only default-precision matmuls read, as the TPU compiler does.

The MXU rounds such an operand to bf16 anyway, so the compiler rounds it where it is made, which halves its
traffic in HBM and on the network. This leaves mixed types, and a CPU would compute other results.
So is a sum across devices that has bf16 on both sides, as `jnp.sum` over a sharded axis makes.

Evidence: the types of matmuls' operands, and of the gathers before them, in compiled dumps of f32 programs.
No compiled dump has such a sum. XLA's `bfloat16_conversion_folding.cc` folds converts into all-reduces, and
with f32 sums the estimate of GPT-3's step in int8 is 19% too long.
"""

from __future__ import annotations

from hlotool.analysis.effects import main_computations
from hlotool.compiler.tiles import as_declared, retyped
from hlotool.hlo import Builder, Computation, Instruction, Module, Shape, opcodes
from hlotool.rewrite.base import PassContext

_Value = tuple[Instruction, int | None]
"""An array, or an element of a tuple."""

_SENDS = frozenset({"all-gather", "all-to-all", "collective-permute"})
_SUMS = frozenset({"all-reduce", "reduce-scatter"})
_PASSES_ON = frozenset({"bitcast", "opt-barrier", "reshape"})
_MOVES = _SENDS | _PASSES_ON | (opcodes.MOVES - {"gather", "reverse"})
_WRITES = (_MOVES - _PASSES_ON) | opcodes.ELEMENTWISE | {"convolution", "dot", "fusion"}


def run(module: Module, context: PassContext) -> list[str]:
    if not (count := _narrow(module)):
        return []
    return [
        f"{count} f32 arrays that only default-precision matmuls read, or that are rounded anyway, are taken "
        "to be stored and sent as bf16, as the TPU compiler would."
    ]


def _narrow(module: Module) -> int:
    """Returns how many arrays became bf16."""
    operands = (x for matmul in module.find("dot", "convolution") for x in matmul.operands)
    sums = module.find(*_SUMS, *(f"{kind}-start" for kind in _SUMS))
    if not any(x.shape.dtype == "f32" for x in operands) and not any(map(_sends, sums)):
        return 0
    count = 0
    for computation in main_computations(module):
        rounded = Rounded()
        rounded.find(computation, [])
        count += sum(_retype(instruction, rounded.values) for instruction in computation.instructions)
    return count


class Rounded:
    """The values that every user rounds to bf16, or hands on to users that do."""

    def __init__(self) -> None:
        self.values: set[_Value] = set()
        self._parameters: dict[Instruction, tuple[Instruction, ...]] = {}

    def find(self, computation: Computation, results: list[int | None]) -> None:
        """`results` are those of the root that its caller rounds."""
        for value in reversed(computation.instructions):
            readers: dict[int | None, list[Instruction]] = {index: [] for index in _f32_parts(value)}
            for user in value.users if readers else ():
                is_element = user.opcode == "get-tuple-element"
                for index in readers.keys() & {user.integer("index")} if is_element else readers:
                    readers[index].append(user)
            for index, users in readers.items():
                is_kept = index not in results if value.is_root else not users
                if not is_kept and all(self._rounds(user, value, index) for user in users):
                    self.values.add((value, index))
            if value.opcode == "fusion":
                self._parameters[value] = value.callees[0].parameters
                self.find(value.callees[0], [index for index in readers if (value, index) in self.values])

    def _rounds(self, user: Instruction, value: Instruction, index: int | None) -> bool:
        opcode = opcodes.synchronous(user.opcode)
        positions = [n for n, operand in enumerate(user.operands) if operand is value]
        if opcode == "get-tuple-element":
            return (user, None) in self.values
        if opcode == "opt-barrier":
            return (user, index) in self.values
        if opcodes.is_async_done(user.opcode) and _sends(user):
            return (user, None) in self.values
        if index is not None:
            return False
        if user.opcode in ("dot", "convolution"):
            return not user.attr("algorithm") and "high" not in (user.attr("operand_precision") or "").lower()
        if user.opcode == "fusion":
            return all((self._parameters[user][n], None) in self.values for n in positions)
        if user.opcode == "tuple":
            return all((user, n) in self.values for n in positions)
        if _sends(user):
            return (
                user,
                1 if opcodes.is_async_start(user.opcode) and user.shape.is_tuple else None,
            ) in self.values
        return (
            user.shape.dtype == "bf16"
            if opcode == "convert"
            else opcode in _MOVES and (user, None) in self.values
        )


def _sends(op: Instruction) -> bool:
    """Whether it is a collective that can carry its array rounded."""
    kind = opcodes.synchronous(op.opcode)
    if kind not in _SUMS:
        return kind in _SENDS
    start = op.operands[0] if opcodes.is_async_done(op.opcode) else op
    return len(start.operands) == 1 and _holds_bf16(start.operands[0])


def _holds_bf16(value: Instruction) -> bool:
    """Whether it was only widened. A reduction of one element, which a device's own part is, adds nothing."""
    if value.opcode == "fusion":
        return _holds_bf16(value.callees[0].root)
    if value.opcode not in ("bitcast", "convert", "copy", "reduce", "reshape", "transpose"):
        return False
    source = value.operands[0]
    if source.shape.element_count != value.shape.element_count:
        return False
    return (value.opcode == "convert" and source.shape.dtype == "bf16") or _holds_bf16(source)


def _f32_parts(value: Instruction) -> list[int | None]:
    if value.shape.is_tuple:
        return [
            n for n, element in enumerate(value.shape.elements) if element.dtype == "f32" and element.dims
        ]
    return [None] if value.shape.dtype == "f32" and value.shape.dims else []


def _retype(instruction: Instruction, rounded: set[_Value]) -> int:
    opcode, shape, operands = instruction.opcode, instruction.shape, instruction.operands
    parts = [index for index in _f32_parts(instruction) if (instruction, index) in rounded]
    if not parts:
        return 0
    if opcode == "get-tuple-element":
        instruction.shape = operands[0].shape.elements[instruction.integer("index")]
    elif opcode == "tuple":
        instruction.shape = Shape.tuple_of(operand.shape for operand in operands)
    elif opcode in _PASSES_ON:
        instruction.shape = operands[0].shape if shape.is_tuple else retyped(shape, operands[0].shape.dtype)
    elif opcode in _WRITES or _sends(instruction):
        if opcode.removesuffix("-start") in _SENDS | _SUMS:
            builder = Builder(instruction.computation, like=instruction)
            narrow = builder.convert(operands[0], "bf16")
            narrow.shape = as_declared(narrow.shape)
            instruction.set_operand(0, narrow)
        elements = [retyped(e, "bf16") if n in parts else e for n, e in enumerate(shape.elements)]
        instruction.shape = Shape.tuple_of(elements) if shape.is_tuple else retyped(shape, "bf16")
        return len(parts)
    return 0
