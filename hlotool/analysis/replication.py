"""Which devices hold the very same value: of a matmul, or of the condition of a branch or a loop.

It errs toward "different": an argument that doesn't say how it is sharded differs on every device.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce

from hlotool.analysis.effects import Effects
from hlotool.analysis.per_device import PerDevice
from hlotool.hlo import Computation, Instruction, Module, opcodes
from hlotool.hlo.groups import Groups, device_groups, parse_groups
from hlotool.hlo.stages import device_count

_Value = int | tuple["_Value", ...]
"""The number of a way to sort the devices into those that hold equal data. A tuple may have one each."""

_ALL_EQUAL = 0
_PARTLY_REPLICATED = re.compile(r"\{devices=\[([\d,]+)\](\S+) last_tile_dim_replicate")


class Replication:
    """Make it before any rewrite. It knows instructions by name, so it serves for copies too."""

    def __init__(self, module: Module) -> None:
        self._devices, self._per_device = range(device_count(module)), PerDevice(module)
        self._sortings: list[tuple[int, ...]] = []
        self._numbers: dict[tuple[int, ...], int] = {}
        self._known: dict[Hashable, int] = {}
        self._results: dict[Hashable, _Value] = {}
        self._by_name: dict[str, int] = {}
        self._sorted_by(0 for _ in self._devices)
        self._all_different = self._sorted_by(self._devices)
        self._by_replica = self._sorted_by(
            device * module.replica_count // len(self._devices) for device in self._devices
        )
        self._effects = Effects()
        self._follow(module.entry, [self._argument(p) for p in module.entry.parameters])

    def is_repeated(self, dot: Instruction, groups: Groups) -> bool:
        """Whether two devices of one group get the same result."""
        kinds = dict(enumerate(self._sortings[self._by_name.get(dot.name, self._all_different)]))
        return any(len(set(map(kinds.get, group))) < len(group) for group in groups)

    def versions(self, op: Instruction) -> int:
        """How many different values devices hold of a matmul, or of what it or an all-gather reads."""
        return len(set(self._sortings[self._by_name.get(op.name, self._all_different)]))

    def deciding(self, control: Instruction) -> tuple[int, ...]:
        """A number for each device, equal where they take the same branch, or as many trips."""
        return self._sortings[self._by_name.get(control.name, self._all_different)]

    def _remember(self, op: Instruction, value: _Value) -> int:
        flat = self._flat(value)
        self._by_name[op.name] = self._pair(self._by_name.get(op.name, _ALL_EQUAL), flat)
        return flat

    def _sorted_by(self, keys: Iterable[Hashable]) -> int:
        seen: dict[Hashable, int] = {}
        sorting = tuple(seen.setdefault(key, len(seen)) for key in keys)
        if sorting not in self._numbers:
            self._numbers[sorting] = len(self._sortings)
            self._sortings.append(sorting)
        return self._numbers[sorting]

    def _argument(self, parameter: Instruction) -> int:
        """A sharding speaks of partitions only: each replica has arguments of its own."""
        sharding = parameter.attr("sharding") or ""
        if sharding.startswith("{replicated"):
            return _ALL_EQUAL if parameter.attr("parameter_replication") == "{true}" else self._by_replica
        if not (match := _PARTLY_REPLICATED.match(sharding)):
            return self._all_different
        *tiles, copies = map(int, match[1].split(","))
        order = match[2]
        try:
            (listed,) = parse_groups(
                f"[1,{math.prod(tiles) * copies}]{order}" if order.startswith("<=") else f"{{{{{order}}}}}"
            )
        except (ValueError, IndexError):
            return self._all_different
        tile = {device: place // copies for place, device in enumerate(listed)}
        return self._sorted_by(tile.get(device, -device - 1) for device in self._devices)

    def _follow(self, computation: Computation, arguments: Sequence[_Value]) -> _Value:
        key = computation, *arguments
        if key not in self._results:  # or each level of nested loops would double the work
            values: dict[Instruction, _Value] = dict(zip(computation.parameters, arguments, strict=True))
            for op in computation.instructions:
                if op not in values:
                    values[op] = self._result(op, [values[operand] for operand in op.operands])
            self._results[key] = values[computation.root]
        return self._results[key]

    def _result(self, op: Instruction, operands: list[_Value]) -> _Value:
        opcode = op.opcode
        if opcode in ("all-gather", "dot"):
            for operand, given in zip(op.operands, operands, strict=True):
                self._remember(operand, given)
        if opcode == "tuple":
            return tuple(operands)
        if opcode == "get-tuple-element":
            return operands[0] if isinstance(operands[0], int) else operands[0][op.integer("index")]
        if opcode in ("copy", "opt-barrier"):
            return operands[0]
        if opcode == "while":
            state = operands[0]
            while (after := self._both(state, self._follow(op.callee("body"), [state]))) != state:
                state = after
            return self._both(state, self._remember(op, self._follow(op.callee("condition"), [state])))
        if opcode == "conditional":
            branches = zip(op.callees, operands[1:], strict=True)
            results = [self._follow(branch, [given]) for branch, given in branches]
            return self._both(reduce(self._both, results), self._remember(op, operands[0]))
        started = opcode.removesuffix("-start")  # a start stands for its result, which the done passes on
        if started in opcodes.WRAPS and len(op.callees[0].parameters) == len(operands):
            result = self._follow(op.callees[0], operands)
            return result if started == opcode else self._flat(result)
        if started in opcodes.COLLECTIVE:
            if opcode in opcodes.SAME_FOR_GROUP and len(op.shape.elements) == len(operands):
                return tuple(self._exchanged(op, self._flat(operand)) for operand in operands)
            return self._exchanged(op, self._flat(tuple(operands)))
        communicates = opcode == "custom-call" and op.mentions("has_communication")
        is_own = opcode in opcodes.DEVICE_ID or communicates or self._effects.of(op)
        value = self._all_different if is_own else self._flat(tuple(operands))
        # An offset is made from the device's id, but is often the same along an axis of the mesh.
        if value != _ALL_EQUAL and not op.shape.dims and (exact := self._per_device.values(op)):
            return self._sorted_by(exact)
        return self._remember(op, value) if opcode == "dot" else value

    def _exchanged(self, collective: Instruction, sent: int) -> int:
        key = opcode, groups, _ = opcodes.synchronous(collective.opcode), device_groups(collective), sent
        if key not in self._known:
            kinds = dict(enumerate(self._sortings[sent]))
            received: dict[int, Hashable] = {}
            for group in groups:
                if opcode == "collective-permute":
                    received[group[1]] = kinds.get(group[0])
                    continue
                data, is_shared = tuple(map(kinds.get, group)), opcode in opcodes.SAME_FOR_GROUP
                received |= {device: (data, is_shared or -place) for place, device in enumerate(group)}
            self._known[key] = self._sorted_by(map(received.get, self._devices))
        return self._known[key]

    def _flat(self, value: _Value) -> int:
        return value if isinstance(value, int) else reduce(self._pair, map(self._flat, value), _ALL_EQUAL)

    def _both(self, a: _Value, b: _Value) -> _Value:
        """Two devices hold equal data if they do so in `a` and in `b`."""
        if isinstance(a, tuple):
            return tuple(self._both(x, b if isinstance(b, int) else b[n]) for n, x in enumerate(a))
        return self._both(b, a) if isinstance(b, tuple) else self._pair(a, b)

    def _pair(self, a: int, b: int) -> int:
        if a == b or _ALL_EQUAL in (a, b):
            return max(a, b)
        if (a, b) not in self._known:
            self._known[a, b] = self._sorted_by(zip(self._sortings[a], self._sortings[b], strict=True))
        return self._known[a, b]
