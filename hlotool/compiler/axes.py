"""Which dimensions of a module's arrays are one axis, and which layouts its ops demand of them.

An axis runs through whatever keeps a layout: arithmetic, slices, collectives, transposes, tuples and loops.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache

from hlotool.compiler import tiles
from hlotool.costmodel.layouts import SUBLANES
from hlotool.hlo import Computation, Instruction, Module, Shape, attributes, opcodes

Axes = tuple[int, ...]
"""A number for each dimension of an array."""
Tree = Axes | list["Tree"] | None
"""A list for a tuple, and None for an array that is left to itself."""

_LEAST_BYTES = 1 << 18  # a smaller array is copied in less time than it takes to start an op
_KEEPS_LAYOUT = (
    opcodes.ELEMENTWISE
    | opcodes.COLLECTIVE
    | {"bitcast-convert", "concatenate", "dynamic-slice", "dynamic-update-slice", "pad", "reduce-window"}
    | {"reverse", "select-and-scatter", "slice", "sort"}
)


@dataclass(frozen=True)
class Demand:
    """What an op asks of the layout of an operand or, with no `position`, of its result.

    The position -1 is the program's, of its only result.
    """

    op: Instruction
    position: int | None
    axes: Axes
    shape: Shape
    allowed: tuple[int, ...] = ()
    """The dimensions that may be tiled. With none, the layout must be that of `shape`."""

    @property
    def is_of_a_result(self) -> bool:
        return self.position == -1 or self.op.opcode == "tuple"


class Sets:
    """Disjoint sets of numbers. Importing networkx's would take longer than this whole stage."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def __getitem__(self, number: int) -> int:
        while (parent := self._parents.get(number, number)) != number:
            self._parents[number] = self._parents.get(parent, parent)
            number = parent
        return number

    def union(self, first: int, *others: int) -> None:
        for other in others:
            self._parents[self[other]] = self[first]


