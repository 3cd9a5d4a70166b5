"""The same program with noise in the last digits of its sums and functions, as a rewrite would give.

It shows which results hang on rounding alone: an argmax of equal rows, or the sign of what cancels to zero.
"""

from __future__ import annotations

from collections.abc import Callable

from hlotool.hlo import Builder, Instruction, Module, Shape, opcodes

_NOISE = 1e-14  # relative: some fifty steps of an f64


def jittered(wide: Module) -> Module:
    """A copy of a `widened` module that takes one more argument, an f64[] seed from -1 to 1."""
    module = wide.copy()
    arguments = [user for parameter in module.entry.parameters for user in parameter.users]
    rounding = [i for c in module.control_computations() for i in c if i.shape.dtype == "f64" and _rounds(i)]
    seed = Builder(module.entry).parameter(Shape("f64"))

    def seeded(b: Builder, x: Instruction) -> Instruction:
        # An argument such as 6 or 0.5 stays: it is there to meet a threshold exactly.
        return _unless_short(b, x, _scaled(b, x, b.op("broadcast", seed, shape=x.shape, dimensions=())), 3)

    for argument in arguments:
        if argument.opcode == "convert" and argument.shape.dtype == "f64":
            _pass_through(argument, seeded)
    for value in rounding:
        _pass_through(value, _noisy)
    return module


def _rounds(op: Instruction) -> bool:
    """Products are left out: the seed changes how they round."""
    if op.opcode == "reduce":
        return op.callee("to_apply").root.opcode == "add"
    return op.opcode in {"add", "subtract", "divide"} | opcodes.MATMUL | opcodes.TRANSCENDENTAL


def _noisy(b: Builder, x: Instruction) -> Instruction:
    """By its place and its last digits, so that devices which agreed on it still do."""
    place = b.reshape(
        b.op("iota", shape=Shape("f64", (x.shape.element_count,)), iota_dimension=0), x.shape.dims
    )
    bits = b.op("bitcast-convert", x, shape=x.shape.with_dtype("s64"))
    digits = b.convert(b.op("and", bits, b.full(bits.shape, 1023)), "f64")
    noisy = _scaled(b, x, b.op("sine", b.op("add", place, digits)))
    # A sum with digits to spare, such as a count, is exact in any order.
    return _unless_short(b, x, noisy, 23)


def _unless_short(b: Builder, x: Instruction, changed: Instruction, bits: int) -> Instruction:
    short = b.op("reduce-precision", x, shape=x.shape, exponent_bits=11, mantissa_bits=bits)
    return b.op("select", b.op("compare", x, short, direction="EQ"), x, changed)


def _scaled(b: Builder, x: Instruction, amount: Instruction) -> Instruction:
    return b.op("add", x, b.op("multiply", x, b.op("multiply", amount, b.full(x.shape, _NOISE))))


def _pass_through(value: Instruction, change: Callable[[Builder, Instruction], Instruction]) -> None:
    users, was_root = value.users, value.is_root
    changed = change(Builder(value.computation), value)
    for user in users:
        user.set_operands([changed if operand is value else operand for operand in user.operands])
    if was_root:
        value.computation.root = changed
