"""The answer to whether two modules compute the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Equivalence:
    """True only if the modules were run and agreed. `reason` is a sentence for the user."""

    status: Literal["equal", "different", "not verified"]
    reason: str

    def __bool__(self) -> bool:
        return self.status == "equal"

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"