class ModuleAxes:
    def __init__(self, module: Module) -> None:
        self.trees: dict[Instruction, Tree] = {}
        self.demands: list[Demand] = []
        self.fixed: dict[Instruction, Shape] = {}
        """Arguments and the results of kernels, whose layouts are given."""
        self.same = Sets()
        self._numbers = itertools.count()
        entry = module.entry
        self.fixed.update({parameter: tiles.as_passed(parameter.shape) for parameter in entry.parameters})
        self._visit(entry, [])
        self._demand_results(entry.root)

    def _visit(self, computation: Computation, arguments: list[Tree]) -> Tree:
        """Returns the tree of its result."""
        given = dict(zip(computation.parameters, arguments, strict=False))
        if computation.root in self.trees:
            for parameter, tree in given.items():
                self._join(self.trees[parameter], tree)
            return self.trees[computation.root]
        for i in computation.instructions:
            self.trees[i] = given.get(i) or self._derived(i) or self._fresh(i.shape)
            if i.opcode in ("dot", "convolution"):
                self._demand_matrices(i)
            elif i in self.fixed:
                self._demand(i, None, self.fixed[i])
        return self.trees[computation.root]

    def _fresh(self, shape: Shape) -> Tree:
        if shape.is_tuple:
            return [self._fresh(element) for element in shape.elements]
        is_large = shape.rank > 1 and shape.unpadded_bytes >= _LEAST_BYTES
        return tuple([next(self._numbers) for _ in shape.dims]) if is_large else None

    def _read(self, operand: Instruction) -> Tree:
        """Each user of a broadcast makes it anew, in whatever layout suits it."""
        is_shared = operand.opcode in ("broadcast", "iota") and len(operand.users) > 1
        return None if is_shared else self.trees[operand]

    def _join(self, first: Tree, second: Tree) -> Tree:
        if first is None or second is None or first is second:
            return first or second
        if isinstance(first, list) and isinstance(second, list):
            return [self._join(a, b) for a, b in zip(first, second, strict=False)]
        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            for a, b in zip(first, second, strict=True):
                self.same.union(a, b)
        return first

    def _derived(self, i: Instruction) -> Tree:
        opcode = opcodes.synchronous(i.opcode)
        trees = [self._read(operand) for operand in i.operands]
        first = trees[0] if trees else None
        if opcodes.is_async_done(i.opcode) or opcode in ("opt-barrier", "scatter", "add-dependency"):
            return first
        if opcode in opcodes.COLLECTIVE and len(trees) > 1 and opcode != "ragged-all-to-all":
            return trees
        if opcode in _KEEPS_LAYOUT:
            for tree in trees[1:]:
                first = self._join(first, tree)
            return first
        if opcode == "tuple":
            return [tree or self._fresh(x.shape) for tree, x in zip(trees, i.operands, strict=True)]
        if opcode == "get-tuple-element":
            if i.operands[0] in self.fixed:
                self.fixed[i] = self.fixed[i.operands[0]].elements[i.integer("index")]
            return first[i.integer("index")] if isinstance(first, list) else first
        if opcode in ("reshape", "transpose") and isinstance(first, tuple) and i.shape.rank > 1:
            return tuple([next(self._numbers) if d is None else first[d] for d in source_dimensions(i)])
        if opcode == "custom-call" and (constraints := i.attr("operand_layout_constraints")):
            self.fixed[i] = tiles.as_declared(i.shape)
            wanted = tiles.as_declared(Shape.parse(f"({constraints[1:-1]})")).elements
            for position, shape in enumerate(wanted[: len(trees)]):
                self._demand(i, position, shape)
        return self._called(i, trees)

    def _called(self, caller: Instruction, trees: list[Tree]) -> Tree:
        result: Tree = None
        if caller.opcode == "while":
            condition, body = caller.callees
            result = self._join(trees[0], self._visit(body, trees))
            self._visit(condition, trees)
        elif caller.opcode == "conditional":
            for branch, tree in zip(caller.callees, trees[1:], strict=False):
                result = self._join(result, self._visit(branch, [tree]))
        elif caller.opcode in ("call", "fusion"):
            result = self._visit(caller.callees[0], trees)
        return result

    def _demand(self, op: Instruction, at: int | None, shape: Shape, allowed: tuple[int, ...] = ()) -> None:
        axes = self.trees[op] if at is None else self._read(op.operands[at])
        if isinstance(axes, tuple) and len(axes) == shape.rank:
            self.demands.append(Demand(op, at, axes, shape, allowed))

    def _demand_results(self, root: Instruction) -> None:
        if not root.shape.is_tuple and isinstance(axes := self.trees[root], tuple):
            self.demands.append(Demand(root, -1, axes, tiles.as_passed(root.shape)))
        for position, value in enumerate(root.operands if root.opcode == "tuple" else ()):
            self._demand(root, position, tiles.as_passed(value.shape))
            if value.opcode == "tuple":
                self._demand_results(value)

    def _demand_matrices(self, matmul: Instruction) -> None:
        """The MXU takes tiles of matrices, so neither a batch of matrices nor a window can run along them."""
        shapes = [matmul.operands[0].shape, matmul.operands[1].shape, matmul.shape]
        if matmul.opcode == "dot":
            dims = attributes.dot_dimensions(matmul)
            barred = [dims.lhs_batch, dims.rhs_batch, tuple(range(len(dims.lhs_batch)))]
        else:
            labels = attributes.convolution_labels(matmul)
            sides = labels.lhs, labels.rhs, labels.output
            barred = [tuple(d for d, label in enumerate(side) if label.isdigit()) for side in sides]
            if shapes[0].dims[labels.lhs.index("b")] < SUBLANES:  # XLA then moves space into the batch
                barred[0] = barred[2] = ()
        for position, shape, others in zip((0, 1, None), shapes, barred, strict=True):
            allowed = tuple(d for d, size in enumerate(shape.dims) if d not in others and size > 1)
            if allowed:
                self._demand(matmul, position, shape, allowed)


def source_dimensions(view: Instruction) -> tuple[int | None, ...]:
    """For each dimension of a transpose or a reshape, the operand's that counts in the same steps."""
    if view.opcode == "transpose":
        return view.ints("dimensions")
    return _reshaped(view.operands[0].shape.dims, view.shape.dims)


@lru_cache(maxsize=4096)
def _reshaped(before: tuple[int, ...], after: tuple[int, ...]) -> tuple[int | None, ...]:
    def strides(dims: tuple[int, ...]) -> list[int]:
        return list(itertools.accumulate(dims[:0:-1], lambda a, b: a * b, initial=1))[::-1]

    by_stride = {stride: d for d, stride in enumerate(strides(before)[: len(before)]) if before[d] > 1}
    return tuple(
        by_stride.get(s) if size > 1 else None for size, s in zip(after, strides(after), strict=False)
    )
