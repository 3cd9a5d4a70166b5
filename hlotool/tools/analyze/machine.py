"""The machine that a module runs on, from the user's options and what the dump says of itself."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from hlotool.costmodel import recorded
from hlotool.hlo import HloError, Module, opcodes, stages
from hlotool.hlo.groups import replica_groups
from hlotool.machine.chip import Chip, load_chip
from hlotool.machine.flag_text import from_hint, read_flags, to_hint
from hlotool.machine.flags import KNOWN_FLAGS, VMEM_LIMIT_FLAG, switches_of
from hlotool.machine.machine import DEFAULT_CHIP, Machine, resolve_machine, vmem_limit_bytes
from hlotool.machine.options import MachineOptions, options_of
from hlotool.units import brief_bytes

_TELLING_SHARE = 0.05
_USES_THE_HOST = (
    "The module computes on the host's CPU. That work is timed as if the TPU did it, so the step may be far "
    "longer."
)
_COMPILED_ALREADY = (
    "The module is scheduled already, so flags don't change which collectives overlap: see --collectives."
)


def machine_for(module: Module, options: MachineOptions) -> tuple[Machine, int | None]:
    """The machine, and the VMEM limit that the module was compiled under if that can be told."""
    hints = _hints(module, options.get("chip"))
    stated, used = recorded.vmem_figures(module) if module.is_scheduled else (None, 0)
    compiled_limit = stated or (vmem_limit_bytes(hints["vmem_limit"]) if "vmem_limit" in hints else None)
    named_slices = recorded.slice_count(module)
    slices = (int(hints["slices"]) if hints.get("slices", "").isdecimal() else None) or named_slices
    chosen: dict[str, Any] = {"chip": hints.get("chip"), "slices": slices, "vmem_limit": compiled_limit}
    given_flags = read_flags(options.get("flags"))
    if VMEM_LIMIT_FLAG in given_flags:
        del chosen["vmem_limit"]
    chosen |= {k: v for k, v in options.items() if v is not None and k in options_of(MachineOptions)}
    chosen["flags"] = from_hint(hints.get("flags", "")) | given_flags
    if "collectives" in hints and chosen.get("collectives", "as-compiled") == "as-compiled":
        chosen["collectives"] = hints["collectives"]
    devices = stages.device_count(module)
    machine = resolve_machine(devices, **chosen)
    for name in ("topology", "mesh"):
        # A dump folder describes a whole machine, so a hint is dropped if the module uses only a part.
        if hints.get(name) and name not in chosen:
            with suppress(HloError):
                hinted: dict[str, Any] = {**chosen, name: hints[name]}
                machine, chosen = resolve_machine(devices, **hinted), hinted

    chip, limit, mesh, notes = machine.chip, machine.vmem_limit, machine.mesh, list(machine.assumptions)
    if compiled_limit is None and 0 < used <= chip.default_vmem_limit_bytes:
        compiled_limit = chip.default_vmem_limit_bytes
    if machine.vmem_limit_is_assumed and used > limit:
        limit = min(used, chip.core_vmem_bytes)
        notes.append(f"The scoped VMEM limit is taken to be {limit >> 20} MiB, the most that a matmul uses.")
    elif machine.vmem_limit_is_assumed and module.is_scheduled and not used and module.find("convolution"):
        notes.append(f"The dump states no VMEM limit, so {brief_bytes(limit)} is assumed: use --vmem-limit.")
    if mesh is None and (mesh := infer_mesh(module, machine.slice_devices)):
        notes.append(
            f"The mesh is taken to be {','.join(map(str, mesh))}, from the replica groups: see --mesh."
        )
    if machine.slices > 1 and devices == machine.slice_devices and not named_slices:
        notes.append("The module sends nothing between slices, so each is timed alone.")
    if not module.is_scheduled and any(c.mentions('_xla_compute_type="host"') for c in module.find("call")):
        notes.append(_USES_THE_HOST)
    if module.is_scheduled and given_flags.keys() & (KNOWN_FLAGS - {VMEM_LIMIT_FLAG}):
        notes.append(_COMPILED_ALREADY)
    machine = replace(machine, vmem_limit=limit, mesh=mesh, assumptions=tuple(notes))
    if not compiled_limit or not module.is_scheduled:
        return machine, None
    return machine, min(compiled_limit, chip.core_vmem_bytes)


def _hints(module: Module, chip: str | os.PathLike[str] | Chip | None) -> dict[str, str]:
    """On another chip than the dump's own, its topology and VMEM limit no longer apply."""
    hints, given = module.hints, None if chip is None else load_chip(chip)
    flags = from_hint(hints.get("flags", ""))
    try:
        limit = switches_of(flags, given or load_chip(DEFAULT_CHIP)).vmem_limit
        flags.pop(VMEM_LIMIT_FLAG, None)
        hints = ({"vmem_limit": f"{limit >> 10}KiB"} if limit else {}) | hints | {"flags": to_hint(flags)}
        if given and hints.get("chip") not in (None, given.name, given.base):
            return {key: value for key, value in hints.items() if key in ("slices", "mesh", "flags")}
        if "chip" in hints and not given:
            load_chip(hints["chip"])
        if "vmem_limit" in hints:
            vmem_limit_bytes(hints["vmem_limit"])
    except HloError as error:  # the user typed neither, so say where they come from
        message = f"{error.message}, in the dump's `// hlotool:` comment"
        hint = f"Correct it there, or for a chip use --chip. {error.hint or ''}".strip()
        raise HloError(message, source=module.source, hint=hint) from None
    return hints


def infer_mesh(module: Module, devices: int) -> tuple[int, ...] | None:
    """The mesh of a slice whose axes are the module's replica groups, or None if they show none.

    Groups that carry little are ignored: the partitioner makes odd ones to reshard small arrays.
    """
    carried: Counter[tuple[int, int]] = Counter()
    for instruction in module.instructions():
        if opcodes.synchronous(instruction.opcode) in opcodes.COLLECTIVE and instruction.operands:
            group = next(iter(replica_groups(instruction)), ())
            if len(group) > 1 and group[-1] - group[0] == (group[1] - group[0]) * (len(group) - 1):
                size = max(instruction.shape.unpadded_bytes, instruction.operands[0].shape.unpadded_bytes)
                carried[group[1] - group[0], len(group)] += size
    cuts = {1, devices}
    for (stride, size), amount in carried.most_common():
        wanted = sorted(cuts | {min(stride, devices), min(stride * size, devices)})
        nests = stride > 0 and all(outer % inner == 0 for inner, outer in pairwise(wanted))
        if nests and amount >= _TELLING_SHARE * carried.total():
            cuts = set(wanted)
    mesh = tuple(outer // inner for inner, outer in pairwise(sorted(cuts)))[::-1]
    return mesh if len(mesh) > 1 else None
