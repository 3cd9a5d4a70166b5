"""Read, rewrite and time XLA HLO for TPUs, without a TPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hlotool.hlo import Builder as Builder
    from hlotool.hlo import Computation as Computation
    from hlotool.hlo import Instruction as Instruction
    from hlotool.hlo import Module as Module
    from hlotool.hlo import Shape as Shape
    from hlotool.hlo.errors import HloError as HloError
    from hlotool.inputs.loading import load as load
    from hlotool.inputs.loading import parse as parse
    from hlotool.rewrite.base import Pass as Pass
    from hlotool.rewrite.base import PassContext as PassContext
    from hlotool.tools.analyze import estimate as estimate
    from hlotool.tools.budgets import check_budget as check_budget
    from hlotool.tools.compare import compare as compare
    from hlotool.tools.diff import diff as diff
    from hlotool.tools.dump import dump as dump
    from hlotool.tools.dump import dump_script as dump_script
    from hlotool.tools.findings import Finding as Finding
    from hlotool.tools.findings import findings as findings
    from hlotool.tools.jit import jit as jit
    from hlotool.tools.jit.hook import inside_xla as inside_xla
    from hlotool.tools.opt import optimize as optimize
    from hlotool.tools.opt import run_passes as run_passes
    from hlotool.tools.plan import plan as plan
    from hlotool.tools.verify import check_equivalence as check_equivalence
    from hlotool.tools.whatif import whatif as whatif

__version__ = "0.1.0"

# Names load on first use, so that importing hlotool costs pytest and the command line nothing.
_HOMES = {
    "Builder": "hlotool.hlo",
    "Computation": "hlotool.hlo",
    "Finding": "hlotool.tools.findings",
    "HloError": "hlotool.hlo.errors",
    "Instruction": "hlotool.hlo",
    "Module": "hlotool.hlo",
    "Pass": "hlotool.rewrite.base",
    "PassContext": "hlotool.compiler.context",
    "Shape": "hlotool.hlo",
    "compare": "hlotool.tools.compare",
    "check_budget": "hlotool.tools.budgets",
    "check_equivalence": "hlotool.tools.verify",
    "diff": "hlotool.tools.diff",
    "dump": "hlotool.tools.dump",
    "dump_script": "hlotool.tools.dump",
    "estimate": "hlotool.tools.analyze",
    "findings": "hlotool.tools.findings",
    "inside_xla": "hlotool.tools.jit.hook",
    "jit": "hlotool.tools.jit",
    "load": "hlotool.inputs.loading",
    "optimize": "hlotool.tools.opt",
    "parse": "hlotool.inputs.loading",
    "plan": "hlotool.tools.plan",
    "run_passes": "hlotool.tools.opt",
    "whatif": "hlotool.tools.whatif",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hlotool' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
