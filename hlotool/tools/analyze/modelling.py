"""Builds the cost model for a module, from the user's options and what the dump says of itself."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar, Unpack

from hlotool.compiler.names import original_names
from hlotool.costmodel import recorded
from hlotool.costmodel.custom_calls import CustomCallCost
from hlotool.costmodel.kernels import KernelOptions, KernelWork, is_kernel, kernel_works
from hlotool.costmodel.model import CostModel
from hlotool.hlo import HloError, Instruction, Module, opcodes, stages
from hlotool.hlo.limits import MAX_TRIPS
from hlotool.machine.chip import Chip, load_chip
from hlotool.machine.machine import Machine, resolve_machine, vmem_limit_bytes
from hlotool.machine.options import MachineOptions, ModelOptions, options_of
from hlotool.machine.placement import infer_mesh

_Value = TypeVar("_Value")
_LARGEST_COST = 1e30
_USES_THE_HOST = (
    "The module computes on the host's CPU. That work is timed as if the TPU did it, so the step may be far "
    "longer."
)
_RAGGED_DOT = (
    "A ragged_dot is taken to multiply each row with one group. The compiler often multiplies it with all of "
    "them: analyze a compiled dump."
)


def cost_model(module: Module, **options: Unpack[ModelOptions]) -> CostModel:
    machine, compiled_limit = _machine(module, options)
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


def _machine(module: Module, options: MachineOptions) -> tuple[Machine, int | None]:
    """The machine, and the VMEM limit that the module was compiled under if that can be told."""
    hints = _hints(module, options.get("chip"))
    _check_hints(module, hints, options)
    stated, used = recorded.vmem_figures(module) if module.is_scheduled else (None, 0)
    compiled_limit = stated or (vmem_limit_bytes(hints["vmem_limit"]) if "vmem_limit" in hints else None)
    hinted_slices = (int(hints["slices"]) or None) if hints.get("slices", "").isdecimal() else None
    named_slices = recorded.slice_count(module)
    chosen: Any = {name: options.get(name) for name in options_of(MachineOptions)}
    chosen["chip"] = _first(chosen["chip"], hints.get("chip"))
    chosen["slices"] = _first(chosen["slices"], hinted_slices, named_slices)
    chosen["vmem_limit"] = _first(chosen["vmem_limit"], compiled_limit)
    devices = stages.device_count(module)
    machine = _resolve(devices, chosen, hints)
    chip = machine.chip
    if compiled_limit is None and 0 < used <= chip.default_vmem_limit_bytes:
        compiled_limit = chip.default_vmem_limit_bytes
    if chosen["vmem_limit"] is None and used > machine.vmem_limit:
        limit = min(used, chip.core_vmem_bytes)
        note = f"The scoped VMEM limit is taken to be {limit >> 20} MiB, the most that a matmul uses."
        machine = _assuming(replace(machine, vmem_limit=limit), note)
    elif chosen["vmem_limit"] is None and module.is_scheduled and not used and module.find("convolution"):
        limit = machine.vmem_limit >> 20
        machine = _assuming(
            machine, f"The dump states no VMEM limit, so {limit} MiB is assumed: use --vmem-limit."
        )
    if machine.mesh is None and (mesh := infer_mesh(module, machine.slice_devices)):
        note = f"The mesh is taken to be {','.join(map(str, mesh))}, from the replica groups: see --mesh."
        machine = _assuming(replace(machine, mesh=mesh), note)
    if machine.slices > 1 and devices == machine.slice_devices and not named_slices:
        machine = _assuming(machine, "The module sends nothing between slices, so each is timed alone.")
    if not module.is_scheduled and _computes_on_the_host(module):
        machine = _assuming(machine, _USES_THE_HOST)
    if not module.is_scheduled and module.find("ragged-dot"):
        machine = _assuming(machine, _RAGGED_DOT)
    return machine, compiled_limit and min(compiled_limit, chip.core_vmem_bytes)


def _computes_on_the_host(module: Module) -> bool:
    return any(call.mentions('_xla_compute_type="host"') for call in module.find("call"))


def _hints(module: Module, chip: str | os.PathLike[str] | Chip | None) -> dict[str, str]:
    """On another chip than the dump's own, its topology and VMEM limit no longer apply."""
    given = None if chip is None else load_chip(chip)
    if given is None or module.hints.get("chip") in (None, given.name, given.base):
        return module.hints
    return {key: value for key, value in module.hints.items() if key in ("slices", "mesh")}


def _check_hints(module: Module, hints: Mapping[str, str], options: MachineOptions) -> None:
    """The user typed none of these, so an error must say where they come from."""
    try:
        if "chip" in hints and options.get("chip") is None:
            load_chip(hints["chip"])
        if "vmem_limit" in hints:
            vmem_limit_bytes(hints["vmem_limit"])
    except HloError as error:
        message = f"{error.message}, in the dump's `// hlotool:` comment"
        hint = f"Correct it there, or for a chip use --chip. {error.hint or ''}".strip()
        raise HloError(message, source=module.source, hint=hint) from None


def _resolve(devices: int, chosen: MachineOptions, hints: Mapping[str, str]) -> Machine:
    """A dump folder describes a whole machine, so a hint is dropped if the module uses only a part."""
    machine = resolve_machine(devices, **chosen)
    for hint in (MachineOptions(topology=hints.get("topology")), MachineOptions(mesh=hints.get("mesh"))):
        if all(value and chosen.get(key) is None for key, value in hint.items()):
            with suppress(HloError):
                machine = resolve_machine(devices, **(chosen | hint))
                chosen = chosen | hint
    return machine


def _first(*values: _Value | None) -> _Value | None:
    return next((value for value in values if value is not None), None)


def _assuming(machine: Machine, sentence: str) -> Machine:
    return replace(machine, assumptions=(*machine.assumptions, sentence))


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


def _custom_calls(
    module: Module, given: Mapping[str, float | Mapping[str, float]]
) -> dict[str, CustomCallCost]:
    calls = (
        [i for i in module.instructions() if opcodes.synchronous(i.opcode) == "custom-call"] if given else []
    )
    targets = dict.fromkeys(call.string("custom_call_target") for call in calls)
    names = {name for call in calls for name in (call.name, call.name.rstrip("0123456789").rstrip("."))}
    costs = {}
    for name, cost in given.items():
        if name.lstrip("%") not in names and name not in targets:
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
