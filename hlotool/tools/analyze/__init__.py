"""`hlotool.estimate`: a module's step time on a machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from hlotool.analysis.arguments import token_input
from hlotool.compiler import estimate_once_compiled
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module, verify
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.stages import is_predicted
from hlotool.machine.machine import Machine
from hlotool.machine.options import ModelOptions, takes
from hlotool.machine.prices import read_prices
from hlotool.machine.throughput import read_tokens
from hlotool.tools.analyze.modelling import cost_model, named_custom_calls, warm_up_for_kernels
from hlotool.tools.analyze.predicted import record_machine, record_trip_counts
from hlotool.tools.analyze.request import REQUESTS, Request


@takes(ModelOptions)
def estimate(
    module: Module,
    *,
    as_is: bool = False,
    tokens: str | float | None = None,
    run_tokens: str | float | None = None,
    prices: Mapping[str, float] | None = None,
    **options: Unpack[ModelOptions],
) -> Estimate:
    """What `hlotool analyze` reports. The module is left as it is; docs/library.md lists the options."""
    with gc_paused():
        warm_up_for_kernels(module)
        verify(module)
        if options.get("custom_calls"):
            options["custom_calls"] = named_custom_calls(module, options, as_is=as_is)
        cost = cost_model(module, **options)
        given = _given(cost.machine, tokens, run_tokens, prices or {})
        result = estimate_once_compiled(module, cost, as_is=as_is)
        if tokens is None and (found := token_input(result.module)):
            given |= {"tokens": found.size, "tokens_from": str(found)}
        result = replace(result, **given)
        if result.module is not module and is_predicted(result.module):
            record_machine(result.module, cost.machine)
            if options.get("trip_counts"):
                record_trip_counts(result.module, cost)
        REQUESTS[result] = Request(module, options, cost.machine.chip, as_is)
        return result


def _given(
    machine: Machine, tokens: str | float | None, run_tokens: str | float | None, prices: Mapping[str, float]
) -> dict[str, Any]:
    price = read_prices(prices, [machine.chip]).get(machine.chip.name, machine.chip.dollars_per_hour)
    given: dict[str, Any] = {"dollars_per_hour": price * machine.chips or None}
    if tokens is not None:
        formula = str(tokens).replace("{devices}", str(machine.devices))
        given |= {"tokens": read_tokens(formula, "step"), "tokens_from": f"--tokens {tokens}"}
    if run_tokens is not None:
        given["run_tokens"] = read_tokens(run_tokens, "run")
    return given
