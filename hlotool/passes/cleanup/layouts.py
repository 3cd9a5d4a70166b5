"""Takes the TPU compiler's layouts off a module."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from hlotool.analysis.effects import HOST_MEMORY
from hlotool.hlo import Instruction, Layout, Module, Shape


def is_laid_out(module: Module) -> bool:
    """Whether the TPU compiler has chosen its layouts. Those of parameters may be the user's."""
    return any(
        instruction.shape.layout and instruction.shape.layout.tiles
        for instruction in module.instructions()
        if instruction.opcode not in ("parameter", "constant", "custom-call")
        and not needs_its_layout(instruction)
    )


def needs_its_layout(instruction: Instruction) -> bool:
    """What a bitcast computes depends on its own layout and on its operand's."""
    return instruction.opcode == "bitcast" or any(user.opcode == "bitcast" for user in instruction.users)


def drop_layouts(module: Module) -> None:
    """Every array becomes row-major and untiled, in HBM unless it is on the host.

    The entry's calling convention stays in the header, and a kernel's in its layout constraints.
    """
    for instruction in module.instructions():
        if not needs_its_layout(instruction):
            keeps_order = instruction.opcode == "custom-call" and instruction.attr(
                "operand_layout_constraints"
            )
            instruction.shape = _plain(instruction.shape, bool(keeps_order))


@lru_cache(maxsize=1 << 12)
def _plain(shape: Shape, keeps_order: bool) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(_plain(element, keeps_order) for element in shape.elements)
    order = shape.minor_to_major if keeps_order else tuple(reversed(range(shape.rank)))
    details = f"S({HOST_MEMORY})" if shape.memory_space == HOST_MEMORY else ""
    return replace(shape, layout=Layout(order, details) if order or details else None)
