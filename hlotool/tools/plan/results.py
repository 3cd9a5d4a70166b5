"""What a search finds."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from hlotool.machine.machine import Machine, topology_text
from hlotool.tools.plan.space import Candidate
from hlotool.xla.planning.source import Label

SCHEMA = 1


@dataclass(frozen=True, kw_only=True)
class Figures:
    """A candidate's estimate in brief, per device and per step."""

    stage: str
    step_seconds: float
    step_seconds_range: tuple[float, float]
    peak_hbm_bytes: int
    matmul_flops: int
    breakdown: dict[str, float]
    waits: dict[str, float]
    """The seconds for which compute waits, by the kind of collective and its axes."""
    replicated_arrays: int = 0
    """Those that XLA's partitioner could reshard only by replicating them."""
    assumptions: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What came of one candidate at one stage."""

    status: str
    """One of "timed", "too-large", "refused", "failed" or "timed-out"."""
    reason: str = ""
    tokens: float = 0
    figures: Figures | None = None
    dump_digest: str | None = None
    """Of the HLO text, if that was written."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One candidate's place in a plan."""

    candidate: Candidate
    status: str
    """One of "ranked", "too-large", "refused", "failed" or "timed-out"."""
    reason: str
    """Why it loses to the best, or was dropped."""
    tokens: float = 0
    figures: Figures | None = None
    rank: int | None = None
    tied_with: tuple[int, ...] = ()
    """The ranks that are closer to this one than the model's error."""

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.figures.step_seconds if self.figures and self.figures.step_seconds else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "status": self.status,
            "reason": self.reason,
            "mesh": [[axis, size] for axis, size in self.candidate.mesh.items()],
            "across_slices": self.candidate.across_slices,
            "on_chip": self.candidate.on_chip,
            "choices": self.candidate.choices,
            "tokens": self.tokens or None,
            "tokens_per_second": self.tokens_per_second,
            "tied_with": self.tied_with,
            "estimate": asdict(self.figures) if self.figures else None,
        }


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`to_dict()` is the JSON report."""

    machine: Machine = field(repr=False)
    ranked: tuple[Entry, ...]
    """Those that fit in HBM, best first."""
    dropped: tuple[Entry, ...] = field(repr=False)
    fixed_choices: dict[str, Label] = field(repr=False)
    """Those that had one value."""
    notes: tuple[str, ...] = field(repr=False)

    @property
    def best(self) -> Entry | None:
        return self.ranked[0] if self.ranked else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "chip": self.machine.chip.name,
            "topology": topology_text(self.machine.topology),
            "slices": self.machine.slices,
            "devices": self.machine.devices,
            "hbm_bytes": self.machine.hbm_bytes,
            "ranked": [entry.to_dict() for entry in self.ranked],
            "dropped": [entry.to_dict() for entry in self.dropped],
            "notes": list(self.notes),
        }
