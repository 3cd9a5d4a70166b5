"""What a pass is, and what it is given to work with."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from hlotool.hlo import Computation, Instruction, Module
from hlotool.rewrite.rehearsal import Rehearsal

if TYPE_CHECKING:
    from hlotool.costmodel.model import CostModel
    from hlotool.machine.machine import Machine

_NO_COMPILER = "this context has no compiler: make it with hlotool.PassContext"


@dataclass(frozen=True)
class Remark:
    """One thing that a pass did, or its reason for leaving a candidate alone."""

    instruction: str
    text: str
    gain_seconds: float | None = None
    """Modelled, for one run of the instruction's computation."""


class PassContext:
    """A pass's view of the machine, and where it says what it did.

    What depends on the predicted compiler is filled in by `compiler.context`.
    """

    def __init__(self, cost: CostModel | Callable[[], CostModel], *, force: bool = False) -> None:
        """`cost` may be a function, so that a pass which never asks for it needs no machine."""
        self._cost = cost
        self.force = force
        """Whether to rewrite wherever it is legal, even where it doesn't pay."""
        self.wants_remarks = True
        """False on a scratch copy, where a pass needn't work out gains that nobody will read."""
        self.changes: list[Remark] = []
        self.refusals: list[Remark] = []

    @functools.cached_property
    def cost(self) -> CostModel:
        return self._cost() if callable(self._cost) else self._cost

    @property
    def machine(self) -> Machine:
        return self.cost.machine

    def seconds_once_compiled(self, computation: Computation) -> float:
        """What `analyze` gives for one run of it: its time after the predicted compiler."""
        raise NotImplementedError(_NO_COMPILER)

    def rehearsal(self, computation: Computation) -> Rehearsal:
        """`seconds_once_compiled` before and after a rewrite: quick where layers repeat or loops nest."""
        return Rehearsal(computation, self.seconds_once_compiled)

    def as_the_compiler_does(self, chosen: Pass) -> Pass:
        """What `like_xla=true` stands for."""
        raise NotImplementedError(_NO_COMPILER)

    def changed(self, instruction: Instruction | str, what: str, gain_seconds: float | None = None) -> None:
        self.changes.append(Remark(_name(instruction), what, gain_seconds))

    def declined(self, instruction: Instruction | str, reason: str) -> None:
        """Reasons that differ only in their numbers and `%names` are counted together in the summary."""
        self.refusals.append(Remark(_name(instruction), reason))

    def quiet(self, *, force: bool = False) -> PassContext:
        """A context for the same machine whose remarks go nowhere, for trying things on a scratch copy."""
        context = type(self)(lambda: self.cost, force=force)
        context.wants_remarks = False
        return context


@dataclass(frozen=True)
class Pass:
    """A rewrite. Subclass it as a frozen dataclass: its fields are its options."""

    name: ClassVar[str] = ""
    """As `--passes` and the report spell it. By default the class's name."""

    needs_dataflow: ClassVar[bool] = False
    """Whether it wants the module unfused, unscheduled and synchronous, with dots and reduce-scatters."""

    redone_by_xla: ClassVar[bool] = False
    """Whether XLA does its work over, as it does fusion and scheduling, so that no gain reaches a TPU."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def run(self, module: Module, context: PassContext) -> None:
        """Edits `module` in place. The manager has copied it, and verifies it afterwards."""
        raise NotImplementedError(f"{type(self).__name__} must define run(self, module, context)")


@dataclass(frozen=True)
class FunctionPass(Pass):
    """`function(module)` or `function(module, context)` as a pass."""

    function: Callable[..., object]

    def run(self, module: Module, context: PassContext) -> Any:
        parameters = inspect.signature(self.function).parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        takes_context = len(positional) > 1 and (
            positional[1].default is positional[1].empty or positional[1].name == "context"
        )
        return self.function(module, context) if takes_context else self.function(module)


def name_of(chosen: Pass) -> str:
    if not isinstance(chosen, FunctionPass):
        return chosen.name
    function = chosen.function.func if isinstance(chosen.function, functools.partial) else chosen.function
    return getattr(function, "__name__", type(function).__name__)


def _name(instruction: Instruction | str) -> str:
    return instruction if isinstance(instruction, str) else instruction.name
