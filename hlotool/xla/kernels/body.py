"""Boils a Mosaic function down to its scalar program and its counted vector work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hlotool.hlo import kernel as k
from hlotool.xla.kernels.syntax import Block, Operation, Type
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
        self._values: dict[str, k.Value] = {}
        self._views: dict[str, _View] = {}
        self._splats: dict[str, int] = {}
        self._hints: dict[str, set[int]] = {name: set() for name in _HINTS}
        self._ordered = False
        self._numbers = itertools.count()

    def function(self, block: Block, rank: int) -> k.Region:
        """Reads the kernel or an index map. Both take the grid position and then buffers."""
        self._values, self._views, self._splats = {}, {}, {}
        names = list(block.arguments)
        self._values.update({name: k.grid_index(axis) for axis, name in enumerate(names[:rank])})
        for number, name in enumerate(names[rank:]):
            self._view_whole(name, number)
        return self._region(block, ())

    def mask_hints(self) -> k.MaskHints:
        subtracted, added, divisors = (tuple(sorted(self._hints[name])) for name in _HINTS)
        return k.MaskHints(self._ordered, subtracted, added, divisors)

    def _view_whole(self, name: str, number: int) -> None:
        buffer = self.buffers[number]
        self._views[name] = _View(number, buffer.dims, buffer.bits, whole=True)

    def _define(self, names: Iterable[str]) -> tuple[str, ...]:
        variables = {name: f"v{next(self._numbers)}" for name in names}
        self._values.update(variables)
        return tuple(variables.values())

    def _read(self, names: Iterable[str]) -> tuple[k.Value, ...]:
        return tuple(map(self._values.get, names))

    def _nested(self, block: Block) -> k.Region:
        return self._region(block, self._define(block.arguments))

    def _region(self, block: Block, arguments: tuple[str, ...]) -> k.Region:
        statements: list[k.Statement] = []
        tally, yields, outer = Tally(), self._read(()), len(self._allocated)
        for operation in block.operations:
            for name in operation.results:  # regions that follow one another reuse names
                self._values[name] = None
                self._splats.pop(name, None)
            if operation.name in _TERMINATORS:
                yields = self._read(operation.operands)
            elif statement := self._statement(operation, tally):
                statements.append(statement)
        if len(self._allocated) > outer:
            self.scopes.append(tuple(self._allocated))
            del self._allocated[outer:]
        return k.Region(arguments, tuple(statements), yields, tally.work())

    def _statement(self, operation: Operation, tally: Tally) -> k.Statement | None:
        if rule := _RULES.get(operation.name):
            return rule(self, operation)
        if operation.regions:
            return k.Region(statements=tuple(map(self._nested, operation.regions)))
        result = operation.result_type
        if result is None:
            return self._scalar(operation)
        if result.is_vector:
            tally.add(operation, result)
            self._note_hints(operation)
        elif operation.operands and operation.operands[0] in self._views:
            self._view(operation, result)
        else:
            self._allocated.append(len(self.buffers))
            self.buffers.append(buffer_of(result))
            self._view_whole(operation.results[0], self._allocated[-1])
        return None

    def _constant(self, operation: Operation) -> None:
        text = operation.attribute(r"value = ((?:dense<)?(?:-?\d+|true|false))[>} ]")
        if text is not None:
            literal = text.removeprefix("dense<")
            value = int({"true": "1", "false": "0"}.get(literal, literal))
            if literal == text:
                self._values[operation.results[0]] = value
            else:
                self._splats[operation.results[0]] = value

    def _scalar(self, operation: Operation) -> k.Scalar | None:
        if len(operation.results) != 1:
            return None
        operands = self._read(operation.operands)
        if operation.name in _SAME_VALUE:
            self._values[operation.results[0]] = operands[0]
            return None
        op = _predicate(operation) or operation.name.rpartition(".")[2]
        return k.Scalar(self._define(operation.results)[0], op, operands)

    def _note_hints(self, operation: Operation) -> None:
        if operation.name in _SPLATS and isinstance(value := self._values.get(operation.operands[0]), int):
            self._splats[operation.results[0]] = value
        elif operation.name in self._hints and operation.operands[1] in self._splats:
            self._hints[operation.name].add(self._splats[operation.operands[1]])
        elif _predicate(operation) in _PREDICATES[2:]:
            self._ordered = True

    def _view(self, operation: Operation, result: Type) -> None:
        source = self._views[operation.operands[0]]
        if operation.name == "tpu.memref_slice":
            offsets = operation.integers("operandSegmentSizes")[1:2] or [len(source.dims)]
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
        views = [self._views[name] for name in operation.operands if name in self._views]
        source, target = [view for view in views if "sem" not in self.buffers[view.buffer].space][:2]
        # A gather names the whole table in HBM, so the near side tells how much moves.
        near = target if self.buffers[source.buffer].space == "hbm" else source
        remote = operation.name == "tpu.enqueue_dma" and any(operation.integers("operandSegmentSizes")[4:5])
        return k.Copy(source.buffer, target.buffer, near.dims, near.bits, remote)

    def _grid_size(self, operation: Operation) -> None:
        self._values[operation.results[0]] = k.grid_size(int(operation.attribute(r"dim = (\d+)") or 0))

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


def _predicate(operation: Operation) -> str | None:
    if operation.name != "arith.cmpi":
        return None
    return _PREDICATES[int(operation.attribute(r"predicate = (\d+)") or 0)]


_RULES: dict[str, Callable[[BodyReader, Operation], k.Statement | None]] = {
    "arith.constant": BodyReader._constant,
    "memref.load": BodyReader._load,
    "memref.store": BodyReader._store,
    "tpu.enqueue_dma": BodyReader._copy,
    "tpu.enqueue_indirect_dma": BodyReader._copy,
    "tpu.iteration_bound": BodyReader._grid_size,
    "scf.if": BodyReader._if,
    "scf.for": BodyReader._for,
    "scf.while": BodyReader._while,
}
