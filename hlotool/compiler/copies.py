"""Copies an array wherever writing in place would destroy a value that is still needed.

An update, a loop and an aliased kernel write over their operand. A loop's next state is written over the
present one, and an output over its donated argument. Other readers of the old value are ordered before the
write. Where they can't be, or the value isn't the program's to overwrite, there is a copy, and
`copy_reason` says why.

Evidence: XLA's `copy_insertion.cc`, which every backend runs. The tests compare with the CPU compiler.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from hlotool.analysis.aliasing import (
    CopyReason,
    Path,
    arrays_of,
    donated_arguments,
    reads_in_step,
    written_operands,
)
from hlotool.analysis.effects import main_computations
from hlotool.analysis.values import Value, local_origin
from hlotool.costmodel.layouts import HOST, LANES, SUBLANES
from hlotool.hlo import Builder, Computation, Instruction, Module, Shape, opcodes
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import EXCERPT

_REGISTER_BYTES = 4 * SUBLANES * LANES  # an array that fits in one is copied for nothing
_SAME_ARRAY = frozenset({"add-dependency", "bitcast", "opt-barrier"})
_TRANSFERS = ("-start", "-done")
_READS_NOTHING = frozenset({"bitcast", "get-tuple-element", "tuple"})


def run(module: Module, context: PassContext) -> list[str]:
    bodies = {loop.callee("body") for c in module.control_computations() for loop in c.find("while")}
    done: dict[Computation, _Copier] = {}
    for computation in main_computations(module):
        done[computation] = _Copier(computation, done, context, is_body=computation in bodies)
        done[computation].run()
    return []


class _Copier:
    """For one computation. An array is known by where it is made, and a place by its user and a path."""

    def __init__(
        self,
        computation: Computation,
        callees: dict[Computation, _Copier],
        context: PassContext,
        *,
        is_body: bool,
    ) -> None:
        self._computation = computation
        self._callees = callees
        self._cost = context.cost
        self._is_entry = computation is computation.module.entry and EXCERPT not in computation.module.hints
        self._is_body = is_body
        if self._is_entry:
            _drop_copies_of_arguments(computation)
        self._results = {path: self._array(computation.root, path) for path in _paths(computation.root.shape)}
        self._replaced = self._replaced_inputs()
        self.unchanged = {path for path, old in self._replaced.items() if self._results.get(path) == old}
        self.overwritten: set[Value] = set()
        """Of a branch's parameters, its caller must spare these."""
        self._order = _Order(computation)
        self._readers: dict[Value, dict[Instruction, None]] = {}
        for reader in computation.instructions:
            if reader.opcode not in _READS_NOTHING:
                for array in self._read_by(reader):
                    self._readers.setdefault(array, {})[reader] = None
        self._updated: dict[Value, Value] = {}  # each result of a write, with what it was written over

    def run(self) -> None:
        writers = self._computation.instructions
        if self._is_entry or self._is_body:
            self._separate_results()
        kept, writable = set(self._results.values()), set(self._replaced.values())
        for writer in writers:
            self._spare_operands(writer, kept, writable)
        for path, old in self._replaced.items():
            if path in self._results and path not in self.unchanged:
                self._spare_input(path, old)
        if not self._computation.module.is_scheduled:
            self._order.apply()

    def _replaced_inputs(self) -> dict[Path, Value]:
        """For each result, the parameter whose memory it takes."""
        parameters = self._computation.parameters
        if self._is_body:
            return {path: Value(parameters[0], path) for path in self._results}
        donated = donated_arguments(self._computation.module) if self._is_entry else {}
        return {output: Value(parameters[number], tuple(path)) for output, (number, *path) in donated.items()}

    def _separate_results(self) -> None:
        """Each needs memory of its own."""
        taken = {self._results[path] for path in self.unchanged}
        for path, array in self._results.items():
            opcode = array.instruction.opcode
            if path in self.unchanged or (array not in taken and opcode not in ("parameter", "constant")):
                taken.add(array)
                continue
            if self._is_body:
                reason = CopyReason.CARRY
            elif opcode == "parameter" and array not in self._replaced.values():
                reason = CopyReason.NOT_DONATED
            else:
                reason = CopyReason.SHARED
            copy = self._copy_result(path, reason)
            self._readers.setdefault(array, {})[copy] = None

    def _spare_operands(self, writer: Instruction, kept: set[Value], writable: set[Value]) -> None:
        writes = list(self._writes(writer))
        uses = Counter(self._read_by(writer) if writes and writer.opcode == "while" else ())
        for_branches: dict[Value, Instruction] = {}  # only one of them runs, so they share a copy
        for result, (number, *path) in writes:
            old = self._array(writer.operands[number], tuple(path))
            self._updated[Value(writer, result)] = old
            opcode = old.instruction.opcode
            if opcode == "parameter" and self._is_entry and old not in writable:
                reason = CopyReason.NOT_DONATED
            elif opcode == "constant" or uses[old] > 1:
                reason = CopyReason.SHARED
            elif old in kept or not self._order.put_before(self._others(old, writer), writer):
                reason = CopyReason.READ_LATER
            else:
                self.overwritten.add(old)
                continue
            uses[old] -= 1
            operand = writer.operands[number]
            copy = for_branches.get(old) or _copy(_element(operand, path), reason, like=writer)
            if writer.opcode == "conditional":
                for_branches[old] = copy
            writer.set_operand(number, _with_element(operand, path, copy))
            self._updated[Value(writer, result)] = old if old in writable else Value(copy)

    def _spare_input(self, path: Path, old: Value) -> None:
        """A result is built in the place of `old`, unless that is still read: then it is copied there."""
        first = self._results[path]
        while first in self._updated:
            first = self._updated[first]
        maker = first.instruction
        if first == old:
            return
        is_in_step = all(
            reads_in_step(maker, _part(maker.shape, first.path), number)
            for number, operand in enumerate(maker.operands)
            if not operand.shape.is_tuple and self._array(operand, ()) == old
        )
        may_build_there = is_in_step and maker.opcode != "parameter"
        if may_build_there and self._order.put_before(self._others(old, maker), maker):
            return
        copy = self._copy_result(path, CopyReason.CARRY if self._is_body else CopyReason.DONATED_IN_USE)
        self._order.put_before(self._others(old, copy), copy)

    def _copy_result(self, path: Path, reason: CopyReason) -> Instruction:
        root = self._computation.root
        copy = _copy(_element(root, path), reason, like=self._results[path].instruction)
        self._computation.root = _with_element(root, path, copy)
        self._results[path] = Value(copy)
        return copy

    def _writes(self, writer: Instruction) -> Iterator[tuple[Path, Path]]:
        """Each result that is written over an operand, with the path to that among the operands."""
        if writer.opcode == "while":
            unchanged = self._unchanged_by(writer)
            yield from ((path, (0, *path)) for path in _paths(writer.shape) if path not in unchanged)
        elif writer.opcode == "conditional":
            for number, branch in enumerate(writer.callees, 1):
                if branch in self._callees:
                    yield from ((out, (number, *path)) for out, path in self._callees[branch].written_over())
        elif writer.opcode not in opcodes.CONTROL_FLOW and not opcodes.is_async_start(writer.opcode):
            yield from (pair for pair in written_operands(writer) if _matters(_part(writer.shape, pair[0])))

    def written_over(self) -> Iterator[tuple[Path, Path]]:
        """For a branch: each result that is an update of its parameter, with the path into that."""
        for path, array in self._results.items():
            while array in self._updated:
                array = self._updated[array]
                if array.instruction.opcode == "parameter" and array in self.overwritten:
                    yield path, array.path

    def _unchanged_by(self, loop: Instruction) -> set[Path]:
        body = self._callees.get(loop.callee("body"))
        return body.unchanged if body else set()

    def _others(self, array: Value, writer: Instruction) -> list[Instruction]:
        return [reader for reader in self._readers.get(array, ()) if reader is not writer]

    def _read_by(self, reader: Instruction) -> Iterator[Value]:
        return (self._array(x, path) for x in reader.operands for path in _paths(x.shape))

    def _array(self, instruction: Instruction, path: Path) -> Value:
        """Back through everything that is only another name for it."""
        while True:
            instruction, path = local_origin(Value(instruction, path), _SAME_ARRAY)
            is_carried = instruction.opcode == "while" and path in self._unchanged_by(instruction)
            is_view = instruction.opcode == "reshape" and not self._cost.op(instruction).hbm_bytes
            if not is_carried and not is_view:
                return Value(instruction, path)
            instruction = instruction.operands[0]


