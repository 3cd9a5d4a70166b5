"""`hlotool.check_budget`: holds a step to limits, for tests and CI."""

from __future__ import annotations

import json
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hlotool.hlo import HloError, Module
from hlotool.machine.options import ModelOptions, options_of
from hlotool.tools.analyze import estimate
from hlotool.tools.budgets.baseline import whole_input
from hlotool.tools.budgets.limits import Budget, BudgetCheck

_LIMITS = [field.name for field in fields(Budget)]


def check_budget(module: Module, **options: Any) -> BudgetCheck:
    """True if the step is within its budget. `options` are those in docs/testing.md, and `estimate`'s."""
    if not (budget := take_budget(_checked(options))):
        raise HloError("no budget was given", hint='Give at least one, such as max_step_time="3ms".')
    return budget.check(estimate(module, **options))


def store_baseline(module: Module, **options: Any) -> None:
    """Writes the report, with the dump in it, where `check_budget` with these options reads it."""
    path = Path(options["baseline"])
    take_budget(_checked(options))
    result = estimate(module, **options)
    text = json.dumps(result.to_dict() | whole_input(result), indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")


def take_budget(options: dict[str, Any]) -> Budget:
    """Removes a budget's keywords from `options`."""
    return Budget(**{name: options.pop(name) for name in _LIMITS if name in options})


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    known = [*_LIMITS, *options_of(ModelOptions), "as_is"]
    if unknown := [name for name in options if name not in known]:
        close = "".join(f" Did you mean {name!r}?" for name in get_close_matches(unknown[0], known, 1, 0.75))
        raise TypeError(f"unknown keyword {unknown[0]!r}.{close} A budget takes {', '.join(_LIMITS)}.")
    return options
