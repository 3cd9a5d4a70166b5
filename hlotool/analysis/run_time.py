"""The small integer arrays that a run computes from constants, device ids and known arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hlotool.analysis.arguments import Contents, arguments_of, holds_integers
from hlotool.analysis.array_rules import RULES, Array
from hlotool.analysis.counters import Unknown
from hlotool.analysis.integers import integer_range
from hlotool.analysis.per_device import PerDevice
from hlotool.analysis.values import Value, ValueFlow, local_origin
from hlotool.hlo import Instruction, Module, opcodes
from hlotool.hlo.integer_text import MOST_INTEGERS

Integers = tuple[int, ...]
_Calls = tuple[Instruction, ...]  # the calls and fusions that were entered on the way to a value

_MOST_KINDS = 32  # of devices. Of more, an evenly spaced choice that includes the first and the last
_MOST_VALUES = 200_000  # computations that call another twice double the paths at each level
_MISFITS = (IndexError, KeyError, RecursionError, TypeError, ValueError, OverflowError)


class _Known(NamedTuple):
    array: Array
    arguments: frozenset[int] = frozenset()
    varies_by: frozenset[Integers] = frozenset()  # each has a number for every device


@dataclass(frozen=True)
class Outcomes:
    kinds: list[tuple[Integers | None, ...]]
    """For each kind of device, the contents of each array, row by row. None where they aren't known."""
    assumptions: tuple[str, ...]


class RunTime:
    """It remembers its answers, so make a new one after an edit."""

    def __init__(self, module: Module, contents: Contents) -> None:
        self._module, self._contents = module, contents
        self.flow = ValueFlow(module)
        self._known: dict[tuple[Value, _Calls, int | None], _Known | None] = {}

    def of(self, values: Sequence[Value]) -> Outcomes:
        first = [known for value in values if (known := self._find(value, (), 0))]
        keys = list(zip(*sorted(frozenset[Integers]().union(*(k.varies_by for k in first))), strict=False))
        devices = sorted({key: device for device, key in enumerate(keys)}.values()) or [0]
        if len(devices) > _MOST_KINDS:
            devices = [devices[n * (len(devices) - 1) // (_MOST_KINDS - 1)] for n in range(_MOST_KINDS)]
        found = ([self._find(value, (), device) for value in values] for device in devices)
        kinds = (tuple(tuple(k.array.ravel().tolist()) if k else None for k in each) for each in found)
        used = frozenset[int]().union(*(known.arguments for known in first))
        return Outcomes(list(dict.fromkeys(kinds)), self._contents.sentence(used))

    @cached_property
    def _per_device(self) -> PerDevice:
        return PerDevice(self._module)

    def _find(self, value: Value, calls: _Calls, device: int) -> _Known | None:
        value = local_origin(value)
        for key in ((value, calls, None), (value, calls, device)):
            if key in self._known:
                return self._known[key]
        if len(self._known) > _MOST_VALUES:
            return None
        self._known[value, calls, None] = None  # which is also what a loop's counter finds of itself
        try:
            known = self._evaluate(value, calls, device)
        except (Unknown, *_MISFITS):
            return None
        del self._known[value, calls, None]
        self._known[value, calls, device if known.varies_by else None] = known
        return known

    def _need(self, value: Value, calls: _Calls, device: int) -> _Known:
        known = self._find(value, calls, device)
        if known is None:
            raise Unknown
        return known

    def _evaluate(self, value: Value, calls: _Calls, device: int) -> _Known:
        op, path = value
        if not op.shape.is_tuple and (not holds_integers(op.shape) or op.shape.element_count > MOST_INTEGERS):
            raise Unknown
        if op.opcode in ("fusion", "call"):
            return self._need(Value(op.callees[0].root, path), (*calls, op), device)
        if op.opcode == "parameter" and calls:
            return self._need(Value(calls[-1].operands[op.parameter_number], path), calls[:-1], device)
        if op.opcode == "parameter" and op.computation is self._module.entry:
            return self._argument(value, device)
        if op.opcode == "parameter" or op.opcode in opcodes.CONTROL_FLOW:
            origins = [self._need(each, (), device) for each in self.flow.origins([value]) if each != value]
            if not all(np.array_equal(each.array, origins[0].array) for each in origins):
                raise Unknown
            return _derived(origins[0].array, origins)
        if op.opcode in opcodes.DEVICE_ID:
            return self._by_device(op, device)
        rule = RULES[op.opcode]
        operands = [self._need(Value(operand), calls, device) for operand in op.operands]
        known = _derived(_wrapped(rule(op, *(each.array for each in operands)), op.shape.dtype), operands)
        # An offset is the same on many devices, which so needn't each be tried.
        if known.varies_by and not known.arguments and not op.shape.rank and self._per_device.values(op):
            return self._by_device(op, device)
        return known

    def _by_device(self, op: Instruction, device: int) -> _Known:
        each = self._per_device.values(op)
        if each is None:
            raise Unknown
        return _Known(np.array(each[device], np.int64), varies_by=frozenset([each]))

    def _argument(self, value: Value, device: int) -> _Known:
        arguments = arguments_of(self._module) if self._contents.values else []
        if len(arguments) != self._contents.arguments:
            raise Unknown
        number = [argument.value for argument in arguments].index(value)
        array, dims = np.array(self._contents.values[number], np.int64), arguments[number].shape.dims
        if array.size in (1, math.prod(dims)):
            return _Known(np.resize(array, dims), frozenset([number]))
        counts, shard_of = arguments[number].shards()
        whole = array.reshape([size for pair in zip(counts, dims, strict=True) for size in pair])
        place = np.unravel_index(shard_of[device], counts)
        shard = whole[tuple(index for each in place for index in (each, slice(None)))]
        return _Known(shard, frozenset([number]), frozenset([tuple(shard_of)]))


def _derived(array: Array, sources: Sequence[_Known]) -> _Known:
    return _Known(
        array,
        frozenset[int]().union(*(each.arguments for each in sources)),
        frozenset[Integers]().union(*(each.varies_by for each in sources)),
    )


def _wrapped(array: Array, dtype: str) -> Array:
    array, (low, high) = np.asarray(array, np.int64), integer_range(dtype)
    return array if high >> 32 else np.asarray((array - low) % (high + 1 - low) + low)