class _Order:
    """What must run before what, beyond the edges that the computation has."""

    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._place = {instruction: n for n, instruction in enumerate(computation.instructions)}
        self._later: dict[Instruction, list[Instruction]] = {}
        for instruction in computation.instructions:
            for earlier in instruction.control_predecessors:
                self._later.setdefault(earlier, []).append(instruction)
        self._added: dict[Instruction, list[Instruction]] = {}
        self._horizon = 0  # no path leads back from beyond this place

    def put_before(self, readers: Sequence[Instruction], writer: Instruction) -> bool:
        """False, with nothing changed, if one of them has to wait for the writer."""
        if not readers:
            return True
        end = len(self._place)
        last = max(self._place.get(reader, end) for reader in readers)
        horizon = max(last, self._horizon)
        reached, pending = {writer}, [writer]
        while pending:
            current = pending.pop()
            for after in (*current.users, *self._later.get(current, ())):
                if after not in reached and self._place.get(after, 0) <= horizon:
                    reached.add(after)
                    pending.append(after)
        if not reached.isdisjoint(readers):
            return False
        if last > self._place.get(writer, end):
            self._horizon = horizon
        for reader in readers:
            self._later.setdefault(reader, []).append(writer)
        self._added.setdefault(writer, []).extend(readers)
        return True

    def apply(self) -> None:
        """Transfers to the host stay free, since the scheduler moves them into another trip."""
        for writer, readers in self._added.items():
            edges = [r for r in readers if r not in writer.operands and not r.opcode.endswith(_TRANSFERS)]
            writer.set_control_predecessors([*writer.control_predecessors, *edges])


