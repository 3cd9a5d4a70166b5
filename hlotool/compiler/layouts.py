"""Gives every array a layout, with its padding, and copies it where two ops can't agree on one.

Arrays that share axes share a layout: the one that moves the fewest bytes, in padding and in copies.
Transposes and reshapes become bitcasts, unless they would change what a tile holds.

Evidence: in the compiled samples and steps, a convolution's tiles are of its batch and features, kernels'
operands are row-major, and no fusion holds a reshape, a transpose or a copy that changes the lanes.
Measured gated linear units move 9 times their result, or 13 where the reshape writes f32, never the 7 of the
best layout.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import permutations

from hlotool.analysis.effects import main_computations
from hlotool.compiler import fusion
from hlotool.compiler.axes import Axes, Demand, ModuleAxes, Sets, Tree, source_dimensions
from hlotool.compiler.tiles import least_padded
from hlotool.costmodel.layouts import SUBLANES
from hlotool.hlo import Builder, Instruction, Module, Shape
from hlotool.passes.cleanup.inlining import Inliner
from hlotool.passes.fusion.rules import is_relayout
from hlotool.rewrite.base import PassContext

_Choice = tuple[int | None, int | None]
"""The axes along the lanes and the sublanes."""

_MOST_CHOICES = 24
_FUSED_COPY_SHARE = 0.1  # of its bytes. It only breaks ties
_RESULT_COPY_SHARE = 3  # XLA starts from the results' layouts, and would sooner copy at a reshape


def run(module: Module, context: PassContext) -> list[str]:
    found = ModuleAxes(module)
    views = [i for i in found.trees if i.opcode in ("reshape", "transpose") and i.shape.dims]
    plan = _Plan(found, [view for view in views if view.opcode == "reshape"])
    for instruction, tree in found.trees.items():
        instruction.shape = plan.laid_out(instruction.shape, tree)
    for view in views:
        _try_bitcast(view, found.trees[view.operands[0]] is not None)
    copies = [copy for demand in found.demands if (copy := _meet(demand))]
    for instruction, shape in found.fixed.items():
        instruction.shape = shape
    moves = list(filter(is_relayout, views + copies))
    for move in moves:
        _widen_on_the_way(move)
    _skip_inner_bitcasts([view for view in views if view.opcode == "bitcast"])
    _take_out_of_fusions(moves, module, context)
    return []


class _Plan:
    """A choice for each family, which is the arrays that shared axes connect."""

    def __init__(self, found: ModuleAxes, reshapes: list[Instruction]) -> None:
        self._found = found
        self._axes: dict[Axes, Axes] = {}
        arrays = dict.fromkeys(
            (self._named(tree), i.shape.without_layout())
            for i, tree in found.trees.items()
            if isinstance(tree, tuple) and len(tree) == i.shape.rank
        )
        families = Sets()
        for axes in dict.fromkeys(self._axes.values()):
            families.union(*axes)
        members, demands, views = defaultdict(list), defaultdict(list), defaultdict(list)
        for axes, shape in arrays:
            members[families[axes[0]]].append((axes, shape))
        for demand in found.demands:
            demands[families[self._named(demand.axes)[0]]].append(demand)
        for view in reshapes:
            if isinstance(source := found.trees[view.operands[0]], tuple):
                views[families[self._named(source)[0]]].append(view)
        best = {key: self._best(members[key], demands[key], views[key]) for key in members}
        self._choices = {axes: best.get(families[axes[0]], (None, None)) for axes in self._axes.values()}

    def laid_out(self, shape: Shape, tree: Tree) -> Shape:
        if shape.is_tuple:
            is_parallel = isinstance(tree, list) and len(tree) == len(shape.elements)
            trees = tree if isinstance(tree, list) and is_parallel else [tree] * len(shape.elements)
            return Shape.tuple_of(map(self.laid_out, shape.elements, trees))
        if not isinstance(tree, tuple) or len(tree) != shape.rank:
            return least_padded(shape)
        axes = self._named(tree)
        return _under(self._choices.get(axes, (None, None)), axes, shape)

    def _named(self, axes: Axes) -> Axes:
        """With one number for all the dimensions that are the same axis."""
        if axes not in self._axes:
            self._axes[axes] = tuple([self._found.same[axis] for axis in axes])
        return self._axes[axes]

    def _best(
        self, arrays: list[tuple[Axes, Shape]], demands: list[Demand], views: list[Instruction]
    ) -> _Choice:
        def moved(choice: _Choice) -> float:
            total: float = sum(_under(choice, axes, shape).size_bytes for axes, shape in arrays)
            for demand in demands:
                have = _under(choice, self._named(demand.axes), demand.shape)
                copied = _copied_bytes(have, _wanted(have, demand), bool(demand.allowed))
                total += have.size_bytes + copied * (_RESULT_COPY_SHARE if demand.is_of_a_result else 1)
            for view in views:
                before, after = (self._shape(choice, x) for x in (view.operands[0], view))
                if not _keeps_tiles(view, before, after):
                    total += before.size_bytes + after.size_bytes
            return total

        wishes = [(axes, least_padded(shape).minor_to_major[:2]) for axes, shape in arrays]
        for demand in demands:
            pairs = permutations(demand.allowed[::-1], 2) if demand.allowed else [demand.shape.minor_to_major]
            wishes += [(self._named(demand.axes), pair) for pair in pairs]
        for view in views:
            sizes, sources = view.operands[0].shape.dims, source_dimensions(view)
            kept = [
                d for d, old in enumerate(sources) if old is not None and sizes[old] == view.shape.dims[d]
            ]
            if len(kept) > 1 and isinstance(tree := self._found.trees[view], tuple):
                pair = min(permutations(kept[::-1], 2), key=lambda p: least_padded(view.shape, *p).size_bytes)
                wishes.append((self._named(tree), pair))
        choices = list(dict.fromkeys((axes[pair[0]], axes[pair[1]]) for axes, pair in wishes))
        return min(choices[:_MOST_CHOICES], key=moved) if len(choices) > 1 else choices[0]

    def _shape(self, choice: _Choice, value: Instruction) -> Shape:
        tree = self._found.trees[value]
        return _under(choice, self._named(tree) if isinstance(tree, tuple) else (), value.shape)


def _under(choice: _Choice, axes: Axes, shape: Shape) -> Shape:
    """Where the array lacks an axis of the choice, or has one element of it, it makes its own."""
    lanes = sublanes = None
    for dimension, axis in enumerate(axes):
        if shape.dims[dimension] > 1:
            lanes = dimension if axis == choice[0] else lanes
            sublanes = dimension if axis == choice[1] != choice[0] else sublanes
    return least_padded(shape, lanes, sublanes)


def _wanted(have: Shape, demand: Demand) -> Shape:
    return _nearest(have, demand.allowed) if demand.allowed else demand.shape


@lru_cache(maxsize=4096)
def _nearest(have: Shape, allowed: tuple[int, ...]) -> Shape:
    """The layout with allowed dimensions in its tiles that is cheapest to get."""
    if set(_tiled(have)[: len(allowed)]) <= set(allowed):
        return have
    options = [least_padded(have, *pair) for pair in permutations(allowed[::-1], min(len(allowed), 2))]
    return min(options, key=lambda option: _copied_bytes(have, option, True))


def _tiled(shape: Shape) -> list[int]:
    lanes, *others = shape.minor_to_major
    return [lanes, *(d for d in others if shape.dims[d] > 1)][:2]


def _copied_bytes(have: Shape, wanted: Shape, may_fuse: bool) -> float:
    if have is wanted or _tiled(have) == _tiled(wanted):
        return 0
    is_fused = may_fuse and have.minor_to_major[0] == wanted.minor_to_major[0]
    return (have.size_bytes + wanted.size_bytes) * (_FUSED_COPY_SHARE if is_fused else 1)


def _keeps_tiles(view: Instruction, before: Shape, after: Shape) -> bool:
    sources, old, new = source_dimensions(view), _tiled(before), _tiled(after)
    if sources[new[0]] != old[0] or before.dims[old[0]] != after.dims[new[0]]:
        return False
    if view.opcode == "transpose" or min(len(old), len(new)) < 2:
        return True
    # Rows can be split or joined between tiles, but not within one.
    rows = {before.dims[old[1]], after.dims[new[1]]}
    return sources[new[1]] == old[1] and (len(rows) == 1 or not any(count % SUBLANES for count in rows))


def _copy(value: Instruction, shape: Shape, like: Instruction) -> Instruction:
    return Builder(value.computation, like=like).op("copy", value, shape=shape)


def _try_bitcast(view: Instruction, is_large: bool) -> None:
    source = view.operands[0]
    if not is_large or source.opcode in ("broadcast", "iota") or _keeps_tiles(view, source.shape, view.shape):
        view.opcode = "bitcast"
        view.attrs.pop("dimensions", None)
        view.attrs.pop("inferred_dimension", None)


def _widen_on_the_way(move: Instruction) -> None:
    """XLA moves a convert up past a reshape, which then writes the wider type, unless a dimension is 1."""
    if move.opcode == "reshape" and len(move.users) == 1 and not move.is_root and 1 not in move.shape.dims:
        (user,) = move.users
        if user.opcode == "convert" and user.shape.size_bytes > move.shape.size_bytes:
            move.shape = user.shape
            user.computation.replace(user, move)


def _meet(demand: Demand) -> Instruction | None:
    """Returns the copy that it takes, if any. A matmul regroups sublanes as it goes."""
    op, position = demand.op, demand.position
    value = op if position in (None, -1) else op.operands[position or 0]
    have = value.shape
    wanted = _wanted(have, demand)
    if _tiled(have) == _tiled(wanted) or (demand.allowed and _tiled(have)[0] == _tiled(wanted)[0]):
        return None
    if position is None:
        copy, op.shape = _copy(op, have, op), wanted
        op.replace_uses_with(copy)
        return copy
    shared = (user for user in value.users if user.opcode == "copy" and user.shape == wanted)
    copy = next(shared, None) or _copy(value, wanted, op)
    if position < 0:
        op.computation.root = copy
    else:
        op.set_operand(position, copy)
    return copy


def _skip_inner_bitcasts(bitcasts: Iterable[Instruction]) -> None:
    """Or two in a row would make a fusion, which copies."""
    for bitcast in bitcasts:
        inner = bitcast.operands[0]
        if inner.opcode == "bitcast":
            bitcast.set_operands(inner.operands)
            if not inner.users and not inner.is_root:
                inner.computation.remove(inner)


def _take_out_of_fusions(copies: list[Instruction], module: Module, context: PassContext) -> None:
    """A fusion that was made before layouts comes apart at such a copy."""
    computations = main_computations(module)
    if broken := {copy.computation for copy in copies}.difference(computations):
        inliner = Inliner(module, "fusion", lambda f: None if f.callees[0] in broken else "it is whole", None)
        for computation in computations:
            inliner.flatten(computation)
        module.remove_unused_computations()
        if module.is_scheduled:
            fusion.run(module, context)
