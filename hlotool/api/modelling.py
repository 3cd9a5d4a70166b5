"""Builds the cost model for a module, from the user's options and what the dump says of itself."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

from hlotool.costmodel import recorded
from hlotool.costmodel.chip import Chip, load_chip
from hlotool.costmodel.custom_calls import CustomCallCost
from hlotool.costmodel.kernels import KernelOptions, KernelWork, kernel_works
from hlotool.costmodel.machine import Machine, resolve_machine, vmem_limit_bytes
from hlotool.costmodel.model import CostModel
from hlotool.costmodel.placement import infer_mesh
from hlotool.hlo import HloError, Instruction, Module, opcodes, stages


class MachineOptions(TypedDict, total=False):
    chip: str | os.PathLike[str] | Chip | None
    topology: str | Sequence[int] | None
    slices: int | None
    mesh: str | Sequence[int] | None
    vmem_limit: str | int | None
    collectives: str


class ModelOptions(MachineOptions, total=False):
    """The machine, and what the user knows of the program that its dump doesn't say."""

    trip_counts: Mapping[str, int] | None
    custom_calls: Mapping[str, float | Mapping[str, float]] | None
    group_imbalance: float
    attention_window: int | None


def cost_model(module: Module, **options: Unpack[ModelOptions]) -> CostModel:
    if unknown := sorted(options.keys() - ModelOptions.__optional_keys__):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    machine, compiled_limit = _machine(module, options)
    kernel_options = KernelOptions(
        group_imbalance=options.get("group_imbalance", 1.0), attention_window=options.get("attention_window")
    )
    return CostModel(
        machine,
        kernels=_Kernels(kernel_options),
        trip_counts=_trip_counts(module, options.get("trip_counts") or {}),
        custom_calls=_custom_calls(module, options.get("custom_calls") or {}),
        compiled_vmem_limit=compiled_limit,
    )


def _machine(module: Module, options: MachineOptions) -> tuple[Machine, int | None]:
    """The machine, and the VMEM limit that the module was compiled under if that can be told."""
    hints = dict(module.hints)
    chip = options.get("chip") or hints.get("chip")
    on_its_own_chip = "chip" not in hints or load_chip(chip or "").name == hints["chip"]
    if not on_its_own_chip:
        hints = {key: value for key, value in hints.items() if key in ("slices", "mesh")}
    stated, used = recorded.vmem_figures(module) if module.is_scheduled else (None, 0)
    compiled_limit = stated or (vmem_limit_bytes(hints["vmem_limit"]) if "vmem_limit" in hints else None)
    devices = stages.device_count(module)
    hinted_slices = int(hints["slices"]) if hints.get("slices", "").isdecimal() else None
    slices = options.get("slices")
    chosen = MachineOptions(
        chip=chip,
        topology=options.get("topology"),
        slices=(hinted_slices or recorded.slice_count(module)) if slices is None else slices,
        mesh=options.get("mesh"),
        vmem_limit=compiled_limit if options.get("vmem_limit") is None else options.get("vmem_limit"),
        collectives=options.get("collectives") or "as-compiled",
    )
    machine = resolve_machine(devices, **chosen)
    # A dump folder describes the whole machine, of which the module may use only a part.
    for hint in (MachineOptions(topology=hints.get("topology")), MachineOptions(mesh=hints.get("mesh"))):
        if all(value and not chosen.get(key) for key, value in hint.items()):
            try:
                machine, chosen = resolve_machine(devices, **(chosen | hint)), chosen | hint
            except HloError:
                continue
    notes = list(machine.assumptions)
    if chosen["vmem_limit"] is None and used > machine.vmem_limit:
        machine = replace(machine, vmem_limit=min(used, machine.chip.core_vmem_bytes))
    elif chosen["vmem_limit"] is None and module.is_scheduled and not used and module.find("fusion"):
        notes.append(
            f"The dump doesn't record its scoped VMEM limit, so the default of {machine.vmem_limit >> 20} MiB "
            "is assumed: use --vmem-limit."
        )
    if compiled_limit is None and 0 < used <= machine.chip.default_vmem_limit_bytes:
        compiled_limit = machine.chip.default_vmem_limit_bytes
    if machine.mesh is None and (mesh := infer_mesh(module, machine.slice_devices)):
        machine = replace(machine, mesh=mesh)
        notes.append(
            f"The mesh is taken to be {','.join(map(str, mesh))}, from the replica groups: see --mesh."
        )
    if machine.slices > 1 and devices == machine.slice_devices and not recorded.slice_count(module):
        notes.append("The module sends nothing between slices, so each is timed as if it ran alone.")
    return replace(machine, assumptions=tuple(notes)), compiled_limit and min(
        compiled_limit, machine.chip.core_vmem_bytes
    )


def _trip_counts(module: Module, given: Mapping[str, int]) -> dict[str, int]:
    counts = {name.lstrip("%"): count for name, count in given.items()}
    loops = [loop.name for loop in module.find("while")] if counts else []
    for name, count in counts.items():
        if name not in loops:
            raise HloError(
                f"there is no loop named {name}", hint=f"Its loops: {', '.join(loops[:12]) or 'none'}."
            )
        if not isinstance(count, int) or not 0 <= count < 1 << 63:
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
            0 <= v < math.inf for v in figures.values()
        ):
            raise HloError(
                f"the cost of {name} must be seconds, flops or hbm_bytes, each from 0 up: not {cost}"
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
            from hlotool.xla.kernels import read_kernel  # loads jaxlib

            works = kernel_works(call.computation.module, read_kernel, options=self._options)
            for other, work in works.items():
                self._counted.setdefault(_kernel_key(other), work)
        return self._counted.get(_kernel_key(call)) or KernelWork(unmodelled="the kernel can't be found")


def _kernel_key(call: Instruction) -> object:
    shapes = tuple(operand.shape for operand in call.operands)
    return call.attr("backend_config"), call.attr("metadata"), call.shape, shapes