def _drop_copies_of_arguments(entry: Computation) -> None:
    """The partitioner leaves one on each that is returned, donated or not."""
    for copy in entry.find("copy"):
        if copy.operands[0].opcode == "parameter" and copy.operands[0].shape == copy.shape:
            entry.replace(copy, copy.operands[0])


def _matters(shape: Shape) -> bool:
    return shape.size_bytes > _REGISTER_BYTES and shape.memory_space != HOST


def _paths(shape: Shape) -> list[Path]:
    return [path for path, array in arrays_of(shape) if _matters(array)]


def _part(shape: Shape, path: Path) -> Shape:
    for index in path:
        shape = shape.elements[index]
    return shape


def _copy(array: Instruction, reason: CopyReason, like: Instruction) -> Instruction:
    """A fill is done again instead."""
    if array.opcode == "broadcast":
        return Builder(array.computation).clone(array, array.operands)
    b = Builder(array.computation, like=like)
    return b.op("copy", array, shape=array.shape, frontend_attributes=reason.attribute)


def _element(value: Instruction, path: Sequence[int]) -> Instruction:
    for index in path:
        is_made_here = value.opcode == "tuple"
        value = value.operands[index] if is_made_here else Builder(value.computation).element(value, index)
    return value


def _with_element(value: Instruction, path: Sequence[int], new: Instruction) -> Instruction:
    if not path:
        return new
    if value.opcode != "tuple" or len(value.users) + value.is_root > 1:
        parts = [_element(value, [index]) for index in range(len(value.shape.elements))]
        value = Builder(value.computation).op("tuple", *parts, shape=value.shape)
    value.set_operand(path[0], _with_element(value.operands[path[0]], path[1:], new))
    return value
