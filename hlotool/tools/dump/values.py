"""Which of a call's integer arguments a dump records: only those on which the amount of work depends."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from hlotool.analysis.arguments import arguments_of, holds_integers
from hlotool.analysis.loops import TripCounts
from hlotool.analysis.routed_rows import RAGGED_EXCHANGE
from hlotool.analysis.values import Value, ValueFlow
from hlotool.costmodel.control import deciding_scalars
from hlotool.costmodel.kernels import is_kernel, read_body
from hlotool.costmodel.kernels.call import scalar_operands
from hlotool.hlo import Instruction, Module, parse
from hlotool.xla.kernels import read_kernel

_SIGNS = ("tpu_custom_call", RAGGED_EXCHANGE, "ragged-dot", " while(")


def deciding_values(text: str, passed: Mapping[int, Sequence[int]]) -> dict[int, str]:
    """Their numbers and names. The rest, such as a batch of tokens, stays out of the dump."""
    if not passed or not any(sign in text for sign in _SIGNS):
        return {}
    module = parse(text)

    def integer_operands(op: Instruction) -> list[Instruction]:
        return [x for x in op.operands if x.shape.is_tuple or holds_integers(x.shape)]

    origins = set(ValueFlow(module).origins(_deciders(module), integer_operands))
    return {
        n: each.name for n, each in enumerate(arguments_of(module)) if n in passed and each.value in origins
    }


def _deciders(module: Module) -> Iterator[Value]:
    trips = TripCounts(module)
    for op in module.find("custom-call", "while", "ragged-dot", RAGGED_EXCHANGE):
        if op.opcode == "while" and trips.of(op) is None:
            yield from deciding_scalars(op)
        elif op.opcode == RAGGED_EXCHANGE:
            yield Value(op.operands[3])
        elif op.opcode == "ragged-dot":
            yield Value(op.operands[2])
        elif is_kernel(op) and not isinstance(kernel := read_body(op, read_kernel), str):
            yield from map(Value, scalar_operands(op, kernel).values())
