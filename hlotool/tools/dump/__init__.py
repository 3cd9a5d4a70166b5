"""HLO from a JAX function or script, for any chip and topology, with no TPU and no model in memory."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from hlotool.hlo.errors import HloError
from hlotool.hlo.integer_text import values_hint
from hlotool.machine.chip import load_chip
from hlotool.machine.flag_text import read_flags, to_hint
from hlotool.machine.flags import VMEM_LIMIT_FLAG, flags_for_collectives
from hlotool.machine.machine import Machine, given_topology, resolve_machine
from hlotool.machine.options import MachineOptions, takes
from hlotool.tools.dump.values import deciding_values
from hlotool.xla import stages
from hlotool.xla.environment import require_libtpu
from hlotool.xla.program import Program
from hlotool.xla.script.capture import Capture, Script, capture, find_script, requested_devices
from hlotool.xla.target import Target

STAGES = ("lowered", "partitioned", "compiled")
PARTITIONERS = ("cpu", "tpu")
_DEFAULT_DEVICES = 8


@takes(MachineOptions)
def dump(
    function: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    stage: str = "partitioned",
    partitioner: str = "cpu",
    compiler_options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    **options: Unpack[MachineOptions],
) -> str:
    """The HLO text of `function(*args, **kwargs)` on a TPU. The function is traced, never run.

    It may be jitted already. The arguments may be arrays or `jax.ShapeDtypeStruct`s, and their shardings
    may be over a `jax.sharding.AbstractMesh` of any size. `timeout` limits the compiler, in seconds.
    """
    job = _Job(stage, partitioner, dict(options), dict(compiler_options or {}), timeout, _ignore)
    from hlotool.xla.lowering import lower_function  # imports JAX

    program = lower_function(function, args, kwargs or {}, target_of(job.any_machine()))
    return job.text(program, job.machine(program.devices))


@takes(MachineOptions)
def dump_script(
    script: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    as_module: bool = False,
    module: str | int | None = None,
    stage: str = "partitioned",
    partitioner: str = "cpu",
    compiler_options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    log: Callable[[str], None] | None = None,
    **options: Unpack[MachineOptions],
) -> str:
    """The HLO text of the largest computation that `python SCRIPT ARGS...` would jit on a TPU slice.

    `module` names or numbers another. With `as_module`, `script` is a module's name, as for `python -m`.
    `log` gets the script's output, notes and progress, a line at a time, in place of standard error.
    `timeout` limits the script and the compiler, each in seconds.
    """
    log = log or _to_stderr
    job = _Job(stage, partitioner, dict(options), dict(compiler_options or {}), timeout, log)
    found = find_script(script, as_module=as_module)
    machine = job.machine(_devices_for(found, options.get("mesh"), options.get("slices")))
    choice = None if module is None else str(module)
    for may_restart in (True, False):
        target = target_of(machine)
        log(f"Running {found} on a stand-in for {target}")
        for assumption in machine.assumptions:
            log(f"note: {assumption}")
        captured = capture(
            found, args, target, choice=choice, on_output=log, timeout=timeout, may_restart=may_restart
        )
        if isinstance(captured, Capture):
            break
        log(f"note: The script asks for {captured}, so it starts again.")
        job = replace(job, machine_options=_filled(job.machine_options, captured))
        machine = job.machine(captured.devices)
        if captured.devices == machine.chips * machine.chip.cores:  # a device for each core, megacore or not
            machine = resolve_machine(captured.devices, **job.machine_options)
    assert isinstance(captured, Capture)
    for note in captured.notes:
        log(f"note: {note}")
    return job.text(captured.program, machine)


def program_text(
    program: Program, stage: str, machine: Mapping[str, Any], partitioner: str, partition: Callable[..., str]
) -> str:
    """The dump of a program that is lowered already. `partition` stands in for `stages.partitioned_text`."""
    job = _Job(stage, partitioner, dict(machine), {}, None, _ignore, partition)
    return job.text(program, job.machine(program.devices))


@dataclass(frozen=True)
class _Job:
    stage: str
    partitioner: str
    machine_options: dict[str, Any]
    compiler_options: dict[str, Any]
    timeout: float | None
    log: Callable[[str], None]
    partition: Callable[..., str] = stages.partitioned_text

    def __post_init__(self) -> None:
        for name, known in (("stage", STAGES), ("partitioner", PARTITIONERS)):
            if getattr(self, name) not in known:
                raise HloError(
                    f"unknown {name} {getattr(self, name)!r}", hint=f"Give one of {', '.join(known)}."
                )
        if self.needs_libtpu:
            require_libtpu("the compiled stage" if self.stage == "compiled" else "the TPU's partitioner")

    @property
    def needs_libtpu(self) -> bool:
        return self.stage == "compiled" or (self.stage, self.partitioner) == ("partitioned", "tpu")

    def any_machine(self) -> Machine:
        """A machine with the right chip, for before the number of devices is known."""
        options: dict[str, Any] = self.machine_options | {"mesh": None}
        return resolve_machine(None, **options)

    def machine(self, devices: int) -> Machine:
        """The topology that was asked for, or else one that has `devices` over all slices."""
        slices = self.any_machine().slices
        per_slice = None if given_topology(self.machine_options) else math.ceil(devices / slices)
        return resolve_machine(per_slice, **self.machine_options)

    def text(self, program: Program, machine: Machine) -> str:
        machine = self._fit(program, machine)
        tpu = target_of(machine)
        options = self._flags(machine) | self.compiler_options
        if self.stage == "lowered":
            text = stages.lowered_text(program, timeout=self.timeout)
        elif self.stage == "partitioned":
            self.log(
                f"Partitioning {program.name} with the {self.partitioner.upper()} compiler's partitioner"
            )
            text = self.partition(
                program, options, tpu=tpu if self.needs_libtpu else None, timeout=self.timeout
            )
        else:
            self.log(f"Compiling {program.name} for {tpu}")
            text = stages.compiled_text(program, options, tpu=tpu, timeout=self.timeout)
        header, _, body = text.partition("\n")
        comment = self._comment(program, machine, options)
        if names := deciding_values(text, program.values):
            self.log(f"note: Work depends on {', '.join(names.values())}, so the dump records the values.")
            comment += f" values={values_hint({number: program.values[number] for number in names})}"
        return f"{header}\n{comment}\n{body}"

    def _fit(self, program: Program, machine: Machine) -> Machine:
        """A program may leave devices idle, but can't have more than there are."""
        if program.devices > machine.devices:
            # Either it has a device for each core, or this refuses it.
            return resolve_machine(program.devices, **self.machine_options)
        if program.devices < machine.devices:
            self.log(f"note: {program.name} uses {program.devices} of the {machine.devices} devices.")
        return machine

    def _flags(self, machine: Machine) -> dict[str, Any]:
        if machine.collectives == "coprocessor":
            self.log("note: No compiler flag asks for coprocessor collectives. Give that option to analyze.")
        return compiler_flags(machine)

    def _comment(self, program: Program, machine: Machine, options: dict[str, Any]) -> str:
        """Tells `analyze` what the text itself doesn't. XLA skips comments."""
        # An assumed chip is left for `analyze` to assume, and to say so, unless the text depends on it.
        chip_matters = self.needs_libtpu or not machine.chip_is_assumed
        facts: dict[str, Any] = {"chip": machine.chip.name} if chip_matters else {}
        if program.devices == machine.devices and (chip_matters or self.machine_options.get("topology")):
            facts["topology"] = "x".join(map(str, machine.topology))
            facts["slices"] = machine.slices
        if program.mesh:
            facts["mesh"] = ",".join(map(str, program.mesh))
        flags = read_flags(program.tpu_flags() | options)
        if (limit := flags.pop(VMEM_LIMIT_FLAG, "")).isdecimal():
            facts["vmem_limit"] = f"{limit}KiB"
        if self.stage != "lowered":
            facts["partitioner"] = "tpu" if self.needs_libtpu else "cpu"
        facts["flags"] = to_hint(flags)
        words = (f"{key}={value}" for key, value in facts.items() if len(str(value).split()) == 1)
        return f"// hlotool: {' '.join(words)}"


