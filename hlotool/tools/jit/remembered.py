"""Trials whose built-in passes and estimates are kept on disk, each under the text of its input.

A user's pass may read anything, so no key could vouch for it. It always runs, and what follows it is
looked up under what it made.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hlotool.hlo import Module, parse
from hlotool.machine.options import MachineOptions, options_of
from hlotool.passes.registry import PASSES, built_in
from hlotool.rewrite.base import Pass, Remark
from hlotool.rewrite.manager import PassReport
from hlotool.tools.opt.trials import Trials
from hlotool.xla.jit.cache import remembered


class Figures(NamedTuple):
    seconds: float
    fits_hbm: bool
    most_hidden_seconds: float
    """What cutting ops up could gain: no more than the wait, nor than the work that shrinks with a piece."""


class RememberedTrials(Trials):
    def seconds(self, module: Module, *, as_is: bool = False) -> float:
        return self.figures(module, as_is=as_is).seconds

    def outgrows_hbm(self, module: Module) -> bool:
        return not self.figures(module).fits_hbm and self.figures(self.start).fits_hbm

    def figures(self, module: Module, *, as_is: bool = False) -> Figures:
        def compute() -> Figures:
            found = self.estimate(module, as_is=as_is)
            work = sum(
                op.runs * max(op.cost.mxu_seconds, op.cost.vpu_seconds, op.cost.hbm_seconds)
                for op in found.ops
            )
            is_known = not found.unmodelled
            hidden = min(found.exposed_collective_seconds, work if is_known else found.step_seconds)
            return Figures(found.step_seconds, bool(found.fits_hbm), hidden)

        return Figures(*self._remembered(compute, f"estimate, {as_is=}", module))

    def run_one(
        self, source: Module, chosen: Pass, dump: Callable[[str], None] | None
    ) -> tuple[Module, PassReport]:
        run = super().run_one
        if chosen.name not in PASSES or type(chosen) is not built_in(chosen.name):
            return run(source, chosen, dump)

        def compute() -> tuple[str, dict[str, Any]]:
            result, report = run(source, chosen, dump)
            return str(result) if report.changed else "", asdict(report)

        text, report = compute() if dump else self._remembered(compute, f"{chosen!r}, {self._force}", source)
        remarks = {kind: tuple(Remark(**each) for each in report[kind]) for kind in ("changes", "refusals")}
        # Read back even where it was just made, so that hosts with and without it compile the same program.
        return parse(text, source.source) if text else source, PassReport(**report | remarks)

    def _remembered(self, compute: Callable[[], object], what: str, module: Module) -> Any:
        return json.loads(remembered(lambda: json.dumps(compute()).encode(), what, str(module), *self._model))

    @cached_property
    def _model(self) -> tuple[str, ...]:
        """All that the cost model is made from. The machine holds what a chip's file says."""
        known = {k: v for k, v in self.options.items() if k not in options_of(MachineOptions)}
        return repr(self.cost.machine), json.dumps(known, default=_plain), str(self.start)


def _plain(value: Any) -> object:
    return dict(value) if hasattr(value, "keys") else np.asarray(value).tolist()
