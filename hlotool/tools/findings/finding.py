"""One thing that is wrong with a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hlotool.hlo.sources import SourceLocation


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Gains are modelled, per device and per step. No second is in the gain of two findings."""

    kind: str
    """docs/findings.md lists the kinds."""
    title: str
    remedy: str
    instruction_names: tuple[str, ...]
    """The costliest first, as they are named in the estimate's module."""
    source: SourceLocation | None = None
    scope: str = ""
    """The last of JAX's name scopes, such as `mlp/wo`: a model's layers often share one source line."""
    gain_seconds: float = 0.0
    gain_bytes: int = 0
    """Of peak HBM, or for a finding about VMEM, of that."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "title": self.title,
            "remedy": self.remedy,
            "instruction_names": list(self.instruction_names),
            "source": f"{self.source.file}:{self.source.line}" if self.source else None,
            "scope": self.scope,
            "gain_seconds": self.gain_seconds,
            "gain_bytes": self.gain_bytes,
        }
