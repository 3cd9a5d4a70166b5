"""`hlotool.whatif`: the step under one change at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Unpack

from hlotool.compiler.other_backends import undone
from hlotool.compiler.partitioning import partitioned
from hlotool.hlo import HloError, Module, verify
from hlotool.machine.chip import CHIP_NAMES, Chip, load_chip
from hlotool.machine.options import ModelOptions, takes
from hlotool.machine.prices import read_prices
from hlotool.tools.whatif import machines
from hlotool.tools.whatif.fp8 import fp8
from hlotool.tools.whatif.result import Alternative, TileAdvice, WhatIf
from hlotool.tools.whatif.rewrites import passes
from hlotool.tools.whatif.scaling import Scaling
from hlotool.tools.whatif.study import Study
from hlotool.tools.whatif.tiles import tiles

__all__ = ["AXES", "Alternative", "TileAdvice", "WhatIf", "whatif"]

AXES = ("chips", "vmem", "collectives", "fp8", "slices", "passes", "tiles")
_SLICE_COUNTS = (1, 2, 4, 8)


@takes(ModelOptions)
def whatif(
    module: Module,
    *,
    axes: str | Iterable[str] | None = None,
    chips: Iterable[str | os.PathLike[str] | Chip] | None = None,
    slice_counts: Sequence[int] | None = None,
    prices: Mapping[str, float] | None = None,
    gradient_bytes: int | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Unpack[ModelOptions],
) -> WhatIf:
    """Step time, fit and price under each alternative. `options` describe the baseline, as for `estimate`.

    `chips` defaults to those with a list price, and `prices` are dollars a chip-hour by the chip's name.
    `gradient_bytes` is what a device would reduce between slices. `progress` is told of each row in turn.
    """
    if not isinstance(module, Module):
        raise TypeError(f"expected a module from hlotool.parse or hlotool.load, not {type(module).__name__}")
    chosen, candidates = _axes(axes), _chips(chips)
    counts = _SLICE_COUNTS if slice_counts is None else tuple(dict.fromkeys(slice_counts))
    if not all(isinstance(count, int) and count > 0 for count in counts):
        raise HloError(f"slice counts must be whole numbers from 1 up, not {list(counts)}")
    if gradient_bytes is not None and not 0 <= gradient_bytes < math.inf:
        raise HloError(f"the size of the gradients must be 0 or more bytes, not {gradient_bytes}")
    own = [load_chip(chip)] if (chip := options.get("chip")) else []
    named_prices = read_prices(prices or {}, [*candidates, *own])
    progress = progress or (lambda _: None)
    progress("baseline")
    verify(module)
    ready, notes = partitioned(module)
    ready, undoing = undone(ready)
    notes += undoing
    study = Study(ready, options, named_prices, progress)
    scaling = Scaling(study, gradient_bytes) if "slices" in chosen else None
    rows: dict[str, Iterator[Alternative]] = {
        "chips": machines.chips(study, candidates),
        "vmem": machines.vmem(study),
        "collectives": machines.collectives(study),
        "fp8": fp8(study),
        "slices": scaling.rows(counts) if scaling else iter(()),
        "passes": passes(study),
    }
    alternatives = tuple(row for axis, made in rows.items() if axis in chosen for row in made)
    notes += [f"{item.name} is not modelled: {item.reason}." for item in study.base.unmodelled[:1]]
    return WhatIf(
        machine=str(study.machine),
        baseline=study.baseline,
        step_seconds_range=study.base.step_seconds_range,
        alternatives=alternatives,
        tiles=tuple(tiles(study)) if "tiles" in chosen else (),
        assumptions=(*([scaling.assumption] if scaling else ()), *notes, *study.base.assumptions),
    )


def _axes(axes: str | Iterable[str] | None) -> set[str]:
    names = AXES if axes is None else axes.split(",") if isinstance(axes, str) else axes
    chosen = {name.strip() for name in names}
    if unknown := sorted(chosen - set(AXES)):
        raise HloError(f"{unknown[0]!r} is not an axis", hint=f"Choose from {', '.join(AXES)}.")
    return chosen


def _chips(chips: Iterable[str | os.PathLike[str] | Chip] | None) -> list[Chip]:
    if chips is None:
        return [chip for chip in map(load_chip, CHIP_NAMES) if chip.dollars_per_hour]
    return list(dict.fromkeys(map(load_chip, chips.split(",") if isinstance(chips, str) else chips)))
