"""The machine that is modelled: chips, how they are wired, and how the compiler is set."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

from hlotool.hlo.errors import HloError
from hlotool.hlo.limits import MAX_DEVICES
from hlotool.machine.chip import Chip, chip_names, load_chip, slice_named
from hlotool.machine.flag_text import read_flags
from hlotool.machine.flags import Switches, remarks, switches_of
from hlotool.machine.options import COLLECTIVE_MODES, MachineOptions, takes
from hlotool.machine.slices import default_topology, slice_remarks
from hlotool.machine.slices import topology_text as topology_text
from hlotool.units import brief_bytes, read_bytes

DEFAULT_CHIP = "7x"
_SMALLEST_VMEM_LIMIT = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Machine:
    chip: Chip
    topology: tuple[int, ...]
    """The chips of one slice along each axis."""
    slices: int
    devices: int
    """Those that the program runs on, over all slices."""
    devices_per_chip: int
    mesh: tuple[int, ...] | None
    vmem_limit: int
    collectives: str
    flags: tuple[tuple[str, str], ...] = ()
    """The compiler's, by name. `switches` says what they mean."""
    chip_is_assumed: bool = False
    vmem_limit_is_assumed: bool = False
    assumptions: tuple[str, ...] = ()

    @property
    def slice_devices(self) -> int:
        return self.devices // self.slices

    @property
    def chips(self) -> int:
        """Those that the program runs on, over all slices."""
        return -(-self.slice_devices // self.devices_per_chip) * self.slices

    @cached_property
    def compute_cores(self) -> int:
        """The TensorCores of one device that compute."""
        cores = self.chip.cores // self.devices_per_chip
        return cores - 1 if self.collectives == "coprocessor" else cores

    @property
    def sparsecores(self) -> int:
        return self.chip.sparsecores // self.devices_per_chip

    @property
    def peak_flops(self) -> float:
        """One device's published bf16 rate."""
        return self.chip.peak_bf16_flops / self.devices_per_chip

    @property
    def hbm_bytes(self) -> int:
        return self.chip.hbm_bytes // self.devices_per_chip

    @property
    def usable_hbm_bytes(self) -> int:
        """What the runtime's reserve leaves to a program on one device."""
        return self.hbm_bytes - self.chip.reserved_hbm_bytes // self.devices_per_chip

    @cached_property
    def hbm_rate(self) -> float:
        """The bytes a second that one device really moves."""
        return self.chip.hbm_bandwidth * self.chip.hbm_efficiency / self.devices_per_chip

    @property
    def spare_vmem_bytes(self) -> int:
        """What the scoped limit leaves for values that live across ops, such as prefetched weights."""
        return self.chip.core_vmem_bytes - self.vmem_limit

    @cached_property
    def switches(self) -> Switches:
        return switches_of(dict(self.flags), self.chip)

    @property
    def driver(self) -> str:
        """Who drives the asynchronous collectives that no flag speaks of."""
        return self.chip.default_driver if self.collectives == "as-compiled" else self.collectives

    def driver_of(self, kind: str) -> str:
        """Who drives an asynchronous collective of this kind that doesn't name its own driver."""
        if self.collectives == "as-compiled":
            return self.switches.drivers.get(kind, self.driver)
        return self.collectives

    def overlaps(self, kind: str) -> bool:
        """Whether XLA would run this kind of collective beside compute."""
        if self.collectives == "as-compiled":
            return kind in self.switches.drivers
        return self.collectives != "blocking"

    def offloads(self, kind: str) -> bool:
        return self.overlaps(kind) and self.driver_of(kind) == "sparsecore"

    def __str__(self) -> str:
        slices = f"{self.slices} slices of " if self.slices > 1 else ""
        return f"{slices}{self.chip.name} {topology_text(self.topology)}"


@takes(MachineOptions)
def resolve_machine(devices: int | None, **options: Unpack[MachineOptions]) -> Machine:
    """The machine for a module of `devices` devices, filling in and noting what isn't given.

    `devices` counts one slice, as in a compiled multi-slice module, unless only all slices
    together fit the topology. With None, the machine is the whole topology.
    """
    chip, topology, slices = options.get("chip"), given_topology(options), options.get("slices")
    mesh, vmem_limit = options.get("mesh"), options.get("vmem_limit")
    collectives, flags = options.get("collectives") or "as-compiled", read_flags(options.get("flags"))
    spec = load_chip(DEFAULT_CHIP if chip is None else chip)
    if slices is not None and (not isinstance(slices, int) or slices < 1):
        raise HloError(f"the number of slices must be at least 1, not {slices!r}")
    per_chip = 1 if spec.megacore else spec.cores
    notes = []
    if topology is None:
        slice_devices, slices = _fit_to_pods(devices or 1, slices, spec.pod_chips * per_chip)
        shape = default_topology(-(-slice_devices // per_chip), spec.torus_dimensions)
    else:
        shape, slices = _topology(topology, spec), slices or 1
        slice_devices, per_chip = _fit_to_topology(devices, spec, shape, slices)
    count = f"{slices} slices of " if slices > 1 else ""
    if chip is None:
        notes.append(
            f"Nothing names the chip, so {count}{spec.name} {topology_text(shape)} is assumed: use --chip."
        )
    elif topology is None and max(slice_devices, devices or 1) > per_chip:
        notes.append(f"No topology was given, so {count}{topology_text(shape)} is assumed.")
    if slice_devices * slices > MAX_DEVICES:
        raise HloError(f"{slices} slices are more than the {MAX_DEVICES:,} devices that can be modelled")
    _check_collectives(collectives, spec, per_chip)
    notes += slice_remarks(shape, spec) + remarks(flags, spec)
    if vmem_limit is None and (flagged := switches_of(flags, spec).vmem_limit) is not None:
        vmem_limit = f"{flagged >> 10}KiB"
    limit = spec.default_vmem_limit_bytes if vmem_limit is None else vmem_limit_bytes(vmem_limit)
    if limit > spec.core_vmem_bytes:
        notes.append(
            f"A scoped VMEM limit of {brief_bytes(limit)} is more than {spec.name} has, "
            f"so it is clamped to {brief_bytes(spec.core_vmem_bytes)}."
        )
    return Machine(
        chip=spec,
        topology=shape,
        slices=slices,
        devices=slice_devices * slices,
        devices_per_chip=per_chip,
        mesh=None if mesh is None else _mesh(mesh, slice_devices, slices),
        vmem_limit=min(limit, spec.core_vmem_bytes),
        collectives=collectives,
        flags=tuple(flags.items()),
        chip_is_assumed=chip is None,
        vmem_limit_is_assumed=vmem_limit is None,
        assumptions=tuple(notes),
    )


def given_topology(options: Mapping[str, Any]) -> str | Sequence[int] | None:
    """The option, or else the slice in a name such as v6e-256."""
    topology: str | Sequence[int] | None = options.get("topology")
    if (named := slice_named(options.get("chip"))) is None:
        return topology
    chips = math.prod(_sizes(named, "topology", "4x4x4"))
    if topology is not None and math.prod(sides := _sizes(topology, "topology", "4x4x4")) != chips:
        raise HloError(
            f"{options['chip']} has {chips} chips, but the topology has {math.prod(sides)}",
            hint="Leave out the topology, or the number after the chip's name.",
        )
    return topology or named


def vmem_limit_bytes(limit: str | int) -> int:
    with suppress(ValueError):
        size = read_bytes(limit) if isinstance(limit, str) else limit
        if _SMALLEST_VMEM_LIMIT <= size < 2**63:
            return int(size)
    raise HloError(
        f"{limit!r} is not a VMEM limit", hint="Give 256KiB or more, with its unit: 64MiB or 96MB."
    )


def _sizes(value: str | Sequence[int], what: str, example: str) -> tuple[int, ...]:
    is_listed = isinstance(value, Iterable) and not isinstance(value, str)
    parts = map(str, value) if is_listed else re.split(r"\s*[xX,*\u00d7]\s*", str(value).strip(" ()[],"))
    sizes = tuple(int(part) if re.fullmatch(r"[0-9]{1,9}", part) else 0 for part in parts)
    if not sizes or not all(sizes):
        raise HloError(f"{value!r} is not a {what}", hint=f"Give whole numbers from 1 up, as in {example}.")
    return sizes


def _topology(topology: str | Sequence[int], chip: Chip) -> tuple[int, ...]:
    sides, rank = _sizes(topology, "topology", "4x4x4"), chip.torus_dimensions
    if len(sides) == 1:  # a count of chips
        sides = default_topology(sides[0], rank)
    if math.prod(sides[rank:]) > 1:
        example = topology_text(default_topology(min(math.prod(sides), chip.pod_chips), rank))
        raise HloError(
            f"{chip.name} is wired in {rank} dimensions, so it has no topology {topology_text(sides)}",
            hint=f"Try --topology {example}, or another --chip.",
        )
    if math.prod(sides) > chip.pod_chips:
        raise HloError(
            f"{topology_text(sides)} is more than the {chip.pod_chips} chips of a {chip.name} pod",
            hint="Give the topology of one slice, and their number with --slices.",
        )
    return (*sides, *[1] * rank)[:rank]


def _fit_to_pods(devices: int, slices: int | None, pod_devices: int) -> tuple[int, int]:
    if devices <= pod_devices:
        return devices, slices or 1
    slices = slices or next(n for n in range(-(-devices // pod_devices), devices + 1) if devices % n == 0)
    if devices % slices or devices // slices > pod_devices:
        raise HloError(
            f"the module's {devices} devices don't divide into {slices} slices of at most {pod_devices}",
            hint="Give more --slices, or another --chip.",
        )
    return devices // slices, slices


def _fit_to_topology(devices: int | None, chip: Chip, shape: tuple[int, ...], slices: int) -> tuple[int, int]:
    """The devices in a slice and in a chip."""
    chips, usual = math.prod(shape), 1 if chip.megacore else chip.cores
    if devices is None or devices == 1:
        return devices or chips * usual, usual
    for per_chip in (usual, chip.cores):
        if devices in (chips * per_chip, chips * per_chip * slices):
            return chips * per_chip, per_chip
    fitting = topology_text(default_topology(-(-devices // usual), chip.torus_dimensions))
    if devices == chips * usual - 1 and usual > 1:
        return devices, usual  # an odd count leaves half a chip idle
    remedy = f"--slices {devices // (chips * usual)}" if devices > chip.pod_chips * usual else ""
    raise HloError(
        f"the module is for {devices} devices, but {chip.name} {topology_text(shape)} has {chips * usual}"
        + (f" ({usual} to a chip)" if usual > 1 else ""),
        hint=f"Use {remedy or f'--topology {fitting}'}, or leave the topology out.",
    )


def _mesh(mesh: str | Sequence[int], slice_devices: int, slices: int) -> tuple[int, ...]:
    """The mesh of one slice. Slices are its outermost factor."""
    sizes = _sizes(mesh, "mesh shape", "2,64")
    if math.prod(sizes) == slice_devices:
        return sizes
    if math.prod(sizes) != slice_devices * slices:
        raise HloError(
            f"a mesh of {','.join(map(str, sizes))} has {math.prod(sizes)} devices, "
            f"but the module is for {slice_devices * slices}",
            hint="Give the shape that the program passes to jax.make_mesh.",
        )
    within = []
    for size in sizes:
        across = math.gcd(size, slices)
        within.append(size // across)
        slices //= across
    return tuple(within)


def _check_collectives(mode: str, chip: Chip, devices_per_chip: int) -> None:
    if mode not in COLLECTIVE_MODES:
        raise HloError(
            f"{mode!r} is not a way to drive collectives", hint=f"Use {', '.join(COLLECTIVE_MODES)}."
        )
    if mode == "sparsecore" and not (chip.sparsecore_collectives and chip.sparsecores >= devices_per_chip):
        lack = "SparseCores can't drive collectives" if chip.sparsecores else "chips have no SparseCores"
        able = chip_names(lambda known: known.sparsecore_collectives)
        raise HloError(f"{chip.name} {lack}", hint=f"Use --collectives fused, or one of {able}.")
    if mode == "coprocessor" and chip.cores // devices_per_chip < 2:
        raise HloError(
            f"a co-processor needs a megacore device, and here each {chip.name} device has one TensorCore",
            hint=f"Use another --collectives, or one device a chip on {chip_names(lambda c: c.megacore)}.",
        )
