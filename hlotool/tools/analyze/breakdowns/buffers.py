"""The buffers at the peak, each with the argument that it holds or the line that computed it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from hlotool.analysis.aliasing import arrays_of
from hlotool.analysis.origins import Origins
from hlotool.analysis.scopes import Scope, scope_path
from hlotool.analysis.values import Value
from hlotool.costmodel.estimate import Estimate
from hlotool.costmodel.memory import LiveBuffer
from hlotool.hlo import Instruction, Shape
from hlotool.hlo.sources import op_name, source_location

_NUMBERS = re.compile(r"\d+")


@dataclass(frozen=True, slots=True)
class PlacedBuffer:
    buffer: LiveBuffer
    maker: Instruction
    """What computed its contents."""
    argument: str
    """JAX's name for the argument that it is, or is a form of."""

    @property
    def name(self) -> str:
        path = scope_path(op_name(self.maker).partition(";")[0])
        return self.argument or "/".join(filter(None, (Scope(path, "").brief, *path[-1:])))


def placed_buffers(estimate: Estimate, origins: Origins) -> list[list[PlacedBuffer]]:
    """The same buffer of each layer together."""
    alike: dict[object, list[PlacedBuffer]] = {}
    for buffer in estimate.memory.buffers:
        value = _value(buffer)
        argument = origins.argument(value)
        placed = PlacedBuffer(
            buffer, origins.maker(value) if buffer.kind != "argument" else value.instruction, argument
        )
        key = buffer.kind, buffer.shape.bare, source_location(placed.maker), _NUMBERS.sub("", placed.name)
        alike.setdefault(key, []).append(placed)
    return list(alike.values())


def _value(buffer: LiveBuffer) -> Value:
    """A loop numbers its arrays in one row, though its state may hold the tuples of transfers under way."""
    instruction = buffer.instruction
    if instruction.opcode == "while":
        return Value(instruction, _paths(instruction.shape)[buffer.index])
    is_element = instruction.shape.is_tuple and not instruction.opcode.endswith("-start")
    return Value(instruction, (buffer.index,) if is_element else ())


@lru_cache(maxsize=8)
def _paths(shape: Shape) -> list[tuple[int, ...]]:
    return [path for path, _ in arrays_of(shape)]
