"""Finds the matmuls beside a collective, and the work around them that can be cut with them."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping

from hlotool.hlo import Instruction, opcodes
from hlotool.passes.decompose.axes import Axis, Link, follow_down, link_from, link_to
from hlotool.passes.decompose.legality import obstacle_to_splitting
from hlotool.passes.decompose.rings import form_a_grid
from hlotool.passes.decompose.sites import Refusal, Site
from hlotool.rewrite import device_groups

_VIEWS = frozenset({"convert", "copy", "reshape", "transpose"})
_SCALING = frozenset({"divide", "multiply", "negate"})
_AFTER_A_GATHER = _VIEWS | _SCALING | {"dynamic-slice", "slice"}
_BEFORE_A_REDUCTION = _VIEWS | _SCALING | {"add", "subtract"}
_UNSPLITTABLE = (opcodes.MATMUL - {"dot"}) | {"custom-call", "fusion"}

_MOST_DEPTH = 16
_MOST_MATMULS = 4  # fed by one ring; each adds an output or a running sum that is live throughout
_MOST_EPILOGUE = 48


class Finder:
    """Raises `Refusal`, with the nearest miss, where it finds nothing."""

    def __init__(self, settled: Container[Instruction]) -> None:
        """`settled` are partial matmuls of earlier rings, which there is no point in cutting again."""
        self._settled = settled
        self._miss = ""

    def after_gather(self, gather: Instruction) -> Site:
        """The matmuls that could start on the first shard. Other readers get the assembled value."""
        self._miss = "it feeds no matmul"
        paths: list[Axis] = []
        for path in self._paths_from(gather):
            site = _gather_site((gather,), path, _group_size(gather))
            if any(value.depends_on(gather) for value in site.inputs) or _reads_twice(site):
                self._miss = f"the other operand of %{site.dots[0].name} depends on it too"
            elif len(paths) < _MOST_MATMULS:
                paths.append(path)
        if not paths:
            raise Refusal(self._miss)
        axis = {node: link for path in paths for node, link in path.items()}
        return _gather_site((gather,), _with_epilogue(axis, gather), _group_size(gather))

    def after_two_gathers(self, gather: Instruction, partners: Container[Instruction]) -> Site | None:
        """A matmul whose operands are both gathered along one of its dimensions."""
        for path in self._paths_from(gather):
            dot = next(reversed(path))
            for other in (source_of(operand) for operand in dot.operands):
                if other is not gather and other in partners:
                    for other_path in self._paths_from(other):
                        if other_path.get(dot) == path[dot]:
                            site = _joint_site(gather, other, [*list(path)[:-1], *other_path])
                            if site:
                                return site
        return None

    def before_reduction(self, reduction: Instruction) -> list[Site]:
        """One site for each dimension along which it could be scattered."""
        self._miss = "no matmul feeds it"
        total, blocks = reduction.operands[0], _group_size(reduction)
        dimensions = reduction.ints("dimensions") or [
            d for d, n in enumerate(total.shape.dims) if n >= blocks
        ]
        if not dimensions:
            raise Refusal("its value is too small to share out among its devices")
        trees = [self._tree(total, dimension, blocks, 0) for dimension in dimensions]
        if not any(trees):
            raise Refusal(self._miss)
        return [Site((reduction,), tree, (total,), blocks) for tree in trees if tree]

    def gathered_dimensions(self, dots: Iterable[Instruction]) -> set[tuple[Instruction, Link]]:
        """Those along which an operand of these matmuls is all-gathered."""
        sources = dict.fromkeys(source_of(operand) for dot in dots for operand in dot.operands)
        paths = [path for s in sources if s.opcode == "all-gather" for path in self._paths_from(s)]
        return {next(reversed(path.items())) for path in paths}

    def _paths_from(self, gather: Instruction) -> Iterator[Axis]:
        return self._paths(gather, gather.ints("dimensions")[0], _group_size(gather), {})

    def _paths(self, value: Instruction, dimension: int, parts: int, path: Axis) -> Iterator[Axis]:
        for user in value.users:
            leads_on = user.opcode in _AFTER_A_GATHER and _is_cheap_on(user, value)
            if not self._may_split(user, leads_on and len(path) < _MOST_DEPTH):
                continue
            link = link_from(user, {value: dimension}, parts)
            if link is None:
                self._miss = _mixes_shards(user)
            elif user.opcode == "dot":
                yield {**path, user: link}
            elif link.result is not None:
                yield from self._paths(user, link.result, parts, {**path, user: link})

    def _tree(self, value: Instruction, dimension: int, parts: int, depth: int) -> Axis:
        """`value` and those of its operands that lead to a matmul; empty if none does."""
        if not self._may_split(value, value.opcode in _BEFORE_A_REDUCTION and depth < _MOST_DEPTH):
            return {}
        link = link_to(value, dimension, parts)
        if link is None:
            self._miss = _mixes_shards(value)
            return {}
        if len(value.users) > 1 or value.is_root:
            if value.opcode == "dot":
                self._miss = f"something else needs the whole result of %{value.name}"
            return {}
        if value.opcode == "dot":
            return {value: link}
        below: Axis = {}
        for operand, cut in dict(zip(value.operands, link.operands, strict=True)).items():
            if cut is not None:
                below |= self._tree(operand, cut, parts, depth + 1)
        return {**below, value: link} if below else {}

    def _may_split(self, instruction: Instruction, leads_on: bool) -> bool:
        if instruction.opcode in _UNSPLITTABLE:
            self._miss = f"%{instruction.name} is a {instruction.opcode}, and only a dot can be split"
        elif instruction in self._settled:
            self._miss = "its matmul is already in another ring"
        elif instruction.opcode == "dot" or leads_on:
            obstacle = obstacle_to_splitting(instruction)
            if obstacle is None:
                return True
            self._miss = f"%{instruction.name} {obstacle}"
        return False


def _group_size(collective: Instruction) -> int:
    return len(device_groups(collective)[0])


def _mixes_shards(instruction: Instruction) -> str:
    return f"the {instruction.opcode} %{instruction.name} can't be computed a shard at a time"


def _is_cheap_on(user: Instruction, value: Instruction) -> bool:
    """Whether it reads no other array, as a scale factor or a slice's offset isn't."""
    return all(x is value or x.opcode == "broadcast" or not x.shape.dims for x in user.operands)


def _reads_twice(site: Site) -> bool:
    lhs, rhs = site.dots[0].operands
    return lhs not in site.inputs and rhs not in site.inputs


def source_of(value: Instruction) -> Instruction:
    """What it is a view of."""
    while value.opcode in _AFTER_A_GATHER:
        value = next((x for x in value.operands if x.opcode != "broadcast"), value.operands[0])
    return value


def _joint_site(a: Instruction, b: Instruction, nodes: list[Instruction]) -> Site | None:
    groups = device_groups(a), device_groups(b)
    if set(groups[0]) != set(groups[1]) and not form_a_grid(*groups):
        return None
    panels = math.lcm(_group_size(a), _group_size(b))
    start = {gather: gather.ints("dimensions")[0] for gather in (a, b)}
    axis = follow_down(nodes, start, panels)
    if axis is None or any(gather.shape.dims[d] % panels for gather, d in start.items()):
        return None
    site = _gather_site((a, b), axis, panels)
    return None if any(x.depends_on(a, b) for x in (*site.inputs, *a.operands, *b.operands)) else site


def _gather_site(gathers: tuple[Instruction, ...], axis: Axis, blocks: int) -> Site:
    results = _results(axis)
    # What lies between a gather and its matmuls is cheap: other readers keep the original.
    shared = [value for value in (*gathers, *axis) if value not in results and _is_read_outside(value, axis)]
    assembled = [gather for gather in gathers if any(source_of(value) is gather for value in shared)]
    outputs = [value for value in results if _is_read_outside(value, axis)]
    return Site(gathers, axis, (*outputs, *assembled), blocks)


def _results(axis: Axis) -> dict[Instruction, None]:
    """The matmuls and what follows them."""
    results: dict[Instruction, None] = {}
    for node in axis:
        if node.opcode == "dot" or any(operand in results for operand in node.operands):
            results[node] = None
    return results


def _is_read_outside(value: Instruction, nodes: Container[Instruction]) -> bool:
    return value.is_root or any(user not in nodes for user in value.users)


def _with_epilogue(axis: Axis, gather: Instruction) -> Axis:
    """Takes in elementwise work after the matmuls, which could otherwise no longer fuse with them.

    It stops where the fewest bytes leave the ring.
    """
    cut = {
        node: link.result for node, link in axis.items() if node.opcode == "dot" and link.result is not None
    }
    grown, best, fewest = dict(axis), axis, _bytes_leaving(cut, axis)
    pending = list(cut)
    while pending and len(cut) < _MOST_EPILOGUE:
        for user in pending.pop(0).users:
            if user in grown or not _is_epilogue(user, cut, gather):
                continue
            link = link_from(user, cut, 1)
            if link and link.result is not None:
                grown[user], cut[user] = link, link.result
                pending.append(user)
                if (leaving := _bytes_leaving(cut, grown)) <= fewest:
                    best, fewest = dict(grown), leaving
    return best


def _is_epilogue(user: Instruction, cut: Mapping[Instruction, int], gather: Instruction) -> bool:
    others = [operand for operand in user.operands if operand not in cut]
    return (
        user.opcode in opcodes.ELEMENTWISE
        and all(
            other.opcode in ("broadcast", "constant") and not other.depends_on(gather) for other in others
        )
        and not obstacle_to_splitting(user)
    )


def _bytes_leaving(cut: Mapping[Instruction, int], nodes: Axis) -> int:
    return sum(value.shape.unpadded_bytes for value in cut if _is_read_outside(value, nodes))
