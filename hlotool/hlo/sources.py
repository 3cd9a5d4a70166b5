"""Where in the user's program an instruction came from."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from hlotool.hlo.instruction import Instruction
from hlotool.hlo.syntax import STRING, unquote

_FIELD = re.compile(rf"(\w+)=({STRING}|[\w\-]+)")
_TABLE_ENTRY = re.compile(
    rf"(FileNames|FunctionNames|FileLocations|StackFrames)|(\d+)\s*({STRING}|\{{[^}}]*\}})"
)
_LIBRARY_PATH = re.compile(r"[/\\](?:site|dist)-packages[/\\](?:jax|flax|optax|haiku|equinox|jaxtyping)[/\\]")
_MOST_FRAMES = 200
_FRAME_ID = re.compile(r"stack_frame_id=(\d{1,18})")
_PARENT_ID = re.compile(r"parent_frame_id=(\d{1,18})")
_ENOUGH_FRAMES_TO_TELL = 50
_MOST_CALLERS = 0.4  # sound dumps stay under a fifth, and those with stale tables are over a half


@dataclass(frozen=True)
class SourceLocation:
    file: str
    line: int
    function: str = ""

    @property
    def is_in_library(self) -> bool:
        return bool(_LIBRARY_PATH.search(self.file))

    def __str__(self) -> str:
        """The file's own name and the line, which is what fits in a table."""
        name = re.split(r"[/\\]", self.file)[-1]
        return f"{name}:{self.line}"


def metadata(instruction: Instruction) -> dict[str, str]:
    """Its own metadata, or for a fusion or an async wrapper that has none, that of what it holds."""
    text = instruction.attr("metadata")
    if text is None and instruction.opcode not in ("while", "conditional"):
        inner = (i.attr("metadata") for callee in instruction.callees for i in reversed(callee.instructions))
        text = next(filter(None, inner), None)
    return dict(_fields(text or ""))


@lru_cache(maxsize=1 << 14)
def _fields(text: str) -> dict[str, str]:
    return {key: unquote(value) for key, value in _FIELD.findall(text)}


def op_name(instruction: Instruction) -> str:
    """JAX's name stack, such as `jit(step)/transpose(jvp(layer))/dot_general`, or ""."""
    return metadata(instruction).get("op_name", "")


def inlined_metadata(member: Instruction, call: Instruction) -> str | None:
    """The metadata of `member` once it stands in the place of `call`. JAX names it relative to the call."""
    own, outer = (dict(_FIELD.findall(each.attr("metadata") or "")) for each in (member, call))
    prefix, name = (fields.get("op_name", '""')[1:-1] for fields in (outer, own))
    if not prefix or name.startswith(prefix):
        return member.attr("metadata")
    if "stack_frame_id" not in own and "source_file" not in own:
        own = outer | own
    own["op_name"] = f'"{prefix}/{name}"' if name else f'"{prefix}"'
    return "{" + " ".join(f"{key}={value}" for key, value in own.items()) + "}"


def source_location(instruction: Instruction) -> SourceLocation | None:
    """The innermost line that isn't in JAX or a neural-network library, else the innermost."""
    fields = metadata(instruction)
    if "source_file" in fields:
        return SourceLocation(fields["source_file"], _number(fields, "source_line"))
    module = instruction.computation.module
    if "frames" in module.hints:
        return None
    return _frames(module.source_tables).location(_number(fields, "stack_frame_id"))


def call_stack(instruction: Instruction) -> list[SourceLocation]:
    """The user's own calls that led to it, from the inside out. Older dumps record only one line."""
    fields, module = metadata(instruction), instruction.computation.module
    if "source_file" in fields or "frames" in module.hints:
        return list(filter(None, [source_location(instruction)]))
    return _frames(module.source_tables).own_calls(_number(fields, "stack_frame_id"))


def has_stale_frames(text: str, tables: str) -> bool:
    """JAX 0.8.2's compiler numbers the ops' frames anew, but prints the old table.

    The highest rows are then unused, and ops point at callers as often as at the ends of stacks.
    """
    parents = _PARENT_ID.findall(tables)
    if len(parents) < _ENOUGH_FRAMES_TO_TELL:
        return False
    used = set(map(int, set(_FRAME_ID.findall(text))))
    callers = used & {int(parent) - 1 for parent in parents}
    return _ENOUGH_FRAMES_TO_TELL <= len(used) < len(callers) / _MOST_CALLERS and max(used) < len(parents)


def _number(fields: dict[str, str], key: str) -> int:
    value = fields.get(key, "")
    return int(value) if value.isdecimal() and len(value) < 19 else 0


class _Frames:
    def __init__(self, text: str) -> None:
        self._tables: dict[str, dict[int, str]] = {}
        rows: dict[int, str] = {}
        for title, index, value in _TABLE_ENTRY.findall(text):
            if title:
                rows = self._tables.setdefault(title, {})
            else:
                rows[int(index)] = value
        self._calls: dict[int, list[SourceLocation]] = {}

    def location(self, frame: int) -> SourceLocation | None:
        return next(iter(self.own_calls(frame)), None)

    def own_calls(self, frame: int) -> list[SourceLocation]:
        if frame not in self._calls:
            stack = self._stack(frame)
            self._calls[frame] = [each for each in stack if not each.is_in_library] or stack[:1]
        return self._calls[frame]

    def _stack(self, frame: int) -> list[SourceLocation]:
        stack: list[SourceLocation] = []
        while (row := self._fields("StackFrames", frame)) and len(stack) < _MOST_FRAMES:
            place = self._fields("FileLocations", _number(row, "file_location_id"))
            file = self._name("FileNames", _number(place, "file_name_id"))
            function = self._name("FunctionNames", _number(place, "function_name_id"))
            stack.append(SourceLocation(file, _number(place, "line"), function))
            # XLA prints the parent's id plus one, and a parent comes before its child.
            frame = min(_number(row, "parent_frame_id"), frame) - 1
        return [location for location in stack if location.file]

    def _fields(self, table: str, index: int) -> dict[str, str]:
        return dict(_FIELD.findall(self._tables.get(table, {}).get(index, "")))

    def _name(self, table: str, index: int) -> str:
        return unquote(self._tables.get(table, {}).get(index, ""))


@lru_cache(maxsize=4)
def _frames(text: str) -> _Frames:
    return _Frames(text)
