"""What JAX's name stack says of an op: which layer it belongs to, and which phase of training."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hlotool.analysis.callers import control_callers
from hlotool.analysis.origins import Origins
from hlotool.hlo import Computation, Instruction, Module, opcodes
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
_USERS_SCOPE = re.compile(r"[\w.*]{1,40}")
_DEEPEST = 24
_NEARLY_ALL = 0.9


@dataclass(frozen=True, slots=True)
class Scope:
    path: tuple[str, ...]
    """Named scopes from the outside in, the same in every phase, and last the primitive."""
    phase: str

    @property
    def brief(self) -> str:
        """The last two of the user's scopes, such as `mlp/wo`."""
        own = [part for part in self.path[:-1] if part != LOOP and _USERS_SCOPE.fullmatch(part)]
        return "/".join(own[-2:])


class Scopes:
    """An op that the compiler made has no name stack, and a kernel may have only the end of one.

    They take what is missing from the loop that they are in, or from the op that they serve.
    """

    def __init__(self, module: Module) -> None:
        self.origins = Origins(module)
        self._callers = control_callers(module)
        # XLA joins the stacks of merged ops with semicolons.
        self._stacks = {
            each: op_name(each).partition(";")[0]
            for computation in module.control_computations()
            for each in computation
            if each.opcode not in opcodes.FREE
        }
        self._has_gradient = any("transpose(jvp(" in stack for stack in self._stacks.values())
        outermost = Counter(found[0] for found in map(_OUTER_JIT.match, self._stacks.values()) if found)
        self._outer_jit = max(outermost, key=outermost.__getitem__, default="")
        self._surroundings: dict[Computation, Scope] = {}
        self._inferred: dict[Computation, dict[Instruction, str]] = {}

    def of(self, instruction: Instruction) -> Scope:
        own = self._stacks.get(instruction, "")
        path = scope_path(own) or (instruction.opcode,)
        if not self._is_whole(own):
            around = self._around(instruction.computation).path
            served = op_name(self.origins.described(instruction)).partition(";")[0]
            if not own and self._is_whole(served) and scope_path(served)[: len(around)] == around:
                around = scope_path(served)[:-1]
            path = around + path
        return Scope(path, self.phase(instruction))

    def phase(self, instruction: Instruction) -> str:
        return "recomputation" if self.is_recomputed(instruction) else self.direction(instruction)

    def is_recomputed(self, instruction: Instruction) -> bool:
        return bool(COMPILER_CLONE.search(instruction.name)) or self.is_checkpointed(instruction)

    def is_checkpointed(self, instruction: Instruction) -> bool:
        """Whether it is the second run of what jax.checkpoint wraps."""
        own = self._stacks.get(instruction, "")
        if instruction.opcode == "custom-call" and own and self.direction(instruction) == "backward":
            # JAX may name a backward kernel after the checkpoint, or leave that out of a repeated one.
            twins = self._forward_kernels.get(_operand_shapes(instruction), ())
            return bool(twins) if RECOMPUTED in own else not self._is_whole(own) and scope_path(own) in twins
        return RECOMPUTED in own

    def _is_whole(self, stack: str) -> bool:
        return bool(stack) and (stack.startswith(self._outer_jit) or "jvp(" in stack)

    def direction(self, instruction: Instruction) -> str:
        if not self._has_gradient:
            return "forward"
        own, computation = self._stacks.get(instruction, ""), instruction.computation
        if stated := _stated(own):
            return stated
        if not self._is_whole(own) and (
            taken := self._around(computation).phase or _stated(op_name(self.origins.described(instruction)))
        ):
            return taken
        return self._by_dataflow(computation).get(instruction, "other")

    def _around(self, computation: Computation) -> Scope:
        """The scope of a loop or a branch, and its phase if it has just one. Loops lose their names."""
        if computation not in self._surroundings:
            scope = Scope((), "")
            if computation in self._callers:
                caller = self._callers[computation][-1]
                stacks = [self._stacks.get(each, "") for c in caller.callees for each in c]
                stacks = [stack for stack in stacks if self._is_whole(stack)]
                outer = self._around(caller.computation)
                path = outer.path
                if caller.opcode == "while":
                    paths = Counter(_up_to_loop(scope_path(stack)) for stack in stacks)
                    path = next((p for p, _ in paths.most_common() if p), (*path, LOOP))
                phases = Counter(filter(None, map(_stated, stacks)))
                phase, count = (phases.most_common(1) or [(outer.phase, 0)])[0]
                scope = Scope(path, phase if count >= _NEARLY_ALL * phases.total() else "")
            self._surroundings[computation] = scope
        return self._surroundings[computation]

    def _by_dataflow(self, computation: Computation) -> dict[Instruction, str]:
        """For what the model reads: JAX takes masks out of the jvp, and peeled trips lose their names."""
        if computation not in self._inferred:
            stated = {each: _stated(self._stacks.get(each, "")) for each in computation}
            for each in computation.find(*opcodes.CONTROL_FLOW):
                stated[each] = stated[each] or self._around(each.callees[-1]).phase
            late: set[Instruction] = set()
            for each in computation:
                if stated[each] == "backward" or not late.isdisjoint(each.operands):
                    late.add(each)
            feeds: dict[Instruction, set[str]] = {}
            for each in reversed(computation.instructions):
                feeds[each] = {stated[each]}.union(*(feeds.get(user, ()) for user in each.users)) - {""}
            # What follows a gradient and leads to another forward pass is the optimizer between two steps.
            self._inferred[computation] = {
                each: "backward" if each in late else "forward"
                for each, fed in feeds.items()
                if fed and not (each in late and "forward" in fed)
            }
        return self._inferred[computation]

    @cached_property
    def _forward_kernels(self) -> dict[tuple[str, ...], set[tuple[str, ...]]]:
        kernels: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
        for each, stack in self._stacks.items():
            if each.opcode == "custom-call" and stack and self.direction(each) == "forward":
                kernels.setdefault(_operand_shapes(each), set()).add(scope_path(stack))
        return kernels


def repeats_among(instructions: Sequence[Instruction]) -> list[Instruction]:
    """XLA clones an op when the program wouldn't fit otherwise. A clone that stands alone has only moved."""
    copies = Counter(COMPILER_CLONE.split(each.name)[0] for each in instructions)
    repeats = []
    for each in instructions:
        original, *cloned = COMPILER_CLONE.split(each.name)
        if cloned and copies[original] > 1:
            copies[original] -= 1
            repeats.append(each)
    return repeats


def _stated(stack: str) -> str:
    return (
        "backward" if "transpose(" in stack or RECOMPUTED in stack else "forward" if "jvp(" in stack else ""
    )


def _up_to_loop(path: tuple[str, ...]) -> tuple[str, ...]:
    return path[: len(path) - path[::-1].index(LOOP)] if LOOP in path else ()


def _operand_shapes(kernel: Instruction) -> tuple[str, ...]:
    return tuple(operand.shape.bare for operand in kernel.operands)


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
