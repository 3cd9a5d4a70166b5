"""Builds the cost model for a module, and checks the names that the user's options give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Unpack

from hlotool.compiler.names import original_names
from hlotool.costmodel.custom_calls import CustomCallCost
from hlotool.costmodel.kernels import KernelOptions, KernelWork, is_kernel, kernel_works
from hlotool.costmodel.model import CostModel
from hlotool.hlo import HloError, Instruction, Module
from hlotool.hlo.limits import MAX_TRIPS
from hlotool.machine.options import ModelOptions
from hlotool.tools.analyze.machine import machine_for

_LARGEST_COST = 1e30
_CUSTOM_CALLS = ("custom-call", "custom-call-start", "custom-call-done")


def cost_model(module: Module, **options: Unpack[ModelOptions]) -> CostModel:
    machine, compiled_limit = machine_for(module, options)
    return CostModel(
        machine,
        kernels=_Kernels(kernel_options(options)),
        trip_counts=_trip_counts(module, options.get("trip_counts") or {}),
        custom_calls=_custom_calls(module, options.get("custom_calls") or {}),
        compiled_vmem_limit=compiled_limit,
        name_of=original_names(module),
    )


def kernel_options(options: Mapping[str, Any]) -> KernelOptions:
    return KernelOptions(**{f.name: options[f.name] for f in fields(KernelOptions) if f.name in options})


def warm_up_for_kernels(module: Module) -> None:
    """Kernels are read in another process. Started early, it loads jaxlib while this one does other work."""
    if any(map(is_kernel, module.find("custom-call"))):
        from hlotool.xla.kernels import warm_up

        warm_up()


def _trip_counts(module: Module, given: Mapping[str, int]) -> dict[str, int]:
    counts = {name.lstrip("%"): count for name, count in given.items()}
    loops = [loop.name for loop in module.find("while")] if counts else []
    for name, count in counts.items():
        if name not in loops:
            raise HloError(
                f"there is no loop named {name}", hint=f"Its loops: {', '.join(loops[:12]) or 'none'}."
            )
        if not isinstance(count, int) or not 0 <= count < MAX_TRIPS:
            raise HloError(f"the trip count of {name} must be a whole number from 0 up, not {count!r}")
    return counts


def custom_call_names(module: Module) -> set[str]:
    """All that `custom_calls` may name: each one's name, with or without its number, and its target."""
    names = set()
    for call in module.find(*_CUSTOM_CALLS):
        names |= {call.name, call.name.rstrip("0123456789").rstrip("."), call.string("custom_call_target")}
    return names


def _custom_calls(
    module: Module, given: Mapping[str, float | Mapping[str, float]]
) -> dict[str, CustomCallCost]:
    names = custom_call_names(module) if given else set()
    costs = {}
    for name, cost in given.items():
        if name.lstrip("%") not in names:
            targets = dict.fromkeys(call.string("custom_call_target") for call in module.find(*_CUSTOM_CALLS))
            known = ", ".join(list(targets)[:12]) or "none"
            raise HloError(f"no custom call has the name or target {name}", hint=f"Its targets: {known}.")
        figures = dict(cost) if isinstance(cost, Mapping) else {"seconds": cost}
        if figures.keys() - {"seconds", "flops", "hbm_bytes"} or not all(
            0 <= v <= _LARGEST_COST for v in figures.values()
        ):
            raise HloError(
                f"the cost of {name} must be seconds, flops or hbm_bytes, each from 0 up: not {cost}",
                hint=f"None may be above {_LARGEST_COST:.0e}.",
            )
        costs[name.lstrip("%")] = CustomCallCost(**figures)
    return costs


class _Kernels:
    """Counts each distinct kernel once, so that passes and their copies of the module reuse the count."""

    def __init__(self, options: KernelOptions) -> None:
        self._options = options
        self._counted: dict[object, KernelWork] = {}

    def __call__(self, call: Instruction) -> KernelWork:
        if _kernel_key(call) not in self._counted:
            from hlotool.xla.kernels import read_kernel

            works = kernel_works(call.computation.module, read_kernel, options=self._options)
            for other, work in works.items():
                self._counted.setdefault(_kernel_key(other), work)
        return self._counted.get(_kernel_key(call)) or KernelWork(unmodelled="the kernel can't be found")


def _kernel_key(call: Instruction) -> object:
    shapes = tuple(operand.shape for operand in call.operands)
    return call.attr("backend_config"), call.attr("metadata"), call.shape, shapes
