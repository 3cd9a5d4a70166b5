"""Works out the integer that an instruction has on each device, from device ids and constants."""

from __future__ import annotations

import operator
from collections.abc import Callable

from hlotool.analysis.integers import ARITHMETIC, COMPARISONS, wrapping
from hlotool.analysis.values import COPIES, Value, ValueFlow
from hlotool.hlo import Instruction, Module, opcodes, stages
from hlotool.hlo.attributes import constant_values, is_elided

Values = tuple[int, ...]

_MOST_DEPTH = 60  # an offset takes a handful of steps
_SAME_VALUE = opcodes.REARRANGES | {"broadcast", "convert"}
_COPIES = COPIES | {"reshape"}


class _Unknown(Exception):
    pass


def _shifted(shift: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def apply(a: int, b: int) -> int:
        if a < 0 or not 0 <= b < 64:
            raise _Unknown
        return shift(a, b)

    return apply


_ARITHMETIC: dict[str, Callable[..., int]] = ARITHMETIC | {
    "abs": abs,
    "shift-left": _shifted(operator.lshift),
    "shift-right-logical": _shifted(operator.rshift),
    "clamp": lambda low, x, high: min(max(x, low), high),
}


class PerDevice:
    """Devices are numbered as `device_groups` numbers them. It remembers its answers."""

    def __init__(self, module: Module) -> None:
        self._replicas = module.replica_count
        self._partitions = stages.device_count(module) // self._replicas
        self._flow = ValueFlow(module)
        self._counts_replicas = self._replicas > 1 or self._partitions == module.num_partitions
        self._known: dict[Instruction, Values | None] = {}

    def values(self, instruction: Instruction) -> Values | None:
        """None unless it is one integer that follows from `partition-id`, `replica-id` and constants."""
        try:
            return self._values(instruction, 0)
        except (_Unknown, ZeroDivisionError):
            return None

    def _values(self, instruction: Instruction, depth: int) -> Values:
        if instruction not in self._known:
            self._known[instruction] = None
            shape = instruction.shape
            if depth < _MOST_DEPTH and shape.element_count == 1 and shape.dtype[0] in "sup":
                exact = self._evaluate(instruction, depth + 1)
                wrap = bool if shape.dtype == "pred" else wrapping(shape.dtype)
                self._known[instruction] = tuple(int(wrap(value)) for value in exact)
        values = self._known[instruction]
        if values is None:
            raise _Unknown
        return values

    def _evaluate(self, instruction: Instruction, depth: int) -> list[int]:
        opcode, devices = instruction.opcode, range(self._replicas * self._partitions)
        if opcode == "partition-id":
            return [device % self._partitions for device in devices]
        if opcode == "replica-id" and self._counts_replicas:
            return [device // self._partitions for device in devices]
        if opcode == "constant":
            return _table(instruction) * len(devices)
        if opcode == "dynamic-slice":
            return self._look_up(instruction, depth)
        if opcode in ("get-tuple-element", "parameter"):
            return list(self._values(self._origin(instruction), depth))
        rule: Callable[..., int] | None
        if opcode == "compare":
            rule = COMPARISONS.get(instruction.attr("direction") or "")
        else:
            rule = int if opcode in _SAME_VALUE else _ARITHMETIC.get(opcode)
        if rule is None:
            raise _Unknown
        return list(map(rule, *(self._values(operand, depth) for operand in instruction.operands)))

    def _origin(self, value: Instruction) -> Instruction:
        """What makes it, if calls and loops only hand that on. Offsets and their tables get hoisted so."""
        origins = self._flow.origins([Value(value)], lambda op: op.operands if op.opcode in _COPIES else ())
        if len(origins) != 1 or origins[0].path:
            raise _Unknown
        return origins[0].instruction

    def _look_up(self, lookup: Instruction, depth: int) -> list[int]:
        source, *offsets = lookup.operands
        table = _table(self._origin(source))
        if len(offsets) != source.shape.rank or not table:
            raise _Unknown
        places = [0] * (self._replicas * self._partitions)
        for size, offset in zip(source.shape.dims, offsets, strict=True):
            indices = self._values(offset, depth)
            places = [p * size + min(max(i, 0), size - 1) for p, i in zip(places, indices, strict=True)]
        return [table[place] for place in places]


def reads_elided_table(instruction: Instruction) -> bool:
    """Whether this scalar is looked up by device id in a constant that the dump left out."""
    found, pending = {instruction}, [instruction]
    while pending and len(found) < _MOST_DEPTH:
        fresh = [operand for operand in pending.pop().operands if operand not in found]
        found.update(fresh)
        pending += fresh
    leaves = {source.opcode for source in found if not source.operands}
    by_device = leaves - {"constant"} and leaves <= {"constant", "partition-id", "replica-id"}
    return bool(by_device) and not pending and any(map(is_elided, found))


def _table(source: Instruction) -> list[int]:
    if source.opcode == "iota" and source.shape.rank == 1 and source.shape.element_count <= 1 << 20:
        return list(range(source.shape.element_count))
    values = constant_values(source)
    if values is None or not all(isinstance(value, int) for value in values):
        raise _Unknown
    return [int(value) for value in values]
