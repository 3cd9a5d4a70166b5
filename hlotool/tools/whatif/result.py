"""The table that `whatif` makes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

SCHEMA = 1
_LEAST_GAIN = 0.01  # a row must beat the baseline by this much to be named in its place


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """One change to the baseline. It has either figures or the reason why it is `refused`."""

    axis: str
    name: str
    refused: str | None = None
    step_seconds: float | None = None
    change: float | None = None
    """Of the step, relative to the baseline's."""
    like_for_like_change: float | None = None
    """Against the baseline put through the same steps without the option, where those alter its time."""
    change_as_written: float | None = None
    """With hlotool's own fusions and order, which XLA would redo."""
    fits: bool | None = None
    misfit: str | None = None
    peak_hbm_bytes: int | None = None
    chips: int | None = None
    dollars_per_step: float | None = None
    scaling_efficiency: float | None = None
    within_error: bool = False
    """It differs from the baseline by less than that difference's error, so only a run can tell."""
    retimed: bool = False
    """It keeps fusions, layouts or an order that the compiler chose for something else."""
    ranked: bool = True
    """False if it computes something else, or if nobody can run it."""
    flags: tuple[str, ...] = ()
    needs: str = ""
    """What it takes to have it, such as a new compile."""
    notes: tuple[str, ...] = ()


def refusal(axis: str, name: str, reason: str) -> Alternative:
    return Alternative(axis=axis, name=name, refused=reason)


@dataclass(frozen=True, kw_only=True)
class TileAdvice:
    """The tiles that the model likes best. Where they are the present ones, it found none better."""

    instruction_names: tuple[str, ...]
    kind: str
    """One of "matmul", "matmul kernel" (grouped or not), "attention kernel" and "paged attention kernel"."""
    sizes: dict[str, int]
    present: dict[str, int] | None
    suggested: dict[str, int]
    vmem_bytes: int
    gain_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    machine: str
    baseline: Alternative
    step_seconds_range: tuple[float, float]
    alternatives: tuple[Alternative, ...] = field(repr=False)
    tiles: tuple[TileAdvice, ...] = field(repr=False)
    assumptions: tuple[str, ...] = field(repr=False)

    @property
    def fastest(self) -> Alternative | None:
        """Of those that fit and compute the same. None if nothing fits."""
        return self._best(self.alternatives, lambda row: row.step_seconds)

    @property
    def fastest_on_this_machine(self) -> Alternative | None:
        return self._best(
            (row for row in self.alternatives if row.axis != "chips"), lambda row: row.step_seconds
        )

    @property
    def cheapest(self) -> Alternative | None:
        return self._best(self.alternatives, lambda row: row.dollars_per_step)

    def _best(
        self, rows: Iterable[Alternative], figure: Callable[[Alternative], float | None]
    ) -> Alternative | None:
        def score(row: Alternative) -> float:
            # A row gets no credit for what our own rescheduling gained without it.
            credit = 1.0
            if row.change is not None and row.like_for_like_change is not None:
                credit = max((1 + row.like_for_like_change) / (1 + row.change), 1)
            return (figure(row) or 0) * credit * (1 - _LEAST_GAIN if row is self.baseline else 1)

        eligible = [
            row for row in (self.baseline, *rows) if row.ranked and row.fits and figure(row) is not None
        ]
        return min(eligible, key=score, default=None)

    def to_dict(self) -> dict[str, Any]:
        best = {
            "fastest": self.fastest,
            "fastest_on_this_machine": self.fastest_on_this_machine,
            "cheapest": self.cheapest,
        }
        return {
            "schema": SCHEMA,
            "machine": self.machine,
            "baseline": _plain(self.baseline),
            "step_seconds_range": list(self.step_seconds_range),
            "alternatives": [_plain(row) for row in self.alternatives],
            "best": {title: row and {"axis": row.axis, "name": row.name} for title, row in best.items()},
            "tiles": [_plain(advice) for advice in self.tiles],
            "assumptions": list(self.assumptions),
        }


def _plain(record: Alternative | TileAdvice) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(record).items()}
