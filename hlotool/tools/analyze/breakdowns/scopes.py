"""What JAX's name stack says of an op: which layer it belongs to, and which phase of training."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from hlotool.analysis.callers import control_callers
from hlotool.hlo import Instruction, Module
from hlotool.hlo.sources import op_name

PHASES = ("forward", "backward", "recomputation", "other")
LOOP = "loop"
RECOMPUTED = "rematted_computation"  # JAX's scope for the second run of what jax.checkpoint wraps
COMPILER_CLONE = re.compile(r"\.remat\d*(?=\.|$)")

_OUTER_JIT = re.compile(r"^p?(?:jit|map)\([^()]*\)(?:/|$)")
_WRAPPER = re.compile(r"\w+\(|\)")
_PLUMBING = re.compile(
    r"main|p?jit|cond|branch_\d+_fun|(?:closed|core)_call|checkpoint|remat\d?|rematted_computation"
    r"|shard_map|shmap_body|custom_(?:jvp|vjp|lin)\w*|"
)
_DEEPEST = 24


@dataclass(frozen=True, slots=True)
class Scope:
    path: tuple[str, ...]
    """Named scopes from the outside in, the same in every phase, and last the primitive."""
    phase: str


class Scopes:
    """An op that the compiler made has no name stack, so it takes that of the loop or call around it."""

    def __init__(self, module: Module) -> None:
        self._callers = control_callers(module)
        scheduled = (each for computation in module.control_computations() for each in computation)
        self._has_gradient = any(each.mentions("transpose(jvp(") for each in scheduled)

    def of(self, instruction: Instruction) -> Scope:
        stack = self._stack(instruction)
        if RECOMPUTED in stack or COMPILER_CLONE.search(instruction.name):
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
        if instruction.computation not in self._callers:
            return instruction.opcode
        caller = self._callers[instruction.computation][-1]
        around = self._stack(caller).rpartition("/")[0]
        inside = f"{around}/while/body" if caller.opcode == "while" else around
        return f"{inside}/{instruction.opcode}"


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
