"""What a search finds."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from hlotool.costmodel.estimate import fit_of
from hlotool.machine.machine import Machine, topology_text
from hlotool.machine.throughput import Throughput
from hlotool.tools.plan.space import Candidate
from hlotool.xla.planning.source import Label

SCHEMA = 1
ROWS = 12  # of a ranking that is cut short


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
    peak_hbm_bytes_range: tuple[int, int] | None = None
    mfu: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """As in an `Estimate`."""
    unused_options: dict[str, str] = field(default_factory=dict)
    """Each loop, custom call or value that the user named and this program lacks, with the complaint."""

    def to_dict(self) -> dict[str, Any]:
        return {
            name: value for name, value in asdict(self).items() if name not in ("errors", "unused_options")
        }

    def fit(self, machine: Machine) -> str:
        return fit_of(self.peak_hbm_bytes_range or (self.peak_hbm_bytes, self.peak_hbm_bytes), machine)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What came of one candidate at one stage."""

    status: str
    """One of "timed", "too-large", "skipped", "refused", "failed" or "timed-out"."""
    reason: str = ""
    tokens: float = 0
    figures: Figures | None = None
    dump_digest: str | None = None
    """Of the HLO text, if that was written."""
    counted: str = ""
    """The input whose size was taken for the tokens."""
    argument_bytes: int = 0
    least_seconds: float = 0

    def cannot_fit(self, machine: Machine) -> bool:
        return self.figures.fit(machine) == "doesn't fit" if self.figures else self.status == "too-large"


@dataclass(frozen=True, kw_only=True)
class Progress:
    done: int
    total: int
    best: str
    """The best so far and its figure, or nothing."""


@dataclass(frozen=True, kw_only=True)
class Entry(Throughput):
    """One candidate's place in a plan."""

    candidate: Candidate
    status: str
    """One of "ranked", "too-slow", "too-large", "skipped", "refused", "failed" or "timed-out"."""
    reason: str
    """Why it loses to the best, or was dropped."""
    machine: Machine = field(repr=False)
    figures: Figures | None = None
    rank: int | None = None
    tied_with: tuple[int, ...] = ()
    """The ranks that are closer to this one than the model's error."""
    group: str = ""
    """The ranking that it belongs to, such as "phase=decode". Empty where there is only one."""
    on_frontier: bool = False
    """No other of its group has both a shorter step and cheaper tokens."""
    launch: str = ""
    """For a shell: the command with its flags, or for a `build` the flags alone."""

    @property
    def marks(self) -> tuple[str, ...]:
        """What must be shown with its name. "incomplete" means that some of its work is not modelled."""
        if not self.figures:
            return ()
        holds = {"compiled": self.figures.stage == "compiled", "incomplete": bool(self.figures.unmodelled)}
        return tuple(mark for mark in holds if holds[mark])

    @property
    def mesh_call(self) -> str:
        """`jax.make_mesh` refuses several slices, and axes that don't follow the torus's."""
        candidate = self.candidate
        within = candidate.placed_on(self.machine).mesh
        if self.machine.slices == 1:
            devices = f"create_device_mesh({within}"
        else:
            across = tuple(candidate.across_slices.get(axis, 1) for axis in candidate.mesh)
            devices = f"create_hybrid_device_mesh({within}, {across}"
        return f"Mesh(mesh_utils.{devices}, allow_split_physical_axes=True), {tuple(candidate.mesh)})"

    def _seconds_and_chips(self) -> tuple[float, int]:
        return self.figures.step_seconds if self.figures else 0, self.machine.chips

    def to_dict(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "status": self.status,
            "reason": self.reason,
            "name": str(self.candidate),
            "group": self.group,
            **_machine_dict(self.machine),
            "mesh": [[axis, size] for axis, size in self.candidate.mesh.items()],
            "across_slices": self.candidate.across_slices,
            "on_chip": self.candidate.on_chip,
            "choices": self.candidate.choices,
            **self._throughput_dict(),
            "marks": self.marks,
            "fit": self.figures.fit(self.machine) if self.figures else None,
            "on_frontier": self.on_frontier,
            "tied_with": self.tied_with,
            "launch": self.launch,
            "estimate": self.figures.to_dict() if self.figures else None,
        }


