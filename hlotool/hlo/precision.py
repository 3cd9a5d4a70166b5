"""Spells out conversions that a compiled module leaves implicit, and that StableHLO refuses."""

from __future__ import annotations

from hlotool.hlo.builder import Builder
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Shape


def in_reducer_types(reduce: Instruction) -> Instruction | None:
    """A `reduce` of several arrays that reads and gives its reducer's types. None for any other."""
    if reduce.opcode != "reduce" or not reduce.shape.is_tuple:
        return None
    types = [leaf.dtype for leaf in reduce.callee("to_apply").root.shape.leaves()]
    results = reduce.shape.elements
    if [shape.dtype for shape in (*results, *(x.shape for x in reduce.operands))] == types * 3:
        return None
    b = Builder(reduce.computation, like=reduce)
    operands = [b.convert(x, dtype) for x, dtype in zip(reduce.operands, types * 2, strict=True)]
    exact = b.clone(reduce, operands, shape=Shape.tuple_of(Shape(dtype, results[0].dims) for dtype in types))
    return b.op("tuple", *(b.convert(b.element(exact, n), shape.dtype) for n, shape in enumerate(results)))
