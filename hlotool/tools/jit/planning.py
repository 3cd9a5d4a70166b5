"""What `hlotool.jit` hands to the TPU compiler: a rewritten module, and the flags that let its gain survive.

Chunks hide a collective only if XLA runs it asynchronously, and on most chips it doesn't unless told to.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from hlotool.hlo import Module
from hlotool.machine.chip import Chip
from hlotool.machine.flag_text import read_flags
from hlotool.machine.flags import VMEM_LIMIT_FLAG, flags_for_collectives, safe_driver
from hlotool.machine.machine import vmem_limit_bytes
from hlotool.machine.options import ModelOptions
from hlotool.rewrite.base import Pass
from hlotool.tools.analyze import estimate
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.opt import Optimization, optimize, run_passes

DECOMPOSITIONS = ("decompose-collectives", "over-decompose")
_DEFAULT_MODE = "as-compiled"
# XLA treats the flags as requests, and may still block. A ring of permutes needs none, so it wins a near tie.
_WORTH_FLAGS = 1.03


@dataclass(frozen=True)
class Planner:
    pipeline: list[Pass]
    may_reorder: bool
    """Whether the pipeline is the default one, which is ours to reorder or drop."""
    force: bool
    dump_to: str | os.PathLike[str] | None
    options: ModelOptions
    wants_report: bool

    def plan(self, module: Module) -> tuple[Optimization, dict[str, Any]]:
        mode = self.options.get("collectives") or _DEFAULT_MODE
        chip = cost_model(module, **self.options).machine.chip
        if not any(chosen.name in DECOMPOSITIONS for chosen in self.pipeline):
            return self._run(module, self.pipeline, mode), self._flags(mode, chip)
        modes = [mode]
        driver = None if "all-reduce" in chip.asynchronous_by_default else safe_driver(chip)
        if driver and "collectives" not in self.options:
            modes.append(driver)
        # Whichever decomposition comes first takes the collectives that suit both.
        orders = [self.pipeline[::-1], self.pipeline] if self.may_reorder else [self.pipeline]
        outcomes = [self._run(module, order, modes[-1]) for order in orders]
        rewritten = {str(o.module): o for o in outcomes if str(o.module) != str(module)}.values()
        candidates = [(self._seconds(o.module, m), o, m) for o in rewritten for m in modes]
        if not candidates:
            return outcomes[-1], self._flags(mode, chip)
        seconds, best, best_mode = min(candidates, key=lambda c: c[0] * (1 if c[2] == mode else _WORTH_FLAGS))
        plain = self._seconds(module, mode)
        if self.may_reorder and seconds >= plain:
            note = f"No rewrite was kept: the best was modelled at {seconds:.4g} s, against {plain:.4g} s."
            return Optimization(module, (), (note,), best.machine, (plain, plain)), self._flags(mode, chip)
        if best_mode != mode:
            best = replace(
                best, notes=(*best.notes, f"For a TPU it is compiled with {best_mode} collectives.")
            )
        return replace(best, seconds=(plain, seconds)), self._flags(best_mode, chip)

    def _in_mode(self, mode: str) -> ModelOptions:
        return {**self.options, "collectives": mode} if mode != _DEFAULT_MODE else self.options

    def _run(self, module: Module, pipeline: list[Pass], mode: str) -> Optimization:
        options: dict[str, Any] = {"force": self.force, "dump_to": self.dump_to, **self._in_mode(mode)}
        if self.wants_report:
            return run_passes(module, pipeline, **options)
        return Optimization(optimize(module, pipeline, **options))

    def _seconds(self, module: Module, mode: str) -> float:
        module = module.copy()
        module.hints.pop("collectives", None)  # or the mode that it was planned in would always hold
        return estimate(module, **self._in_mode(mode)).step_seconds

    def _flags(self, mode: str, chip: Chip) -> dict[str, Any]:
        flags = flags_for_collectives(mode, chip) | read_flags(self.options.get("flags"))
        if (limit := self.options.get("vmem_limit")) is not None:
            flags[VMEM_LIMIT_FLAG] = vmem_limit_bytes(limit) // 1024
        return flags
