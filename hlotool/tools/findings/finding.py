"""One thing that is wrong with a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hlotool.hlo.sources import SourceLocation


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Gains are modelled with the change made, per device and per step. No second is gained twice."""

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
    gain_is_bound: bool = False
    """Whether no remedy could be timed, so that the gain is only the most that one could give."""
    command: str = ""
    """The `hlotool` command that shows the effect, quoted for a shell."""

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
            "gain_is_bound": self.gain_is_bound,
            "command": self.command,
        }
