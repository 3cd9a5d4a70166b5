"""Inside XLA nothing lays a module out again, so an instruction reads its operands in the order it expects.

Elsewhere a layout is only a wish. A pass that forgets the difference gives wrong results and no error.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.hlo import HloError, Instruction, Module, Shape


def check_layouts_kept(before: Module, after: Module, culprit: str) -> None:
    expected = dict(_reads(before))
    for place, value in _reads(after):
        old = expected.get(place, value)
        if old.shape.bare == value.shape.bare and _orders(old.shape) != _orders(value.shape):
            raise HloError(
                f"the pass {culprit} put %{value.name}, a {value.shape}, where XLA reads a {old.shape}",
                hint="Inside XLA, a replacement must have the layout of what it replaces.",
            )


def _reads(module: Module) -> Iterator[tuple[tuple[str, str, int], Instruction]]:
    """Each value whose order in memory matters, under a name for the place that reads it."""
    in_memory = dict.fromkeys(module.control_computations())
    for computation in in_memory:
        yield (computation.name, "ROOT", 0), computation.root
    for reader in module.instructions():
        if reader.opcode == "bitcast" or (reader.computation in in_memory and reader.opcode != "copy"):
            for position, operand in enumerate(reader.operands):
                yield (reader.computation.name, reader.name, position), operand


def _orders(shape: Shape) -> list[list[int]]:
    return [[d for d in leaf.minor_to_major if leaf.dims[d] > 1] for leaf in shape.leaves()]