@dataclass(frozen=True)
class Ranking:
    """The candidates that compete with each other."""

    group: str
    max_latency: float | None
    ranked: tuple[Entry, ...]
    fitting: tuple[Entry, ...]
    """Those, and the ones over the limit on latency."""
    too_large: tuple[Entry, ...]
    is_priced: bool

    @property
    def best(self) -> Entry | None:
        return self.ranked[0] if self.ranked else None

    @property
    def best_complete(self) -> Entry | None:
        """The best of those whose work is all modelled."""
        return next((entry for entry in self.ranked if "incomplete" not in entry.marks), None)

    @property
    def largest(self) -> Entry | None:
        """The most tokens in a step that fit in HBM, and of such candidates the fastest."""
        return max(self.fitting, key=lambda entry: (entry.tokens, entry.tokens_per_second or 0), default=None)

    @property
    def larger_may_fit(self) -> bool:
        """Whether nothing larger than `largest` was found not to fit."""
        largest = self.largest
        return largest is not None and all(entry.tokens <= largest.tokens for entry in self.too_large)

    @property
    def sizes_differ(self) -> bool:
        return len({entry.tokens for entry in self.fitting + self.too_large}) > 1

    @property
    def frontier(self) -> tuple[Entry, ...]:
        """From the shortest step to the cheapest tokens."""
        points = (entry for entry in self.fitting if entry.on_frontier)
        return tuple(sorted(points, key=lambda entry: entry.figures.step_seconds if entry.figures else 0))

    def point(self, entry: Entry) -> tuple[float, float]:
        """A step's seconds, and the cost of a million tokens: dollars if `is_priced`, or chip-seconds."""
        assert entry.figures
        seconds = entry.figures.step_seconds
        chip_seconds = 1e6 * entry.machine.chips * seconds / (entry.tokens or 1)
        return seconds, (self.is_priced and entry.dollars_per_million_tokens) or chip_seconds

    def to_dict(self) -> dict[str, Any]:
        return {
            "group": self.group,
            "max_latency_seconds": self.max_latency,
            "best": self.best and self.best.to_dict(),
            "largest": self.largest and self.largest.to_dict(),
            "larger_may_fit": self.larger_may_fit,
            "frontier": [entry.to_dict() for entry in self.frontier],
        }


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`to_dict()` is the JSON report."""

    machine: Machine = field(repr=False)
    """Of several, the best candidate's."""
    ranked: tuple[Entry, ...]
    """Those that fit in HBM and keep to the limit on latency, best first, one group after another."""
    dropped: tuple[Entry, ...] = field(repr=False)
    fixed_choices: dict[str, Label] = field(repr=False)
    """Those that had one value."""
    notes: tuple[str, ...] = field(repr=False)
    rankings: tuple[Ranking, ...] = field(repr=False)
    rank_by: str = "speed"
    each: tuple[str, ...] = field(default=(), repr=False)
    """The choices whose values are ranked apart."""
    machines: tuple[Machine, ...] = field(default=(), repr=False)
    is_command: bool = field(default=False, repr=False)

    @property
    def best(self) -> Entry | None:
        return self.ranked[0] if self.ranked else None

    @property
    def has_tokens(self) -> bool:
        return any(entry.tokens for entry in self.ranked + self.dropped)

    @property
    def exit_status(self) -> int:
        """1 if some ranking has no winner, and 2 if nothing was learnt of any candidate."""
        if all(ranking.best for ranking in self.rankings):
            return 0
        return 1 if self.ranked or any(e.status not in ("failed", "timed-out") for e in self.dropped) else 2

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            **_machine_dict(self.machine),
            "hbm_bytes": self.machine.hbm_bytes,
            "rank_by": self.rank_by,
            "launch": self.best and self.best.launch,
            "ranked": [entry.to_dict() for entry in self.ranked],
            "dropped": [entry.to_dict() for entry in self.dropped],
            "rankings": [ranking.to_dict() for ranking in self.rankings],
            "notes": list(self.notes),
        }


def _machine_dict(machine: Machine) -> dict[str, Any]:
    return {
        "chip": machine.chip.name,
        "topology": topology_text(machine.topology),
        "slices": machine.slices,
        "devices": machine.devices,
    }