def _devices_for(script: Script, mesh: str | Sequence[int] | None, slices: int | None) -> int:
    """How many devices a script gets when no topology says."""
    sizes = [size.strip() for size in mesh.split(",")] if isinstance(mesh, str) else []
    if sizes and all(size.isdecimal() for size in sizes):
        return math.prod(map(int, sizes))
    return requested_devices(script) or _DEFAULT_DEVICES * (slices or 1)


def _filled(options: Mapping[str, Any], asked: Target) -> dict[str, Any]:
    """What the user left unsaid is as the script asks."""
    filled: dict[str, Any] = {"chip": asked.chip, "slices": asked.slices} | {
        k: v for k, v in options.items() if v is not None
    }
    if not given_topology(options) and load_chip(filled["chip"]).device_kinds[0] == asked.device_kind:
        filled["topology"] = asked.topology
    return filled


def compiler_flags(machine: Machine) -> dict[str, Any]:
    """Those that set the TPU compiler as the machine's options ask."""
    flags: dict[str, Any] = flags_for_collectives(machine.collectives, machine.chip) | dict(machine.flags)
    if not machine.vmem_limit_is_assumed:
        flags[VMEM_LIMIT_FLAG] = machine.vmem_limit // 1024
    return flags


def target_of(machine: Machine) -> Target:
    return Target(machine.chip, tuple(machine.topology), machine.slices, machine.devices)


def _ignore(line: str) -> None:
    """The function form is silent."""


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr)
