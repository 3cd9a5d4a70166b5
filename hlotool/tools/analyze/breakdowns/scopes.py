"""What JAX's name stack says of an op: which layer it belongs to, and which phase of training."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from hlotool.hlo import Computation, Instruction, Module, opcodes
from hlotool.hlo.sources import op_name

PHASES = ("forward", "backward", "recomputation", "other")
LOOP = "loop"

_OUTER_JIT = re.compile(r"^p?(?:jit|map)\([^()]*\)(?:/|$)")
_WRAPPER = re.compile(r"\w+\(|\)")
_PLUMBING = re.compile(
    r"main|p?jit|cond|branch_\d+_fun|(?:closed|core)_call|checkpoint|remat\d?|rematted_computation"
    r"|shard_map|shmap_body|custom_(?:jvp|vjp|lin)\w*|"
)
_REMATERIALISED_BY_XLA = re.compile(r"\.remat\d*(?:\.|$)")
_DEEPEST = 24


@dataclass(frozen=True, slots=True)
class Scope:
    path: tuple[str, ...]
    """Named scopes from the outside in, the same in every phase, and last the primitive."""
    phase: str


class Scopes:
    """An op that the compiler made has no name stack, so it takes that of the loop or call around it."""

    def __init__(self, module: Module) -> None:
        self._callers: dict[Computation, Instruction] = {}
        self._has_gradient = False
        for computation in module.control_computations():
            for instruction in computation.instructions:
                self._has_gradient = self._has_gradient or instruction.mentions("transpose(jvp(")
                if instruction.opcode in opcodes.CONTROL_FLOW:
                    self._callers.update(dict.fromkeys(instruction.callees, instruction))

    def of(self, instruction: Instruction) -> Scope:
        stack = self._stack(instruction)
        if "rematted_computation" in stack or _REMATERIALISED_BY_XLA.search(instruction.name):
            phase = "recomputation"
        elif "transpose(" in stack:
            phase = "backward"
        else:
            phase = "forward" if "jvp(" in stack or not self._has_gradient else "other"
        return Scope(scope_path(stack) or (instruction.opcode,), phase)

    def _stack(self, instruction: Instruction) -> str:
        # XLA joins the stacks of merged ops with semicolons.
        if own := op_name(instruction).partition(";")[0]:
            return own
        caller = self._callers.get(instruction.computation)
        if caller is None:
            return instruction.opcode
        around = self._stack(caller).rpartition("/")[0]
        return f"{around}/{'while/body/' * (caller.opcode == 'while')}{instruction.opcode}"


@lru_cache(maxsize=1 << 14)
def scope_path(stack: str) -> tuple[str, ...]:
    """`jit(f)/transpose(jvp(net))/while/body/checkpoint/mlp/dot` is `net, loop, mlp, dot`."""
    stack = _WRAPPER.sub("", _OUTER_JIT.sub("", stack))
    stack = re.sub(r"(?<![^/])while/(?:body|cond)(?![^/])", LOOP, stack)
    path: list[str] = []
    for part in stack.split("/"):
        if path and part.startswith(f"{path[-1]}."):  # Flax names a method "module.method"
            part = part[len(path[-1]) + 1 :]
        if not _PLUMBING.fullmatch(part) and (part == LOOP or [part] != path[-1:]):
            path.append(part)
    return tuple(path[:_DEEPEST])
