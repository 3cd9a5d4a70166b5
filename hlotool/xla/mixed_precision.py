"""A compiled module may mix float types in one instruction. StableHLO needs the conversions spelled out.

It shares nothing with the clean-up pass that does the same, so that running a module can check that pass.
"""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction, opcodes
from hlotool.hlo.shape import dtype_bits, is_float

_FOLD = opcodes.REDUCES | {"scatter"}
_CHANGE_TYPE = frozenset(("bitcast", "convert", "stochastic-convert"))
_OF_ONE_TYPE = (opcodes.ELEMENTWISE | opcodes.COLLECTIVE | opcodes.MOVES) - _CHANGE_TYPE


def in_one_precision(op: Instruction) -> Instruction | None:
    """The same between conversions: in its reducer's type, or else its widest. None if it mixes none."""
    if op.shape.is_tuple:
        return None
    types = {value.shape.dtype for value in (op, *op.operands) if is_float(value.shape.dtype)}
    if op.opcode in _FOLD or op.opcode == "select-and-scatter":
        dtype = op.callee("to_apply" if op.opcode in _FOLD else "scatter").root.shape.dtype
    elif op.opcode in _OF_ONE_TYPE and types:
        dtype = max(sorted(types), key=dtype_bits)
    else:
        return None
    if types <= {dtype} or not is_float(dtype):
        return None
    b = Builder(op.computation, like=op)
    operands = [b.convert(x, dtype) if is_float(x.shape.dtype) else x for x in op.operands]
    shape = op.shape.with_dtype(dtype) if is_float(op.shape.dtype) else op.shape
    return b.convert(b.clone(op, operands, shape=shape), op.shape.dtype)
