"""Builds the cost model for a module, and checks the names that the user's options give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Unpack

from hlotool.analysis.arguments import Contents, arguments_of, contents_of, integer_names, numbers_named
from hlotool.compiler import estimate_once_compiled
from hlotool.compiler.names import original_names
from hlotool.costmodel.custom_calls import CustomCallCost
from hlotool.costmodel.estimate import Estimate
from hlotool.costmodel.kernels import KernelCounter, KernelOptions, KernelWork, is_kernel, names_taken
from hlotool.costmodel.kernels.call import Call
from hlotool.costmodel.model import CostModel
from hlotool.hlo import HloError, Instruction, Module
from hlotool.hlo.limits import MAX_TRIPS
from hlotool.machine.options import ModelOptions
from hlotool.tools.analyze.call_names import by_input_names
from hlotool.tools.analyze.kernels import kernel_options, read_kernel
from hlotool.tools.analyze.machine import machine_for

_LARGEST_COST = 1e30
_GivenCosts = Mapping[str, float | Mapping[str, float]]


def cost_model(module: Module, **options: Unpack[ModelOptions]) -> CostModel:
    machine, compiled_limit = machine_for(module, options)
    known = kernel_options(options)
    _check_value_names(module, known)
    contents = contents_of(module, known.values)
    return CostModel(
        machine,
        kernels=_Kernels(KernelCounter(read_kernel, known, contents)),
        contents=contents,
        known=known,
        trip_counts=_trip_counts(module, options.get("trip_counts") or {}),
        custom_calls=_custom_calls(named_custom_calls(module, options)),
        compiled_vmem_limit=compiled_limit,
        name_of=original_names(module),
    )


def _check_value_names(module: Module, known: KernelOptions) -> None:
    arguments = arguments_of(module) if known.values else []
    others = [name for name in known.values if not numbers_named(arguments, name)]
    calls = KernelCounter(read_kernel, KernelOptions(), Contents()).count(module).values() if others else ()
    tables = {name for call, _ in calls if isinstance(call, Call) for name in names_taken(call)}
    tables.update("group_sizes" for _ in (module.find("ragged-dot") if others else ()))
    if unknown := [name for name in others if name not in tables]:
        raise HloError(
            f"no integer argument or kernel's table is named {unknown[0]}",
            hint=f"Its integer arguments: {integer_names(module)}. "
            f"Its kernels' tables: {', '.join(sorted(tables)[:24]) or 'none'}.",
        )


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


def named_custom_calls(module: Module, options: ModelOptions, *, as_is: bool = False) -> _GivenCosts:
    """The option, by the input's own names, which hold whatever the compiler does."""

    def report() -> Estimate:
        cost = cost_model(module, **(options | {"custom_calls": None}))
        return estimate_once_compiled(module, cost, as_is=as_is)

    return by_input_names(module, options.get("custom_calls") or {}, report)


def _custom_calls(given: _GivenCosts) -> dict[str, CustomCallCost]:
    costs = {}
    for name, cost in given.items():
        figures = dict(cost) if isinstance(cost, Mapping) else {"seconds": cost}
        if figures.keys() - {"seconds", "flops", "hbm_bytes"} or not all(
            0 <= v <= _LARGEST_COST for v in figures.values()
        ):
            raise HloError(
                f"the cost of {name} must be seconds, flops or hbm_bytes, each from 0 up: not {cost}",
                hint=f"None may be above {_LARGEST_COST:.0e}.",
            )
        costs[name] = CustomCallCost(**figures)
    return costs


class _Kernels:
    """Passes and their copies of the module reuse a kernel's count, unless its tables set it apart."""

    def __init__(self, counter: KernelCounter) -> None:
        self._counter = counter
        self._alike: dict[object, KernelWork | None] = {}
        self._latest: dict[Instruction, tuple[Call | str, KernelWork]] = {}

    def __call__(self, call: Instruction) -> KernelWork:
        if work := self._alike.get(_kernel_key(call)):
            return work
        if call not in self._latest:
            self._latest, seen = self._counter.count(call.computation.module), set(self._alike)
            for other, (_, work) in self._latest.items():
                if (key := _kernel_key(other)) not in seen and self._alike.setdefault(key, work) != work:
                    self._alike[key] = None
        return (
            self._latest[call][1]
            if call in self._latest
            else KernelWork(unmodelled="the kernel can't be found")
        )


def _kernel_key(call: Instruction) -> object:
    shapes = tuple(operand.shape for operand in call.operands)
    return call.attr("backend_config"), call.attr("metadata"), call.shape, shapes
