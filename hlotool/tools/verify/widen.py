"""The same program in 64-bit floats, where rounding is too small to hide a wrong term."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from hlotool.hlo import Builder, Instruction, Module, Shape, opcodes
from hlotool.hlo.shape import dtype_bits, is_float
from hlotool.xla.portable import leaves_of, packed

# These depend on how their numbers are stored, so they keep their types, between conversions.
_RIGID = ("bitcast-convert", "constant", "custom-call", "scaled-dot", "stochastic-convert", "topk")


def widened(module: Module, quantized: Collection[str] = ()) -> Module:
    """A copy of a `portable` module that takes the same arguments, and computes and returns f64.

    It still rounds where it converts to one of the types in `quantized`.
    """
    module = module.copy()
    rigid = [*module.find(*_RIGID), *module.entry.parameters]
    rigid += [convert for convert in module.find("convert") if convert.shape.dtype in quantized]
    fixed = set(module.callees_first(roots)) if (roots := tuple(c for i in rigid for c in i.callees)) else ()
    declared = {i: (i.shape, [operand.shape for operand in i.operands]) for i in rigid}
    for instruction in module.instructions():
        if instruction.computation not in fixed:
            instruction.shape = _wide(instruction.shape)
            if instruction.opcode == "dot":  # a random number generator names an algorithm too
                instruction.attrs.pop("algorithm", None)
    for instruction, (shape, operand_shapes) in declared.items():
        if instruction.computation not in fixed:
            _restore(instruction, shape, operand_shapes)
    return module


def quantized_types(before: Module, after: Module) -> list[str]:
    """The float types to which `after` rounds, no less often than `before`, which doesn't compute in them."""
    old, new = (Counter(i.shape.dtype for i in m.find("convert") if _narrows(i)) for m in (before, after))
    arithmetic = before.find(
        "add", "subtract", "multiply", "divide", *opcodes.MATMUL, *opcodes.TRANSCENDENTAL
    )
    return sorted({dtype for dtype in new if new[dtype] >= old[dtype]} - {i.shape.dtype for i in arithmetic})


def _narrows(convert: Instruction) -> bool:
    source, target = convert.operands[0].shape.dtype, convert.shape.dtype
    return (
        is_float(source)
        and is_float(target)
        and source != target
        and dtype_bits(target) <= dtype_bits(source)
    )


def _wide(shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(map(_wide, shape.elements))
    if is_float(shape.dtype):
        return replace(shape, dtype="f64")
    return replace(shape, dtype="c128") if shape.dtype == "c64" else shape


def _restore(instruction: Instruction, shape: Shape, operand_shapes: list[Shape]) -> None:
    users, was_root = instruction.users, instruction.is_root
    instruction.set_operands(list(map(_converted, instruction.operands, operand_shapes)))
    instruction.shape = shape
    result = _converted(instruction, _wide(shape))
    for user in users:
        user.set_operands([result if operand is instruction else operand for operand in user.operands])
    if was_root:
        instruction.computation.root = result


def _converted(value: Instruction, shape: Shape) -> Instruction:
    if value.shape.bare == shape.bare:
        return value
    b = Builder(value.computation)
    pairs = zip(leaves_of(value), shape.leaves(), strict=True)
    return packed(b, shape, (b.convert(leaf, wanted.dtype) for leaf, wanted in pairs))
