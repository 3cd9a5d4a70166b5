"""The same program with noise in the last digits of its sums, as another order of their terms would give.

It shows which results hang on rounding alone: an argmax of equal rows, or the sign of what cancels to zero.
"""

from __future__ import annotations

from collections.abc import Callable

from hlotool.hlo import Builder, Instruction, Module, Shape

_NOISE = 1e-14  # relative, and far below the tolerance of the comparison


def jittered(wide: Module) -> Module:
    """A copy of a `widened` module that takes one more argument, an f64[] seed."""
    module = wide.copy()
    arguments = [user for parameter in module.entry.parameters for user in parameter.users]
    sums = [i for i in module.find("dot", "convolution", "reduce") if i.shape.dtype == "f64" and _adds(i)]
    seed = Builder(module.entry).parameter(Shape("f64"))

    def seeded(b: Builder, x: Instruction) -> Instruction:
        return _scaled(b, x, b.op("broadcast", seed, shape=x.shape, dimensions=()))

    for argument in arguments:
        if argument.opcode == "convert" and argument.shape.dtype == "f64":
            _pass_through(argument, seeded)
    for total in sums:
        _pass_through(total, _noisy)
    return module


def _adds(op: Instruction) -> bool:
    return op.opcode != "reduce" or op.callee("to_apply").root.opcode == "add"


def _noisy(b: Builder, x: Instruction) -> Instruction:
    """By its place and its last digits, so that devices which agreed on it still do."""
    place = b.reshape(
        b.op("iota", shape=Shape("f64", (x.shape.element_count,)), iota_dimension=0), x.shape.dims
    )
    digits = b.op("remainder", b.op("divide", x, b.full(x.shape, _NOISE)), b.full(x.shape, 1000))
    noisy = _scaled(b, x, b.op("sine", b.op("add", place, digits)))
    # A sum with digits to spare, such as a count, is exact in any order.
    short = b.op("reduce-precision", x, shape=x.shape, exponent_bits=11, mantissa_bits=23)
    return b.op("select", b.op("compare", x, short, direction="EQ"), x, noisy)


def _scaled(b: Builder, x: Instruction, amount: Instruction) -> Instruction:
    return b.op("add", x, b.op("multiply", x, b.op("multiply", amount, b.full(x.shape, _NOISE))))


def _pass_through(value: Instruction, change: Callable[[Builder, Instruction], Instruction]) -> None:
    users, was_root = value.users, value.is_root
    changed = change(Builder(value.computation), value)
    for user in users:
        user.set_operands([changed if operand is value else operand for operand in user.operands])
    if was_root:
        value.computation.root = changed
