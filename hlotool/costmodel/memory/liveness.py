"""The arrays of a computation, and the first and last instruction that need each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from hlotool.analysis.aliasing import Path, aliases, updated_operand
from hlotool.costmodel.layouts import HBM, stored_bytes
from hlotool.hlo import Computation, Instruction, Shape

_MARKERS = {"Sharding", "LayoutConstraint", "annotate_device_placement", "xla.sdy.FuncResultSharding"}


@dataclass(eq=False, slots=True)
class Value:
    """One array. Times are positions in the computation."""

    instruction: Instruction
    shape: Shape
    size: int  # in HBM, so 0 if it is anywhere else
    start: int
    end: int
    index: int = 0  # among the instruction's results
    continues: Value | None = None  # for a loop's result, the value with which the loop started


#: The arrays that an instruction's result is made of, nested as its shape is.
Tree: TypeAlias = "Value | tuple[Tree, ...]"


def leaves(tree: Tree) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    else:
        for branch in tree:
            yield from leaves(branch)


def subtree(tree: Tree, path: Path) -> Tree | None:
    for index in path:
        if isinstance(tree, Value) or not 0 <= index < len(tree):
            return None
        tree = tree[index]
    return tree


class Liveness:
    """`of` gives the liveness of a called computation."""

    def __init__(self, computation: Computation, of: Callable[[Computation], Liveness]) -> None:
        self.computation = computation
        self.values: list[Value] = []
        self.trees: dict[Instruction, Tree] = {}
        self.control_flow: list[tuple[int, Instruction]] = []
        self._of = of
        self._time = 0
        for self._time, instruction in enumerate(computation.instructions):
            self.trees[instruction] = _rule(instruction.opcode)(self, instruction)
        self.parameters = tuple(self.trees[parameter] for parameter in computation.parameters)
        self.root = self.trees[computation.root]
        for value in leaves(self.parameters):
            value.start, value.end = 0, value.end if value.end > value.start else 0
        self._time += 1
        self._keep(self.root)

    def operands(self, instruction: Instruction) -> tuple[Tree, ...]:
        return tuple([self.trees[operand] for operand in instruction.operands])

    def arguments(self, caller: Instruction, branch: int) -> Tree:
        """What a loop, call or conditional passes to one of its computations."""
        operands = self.operands(caller)
        return operands[branch + 1 : branch + 2] if caller.opcode == "conditional" else operands

    def _keep(self, tree: Tree) -> None:
        if isinstance(tree, Value):
            tree.end = self._time
        else:
            for branch in tree:
                self._keep(branch)

    def _read(self, instruction: Instruction) -> tuple[Tree, ...]:
        operands = self.operands(instruction)
        self._keep(operands)
        return operands

    def _new(self, instruction: Instruction, shape: Shape, given: dict[Path, Tree], path: Path = ()) -> Tree:
        """New arrays, but for the parts that are `given`."""
        if given and path in given:
            return given[path]
        if shape.is_tuple:
            return tuple(
                [self._new(instruction, part, given, (*path, n)) for n, part in enumerate(shape.elements)]
            )
        size = stored_bytes(shape) if shape.memory_space == HBM else 0
        self.values.append(Value(instruction, shape, size, self._time, self._time, path[-1] if path else 0))
        return self.values[-1]

    def _declared(self, instruction: Instruction, operands: Tree) -> dict[Path, Tree]:
        pairs = aliases(instruction.attr("output_to_operand_aliasing"))
        return {out: tree for out, source in pairs if (tree := subtree(operands, source)) is not None}

    def _compute(self, instruction: Instruction) -> Tree:
        self._read(instruction)
        return self._new(instruction, instruction.shape, {})

    def _opaque(self, instruction: Instruction) -> Tree:
        operands = self._read(instruction)
        if (
            operands
            and instruction.opcode == "custom-call"
            and instruction.string("custom_call_target") in _MARKERS
        ):
            return operands[0]
        return self._new(instruction, instruction.shape, self._declared(instruction, operands))

    def _part(self, instruction: Instruction, path: Path) -> Tree:
        part = subtree(self.operands(instruction), path)
        return self._new(instruction, instruction.shape, {}) if part is None else part

    def _element(self, instruction: Instruction) -> Tree:
        return self._part(instruction, (0, instruction.integer("index")))

    def _same(self, instruction: Instruction) -> Tree:
        return self._part(instruction, (0,))

    def _wait(self, instruction: Instruction) -> Tree:
        self._read(instruction)
        return self._same(instruction)

    def _start(self, start: Instruction) -> Tree:
        """Its tuple holds the operands too, so that they live until it is done."""
        operands, shape = self._read(start), start.shape
        if start.opcode == "all-reduce-start" or len(shape.elements) < 2:
            return operands, self._new(start, shape, {})
        if start.opcode == "copy-start":
            return operands, self._new(start, shape.elements[0], {})
        declared = self._declared(start, operands).items()
        given = {path[1:]: tree for path, tree in declared if path[:1] == (1,)}
        result = shape.elements[1]
        for index in range(max(len(result.elements), 1)):
            number = updated_operand(start, index)
            if number is not None and number < len(operands):
                given[(index,) if result.is_tuple else ()] = operands[number]
        return operands, self._new(start, result, given)

    def _done(self, done: Instruction) -> Tree:
        self._read(done)
        return self._part(done, (0, 1))

    def _send(self, send: Instruction) -> Tree:
        operands = self._read(send)
        return self._new(send, send.shape, {(0,): operands[0]} if operands else {})

    def _received(self, done: Instruction) -> Tree:
        data = subtree(self._read(done), (0, 0))
        return self._new(done, done.shape, {} if data is None else {(0,): data})

    def _loop(self, loop: Instruction) -> Tree:
        self.control_flow.append((self._time, loop))
        body, initial = self._of(loop.callee("body")), self._read(loop)
        carried = zip(leaves(initial), leaves(body.parameters), leaves(body.root), strict=False)
        results = []
        for index, (first, before, after) in enumerate(carried):
            if after is not before:
                self.values.append(
                    Value(loop, after.shape, before.size, self._time, self._time, index, first)
                )
            results.append(first if after is before else self.values[-1])
        return self._fill(loop, loop.shape, iter(results))

    def _call(self, call: Instruction) -> Tree:
        """A result that every branch only passes on is the operand itself."""
        self.control_flow.append((self._time, call))
        self._read(call)
        branches = []
        for number, callee in enumerate(map(self._of, call.callees)):
            passed = dict(zip(leaves(callee.parameters), leaves(self.arguments(call, number)), strict=False))
            branches.append([passed.get(value, value) for value in leaves(callee.root)])
        results: dict[Sequence[Value], Value] = {}
        for sources in zip(*branches, strict=False):
            first = sources[0]
            if len(set(sources)) == 1 and first.instruction.computation is self.computation:
                results[sources] = first
            elif sources not in results:
                results[sources] = Value(call, first.shape, first.size, self._time, self._time)
                self.values.append(results[sources])
        return self._fill(call, call.shape, map(results.get, zip(*branches, strict=False)))

    def _fill(self, instruction: Instruction, shape: Shape, values: Iterator[Value | None]) -> Tree:
        if shape.is_tuple:
            return tuple([self._fill(instruction, part, values) for part in shape.elements])
        return next(values, None) or self._new(instruction, shape, {})


_Rule = Callable[[Liveness, Instruction], Tree]
_RULES: dict[str, _Rule] = {
    "tuple": Liveness.operands,
    "get-tuple-element": Liveness._element,
    "bitcast": Liveness._same,
    "domain": Liveness._same,
    "add-dependency": Liveness._same,
    "opt-barrier": Liveness._wait,
    "fusion": Liveness._opaque,
    "custom-call": Liveness._opaque,
    "send": Liveness._send,
    "send-done": Liveness._compute,
    "recv-done": Liveness._received,
    "while": Liveness._loop,
    "call": Liveness._call,
    "conditional": Liveness._call,
}
_PHASES: dict[str, _Rule] = {"start": Liveness._start, "update": Liveness._wait, "done": Liveness._done}


def _rule(opcode: str) -> _Rule:
    return _RULES.get(opcode) or _PHASES.get(opcode.rpartition("-")[2], Liveness._compute)
