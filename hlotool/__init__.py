"""Read, rewrite and time XLA HLO for TPUs, without a TPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hlotool.advice.diff import diff as diff
    from hlotool.advice.findings import Finding as Finding
    from hlotool.advice.findings import findings as findings
    from hlotool.advice.plan import plan as plan
    from hlotool.advice.whatif import whatif as whatif
    from hlotool.api.comparing import compare as compare
    from hlotool.api.dumping import dump as dump
    from hlotool.api.dumping import dump_script as dump_script
    from hlotool.api.equivalence import check_equivalence as check_equivalence
    from hlotool.api.estimating import estimate as estimate
    from hlotool.api.hook import inside_xla as inside_xla
    from hlotool.api.jit import jit as jit
    from hlotool.api.loading import load as load
    from hlotool.api.loading import parse as parse
    from hlotool.api.optimizing import optimize as optimize
    from hlotool.api.optimizing import run_passes as run_passes
    from hlotool.hlo import Builder as Builder
    from hlotool.hlo import Computation as Computation
    from hlotool.hlo import Instruction as Instruction
    from hlotool.hlo import Module as Module
    from hlotool.hlo import Shape as Shape
    from hlotool.hlo.errors import HloError as HloError
    from hlotool.passes.base import Pass as Pass
    from hlotool.passes.base import PassContext as PassContext

__version__ = "0.1.0"

# Names load on first use, so that importing hlotool costs pytest and the command line nothing.
_HOMES = {
    "Builder": "hlotool.hlo",
    "Computation": "hlotool.hlo",
    "Finding": "hlotool.advice.findings",
    "HloError": "hlotool.hlo.errors",
    "Instruction": "hlotool.hlo",
    "Module": "hlotool.hlo",
    "Pass": "hlotool.passes.base",
    "PassContext": "hlotool.passes.base",
    "Shape": "hlotool.hlo",
    "compare": "hlotool.api.comparing",
    "check_equivalence": "hlotool.api.equivalence",
    "diff": "hlotool.advice.diff",
    "dump": "hlotool.api.dumping",
    "dump_script": "hlotool.api.dumping",
    "estimate": "hlotool.api.estimating",
    "findings": "hlotool.advice.findings",
    "inside_xla": "hlotool.api.hook",
    "jit": "hlotool.api.jit",
    "load": "hlotool.api.loading",
    "optimize": "hlotool.api.optimizing",
    "parse": "hlotool.api.loading",
    "plan": "hlotool.advice.plan",
    "run_passes": "hlotool.api.optimizing",
    "whatif": "hlotool.advice.whatif",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hlotool' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
