"""What a pass is, and what it is given to work with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from hlotool.hlo import Instruction, Module

if TYPE_CHECKING:
    from hlotool.costmodel.model import CostModel
    from hlotool.machine.machine import Machine


@dataclass(frozen=True)
class Remark:
    """One thing that a pass did, or its reason for leaving a candidate alone."""

    instruction: str
    text: str
    gain_seconds: float | None = None
    """Modelled, for one run of the instruction's computation."""


class PassContext:
    """A pass's view of the machine, and where it says what it did."""

    def __init__(self, cost: CostModel | Callable[[], CostModel], *, force: bool = False) -> None:
        """`cost` may be a function, so that a pass which never asks for it needs no machine."""
        self._cost = cost
        self.force = force
        """Whether to rewrite wherever it is legal, even where it doesn't pay."""
        self.is_heard = True
        """False on a scratch copy, where a pass needn't work out gains that nobody will read."""
        self.changes: list[Remark] = []
        self.refusals: list[Remark] = []

    @cached_property
    def cost(self) -> CostModel:
        return self._cost() if callable(self._cost) else self._cost

    @property
    def machine(self) -> Machine:
        return self.cost.machine

    def changed(self, instruction: Instruction | str, what: str, gain_seconds: float | None = None) -> None:
        self.changes.append(Remark(_name(instruction), what, gain_seconds))

    def declined(self, instruction: Instruction | str, reason: str) -> None:
        """Reasons that differ only in their numbers and `%names` are counted together in the summary."""
        self.refusals.append(Remark(_name(instruction), reason))

    def quiet(self, *, force: bool = False) -> PassContext:
        """A context for the same machine whose remarks go nowhere, for trying things on a scratch copy."""
        context = PassContext(lambda: self.cost, force=force)
        context.is_heard = False
        return context


@dataclass(frozen=True)
class Pass:
    """A rewrite. Subclass it as a frozen dataclass: its fields are its options."""

    name: ClassVar[str] = ""
    """As `--passes` and the report spell it. By default the class's name."""

    needs_dataflow: ClassVar[bool] = False
    """Whether it wants the module unfused, unscheduled and synchronous, with dots and reduce-scatters."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def run(self, module: Module, context: PassContext) -> None:
        """Edits `module` in place. The manager has copied it, and verifies it afterwards."""
        raise NotImplementedError(f"{type(self).__name__} must define run(self, module, context)")


def _name(instruction: Instruction | str) -> str:
    return instruction if isinstance(instruction, str) else instruction.name
