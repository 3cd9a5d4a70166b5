"""Boils a Mosaic function down to its scalar program and its counted vector work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jaxlib.mlir._mlir_libs._mlir import ir

from hlotool.hlo import kernel as k
from hlotool.xla.kernels.operations import (
    Operation,
    Type,
    attribute,
    integers,
    name_of,
    shaped_types,
    value_of,
)
from hlotool.xla.kernels.vector import Tally

_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_CASTS = {"arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "arith.trunci"}
_SAME_VALUE = _CASTS | {"tpu.assume_multiple"}
_TERMINATORS = {"scf.yield", "scf.condition", "tpu.yield", "func.return"}
_SPLATS = {"vector.broadcast", "vector.splat"}
_HINTS = ("arith.subi", "arith.addi", "arith.divsi")


@dataclass(frozen=True, slots=True)
class _View:
    """All or part of a buffer."""

    buffer: int
    dims: tuple[k.Value, ...]
    bits: int
    whole: bool


def buffer_of(memory: Type) -> k.Buffer:
    return k.Buffer(memory.dims, memory.dtype, memory.bits, "hbm" if memory.space == "any" else memory.space)


class BodyReader:
    def __init__(self, buffers: list[k.Buffer]) -> None:
        self.buffers = buffers
        self.scopes: list[tuple[int, ...]] = []
        self._allocated: list[int] = []
        self._values: dict[ir.Value, k.Value] = {}
        self._views: dict[ir.Value, _View] = {}
        self._repeats: dict[object, frozenset[int]] = {}
        self._splats: dict[ir.Value, int] = {}
        self._hints: dict[str, set[int]] = {name: set() for name in _HINTS}
        self._ordered = False
        self._numbers = itertools.count()

    def function(self, function: Operation, rank: int) -> k.Region:
        """Reads the kernel or an index map. Both take the grid position and then buffers."""
        block = function.regions[0].blocks[0]
        arguments = list(block.arguments)
        self._values.update({index: k.grid_index(axis) for axis, index in enumerate(arguments[:rank])})
        for number, memory in enumerate(arguments[rank:]):
            self._view_whole(memory, number)
        return self._region(block, ())

    def mask_hints(self) -> k.MaskHints:
        subtracted, added, divisors = (tuple(sorted(self._hints[name])) for name in _HINTS)
        return k.MaskHints(self._ordered, subtracted, added, divisors)

    def _view_whole(self, memory: ir.Value, number: int) -> None:
        buffer = self.buffers[number]
        self._views[memory] = _View(number, buffer.dims, buffer.bits, whole=True)

    def _define(self, values: Iterable[ir.Value]) -> tuple[str, ...]:
        variables = {value: f"v{next(self._numbers)}" for value in values}
        self._values.update(variables)
        return tuple(variables.values())

    def _read(self, values: Iterable[ir.Value]) -> tuple[k.Value, ...]:
        return tuple(map(self._values.get, values))

    def _nested(self, region: ir.Region) -> k.Region:
        if not len(region.blocks):  # an `if` with no `else`
            return k.Region()
        return self._region(region.blocks[0], self._define(region.blocks[0].arguments))

    def _region(self, block: ir.Block, arguments: tuple[str, ...]) -> k.Region:
        statements: list[k.Statement] = []
        tally, yields, outer = Tally(self._repeats), self._read(()), len(self._allocated)
        for operation in block.operations:
            name = name_of(operation)
            if name in _TERMINATORS:
                yields = self._read(operation.operands)
            elif statement := self._statement(operation, name, tally):
                if _is_awaited(statement):  # it then matters which work comes before it
                    statements.append(k.Region(work=tally.work()))
                    tally = Tally(self._repeats)
                statements.append(statement)
        if any(map(_is_awaited, statements)):
            statements.append(k.Region(work=tally.work()))
            tally = Tally(self._repeats)
        if len(self._allocated) > outer:
            self.scopes.append(tuple(self._allocated))
            del self._allocated[outer:]
        return k.Region(arguments, tuple(statements), yields, tally.work())

    def _statement(self, operation: Operation, name: str, tally: Tally) -> k.Statement | None:
        if rule := _RULES.get(name):
            return rule(self, operation)
        if len(operation.regions):
            return k.Region(statements=tuple(map(self._nested, operation.regions)))
        shaped = shaped_types(operation.results)
        if not shaped:
            return self._scalar(operation, name)
        if shaped[0].is_vector:
            tally.add(operation, shaped[0])
            self._note_hints(operation, name)
        elif len(operation.operands) and operation.operands[0] in self._views:
            self._view(operation, shaped[0])
        else:
            self._allocated.append(len(self.buffers))
            self.buffers.append(buffer_of(shaped[0]))
            self._view_whole(operation.results[0], self._allocated[-1])
        return None

    def _constant(self, operation: Operation) -> None:
        constant = attribute(operation, "value")
        if isinstance(constant, ir.IntegerAttr | ir.BoolAttr):
            self._values[operation.results[0]] = int(constant.value)
        elif isinstance(constant, ir.DenseIntElementsAttr) and constant.is_splat:
            self._splats[operation.results[0]] = int(constant.get_splat_value().value)

    def _scalar(self, operation: Operation, name: str) -> k.Scalar | None:
        if len(operation.results) != 1:
            return None
        operands = self._read(operation.operands)
        if name in _SAME_VALUE:
            self._values[operation.results[0]] = operands[0]
            return None
        op = _predicate(operation) if name == "arith.cmpi" else name.rpartition(".")[2]
        return k.Scalar(self._define(operation.results)[0], op, operands)

    def _note_hints(self, operation: Operation, name: str) -> None:
        if name in _SPLATS and isinstance(value := self._values.get(operation.operands[0]), int):
            self._splats[operation.results[0]] = value
        elif name in self._hints and operation.operands[1] in self._splats:
            self._hints[name].add(self._splats[operation.operands[1]])
        elif name == "arith.cmpi" and _predicate(operation) not in ("eq", "ne"):
            self._ordered = True

    def _view(self, operation: Operation, result: Type) -> None:
        source = self._views[operation.operands[0]]
        if name_of(operation) == "tpu.memref_slice":
            offsets = integers(operation, "operandSegmentSizes")[1:2] or [len(source.dims)]
            dynamic = iter(self._read(operation.operands[1 + offsets[0] :]))
        else:
            dynamic = (size for size in source.dims if not isinstance(size, int) or size < 0)
        dims = tuple(next(dynamic, None) if size < 0 else size for size in result.dims)
        whole = source.whole and dims == source.dims
        self._views[operation.results[0]] = _View(source.buffer, dims, result.bits, whole)

    def _load(self, operation: Operation) -> k.Load | None:
        view = self._views.get(operation.operands[0])
        if view is None or not view.whole:
            return None
        return k.Load(self._define(operation.results)[0], view.buffer, self._read(operation.operands[1:]))

    def _store(self, operation: Operation) -> k.Store:
        view = self._views[operation.operands[1]]
        value = self._values.get(operation.operands[0]) if view.whole else None
        return k.Store(value, view.buffer, self._read(operation.operands[2:]))

    def _copy(self, operation: Operation) -> k.Copy:
        views = [self._views[operand] for operand in operation.operands if operand in self._views]
        source, target = [view for view in views if "sem" not in self.buffers[view.buffer].space][:2]
        # A gather names the whole table in HBM, so the near side tells how much moves.
        near = target if self.buffers[source.buffer].space == "hbm" else source
        remote = name_of(operation) == "tpu.enqueue_dma" and any(
            integers(operation, "operandSegmentSizes")[4:5]
        )
        return k.Copy(
            source.buffer, target.buffer, near.dims, near.bits, remote, self._lone_semaphore(operation)
        )

    def _wait(self, operation: Operation) -> k.Wait | None:
        semaphore = self._lone_semaphore(operation)
        return None if semaphore is None else k.Wait(semaphore)

    def _lone_semaphore(self, operation: Operation) -> int | None:
        numbers = (self._views[operand].buffer for operand in operation.operands if operand in self._views)
        number = next((each for each in numbers if "sem" in self.buffers[each].space), None)
        return number if number is not None and math.prod(self.buffers[number].dims) == 1 else None

    def _grid_size(self, operation: Operation) -> None:
        self._values[operation.results[0]] = k.grid_size(value_of(operation, "dim", 0))

    def _if(self, operation: Operation) -> k.If:
        (condition,) = self._read(operation.operands)
        then, otherwise = map(self._nested, operation.regions)
        return k.If(self._define(operation.results), condition, then, otherwise)

    def _for(self, operation: Operation) -> k.For:
        operands, body = self._read(operation.operands), self._nested(operation.regions[0])
        return k.For(self._define(operation.results), operands[:3], operands[3:], body)

    def _while(self, operation: Operation) -> k.While:
        initial = self._read(operation.operands)
        test, body = map(self._nested, operation.regions)
        return k.While(self._define(operation.results), initial, test, body)


def _is_awaited(statement: k.Statement) -> bool:
    return isinstance(statement, k.Copy | k.Wait) and statement.semaphore is not None


def _predicate(comparison: Operation) -> str:
    number: int = value_of(comparison, "predicate", 0)
    return _PREDICATES[number]


_RULES: dict[str, Callable[[BodyReader, Operation], k.Statement | None]] = {
    "arith.constant": BodyReader._constant,
    "memref.load": BodyReader._load,
    "memref.store": BodyReader._store,
    "tpu.enqueue_dma": BodyReader._copy,
    "tpu.enqueue_indirect_dma": BodyReader._copy,
    "tpu.wait_dma": BodyReader._wait,
    "tpu.wait_dma2": BodyReader._wait,
    "tpu.iteration_bound": BodyReader._grid_size,
    "scf.if": BodyReader._if,
    "scf.for": BodyReader._for,
    "scf.while": BodyReader._while,
}
