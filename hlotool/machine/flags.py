"""The TPU compiler's flags: one table of what each switches, read for the model and for its advice.

Defaults are those in the flag file of a compile with libtpu 0.0.42.1. Where that says `auto`, they are the
chip's: `default_driver` and `asynchronous_by_default`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.chip import Chip
from hlotool.machine.flag_text import command_line, read_flags

VMEM_LIMIT_FLAG = "xla_tpu_scoped_vmem_limit_kib"


@dataclass(frozen=True, kw_only=True)
class Switches:
    """What the compiler is set to do."""

    drivers: Mapping[str, str]
    """For each kind of collective that runs beside compute, who drives it. The other kinds block."""
    not_offloaded: frozenset[tuple[str, int]] = frozenset()
    """Offloaded kinds that block all the same, each with the number of torus axes over which it does."""
    vmem_limit: int | None = None
    offloads_gathers: bool = False
    """Whether SparseCores do the `gather` op."""
    unsafe_rng: bool = False
    """Whether each device draws only its own shard of `rng-bit-generator`."""
    windowed_einsum_bytes: int | None = None
    """The least size for a windowed einsum. None is the compiler's own, which it doesn't publish."""
    windows_all_gathers: bool = True
    windows_reduce_scatters: bool = True
    scheduler_memory_share: float = 0.95
    rematerialization_memory_share: float = 0.95
    combined_bytes: int = 120 << 20
    combined_count: int = 256


def _truth(text: str) -> bool:
    if text in ("true", "t", "yes", "y", "1", "enabled"):
        return True
    if text in ("false", "f", "no", "n", "0", "disabled"):
        return False
    raise ValueError("true or false")


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise ValueError("a whole number")
    return int(text)


# Each flag's field of `Switches`, and how its value is read.
_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    VMEM_LIMIT_FLAG: ("vmem_limit", lambda text: _number(text) << 10),
    "xla_tpu_enable_offloading_gather_to_sparsecore": ("offloads_gathers", _truth),
    "xla_tpu_spmd_rng_bit_generator_unsafe": ("unsafe_rng", _truth),
    "xla_jf_spmd_threshold_for_windowed_einsum_mib": ("windowed_einsum_bytes", lambda t: _number(t) << 20),
    "xla_tpu_enable_windowed_einsum_for_all_gather": ("windows_all_gathers", _truth),
    "xla_tpu_enable_windowed_einsum_for_reduce_scatter": ("windows_reduce_scatters", _truth),
    "xla_tpu_scheduler_percent_shared_memory_limit": ("scheduler_memory_share", lambda t: _number(t) / 100),
    "xla_jf_rematerialization_percent_shared_memory_limit": (
        "rematerialization_memory_share",
        lambda text: _number(text) / 100,
    ),
    "xla_jf_crs_combiner_threshold_in_bytes": ("combined_bytes", _number),
    "xla_jf_crs_combiner_threshold_count": ("combined_count", _number),
}

_FUSION = "xla_tpu_enable_async_collective_fusion"
_OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload"
# What lets each kind run beside compute: it needs them all. Only what is asynchronous can be fused.
_BY_DRIVER: dict[str, dict[str, tuple[str, ...]]] = {
    "sparsecore": {
        "all-gather": (f"{_OFFLOAD}_all_gather",),
        "reduce-scatter": (f"{_OFFLOAD}_reduce_scatter",),
        "all-reduce": (f"{_OFFLOAD}_all_reduce",),
    },
    "fused": {
        "all-gather": (f"{_FUSION}_fuse_all_gather", "xla_enable_async_all_gather"),
        "reduce-scatter": (f"{_FUSION}_fuse_reduce_scatter", "xla_enable_async_reduce_scatter_fusion"),
        "all-reduce": (f"{_FUSION}_fuse_all_reduce", "xla_enable_async_all_reduce"),
    },
}
_FOR_ANY_DRIVER = {
    "all-to-all": "xla_tpu_enable_async_all_to_all",
    "ragged-all-to-all": "xla_tpu_enable_async_ragged_all_to_all",
    "collective-permute": "xla_enable_async_collective_permute",
}
# On unless they are turned off, on every chip.
_ON_BY_DEFAULT = (_FUSION, f"{_FUSION}_fuse_all_gather")

# These widen an offload from one axis of the torus to several, on the chips that don't offload by default.
_MORE_AXES: dict[str, dict[str, tuple[int, ...]]] = {
    "all-gather": {f"{_OFFLOAD}_2d_all_gather": (2,), f"{_OFFLOAD}_3d_all_gather": (3,)},
    "reduce-scatter": {f"{_OFFLOAD}_nd_reduce_scatter": (2, 3)},
}
# Companions are advised with a flag, and switch nothing in the model.
# MaxText sets these with every offload, on the chips that don't offload by default.
_OFFLOAD_COMPANIONS = {
    "xla_tpu_use_tc_device_shape_on_sc": True,
    "xla_sc_disable_megacore_partitioning": True,
    "xla_sc_enable_instruction_fusion": False,
    "xla_sc_disjoint_spmem": False,
}
_FUSION_COMPANION = f"{_FUSION}_multiple_steps"

_ON_COLLECTIVES = {
    _FUSION,
    *_FOR_ANY_DRIVER.values(),
    *(name for names in _MORE_AXES.values() for name in names),
    *(name for kinds in _BY_DRIVER.values() for names in kinds.values() for name in names),
}
KNOWN_FLAGS = frozenset({*_SETTINGS, *_ON_COLLECTIVES, *_OFFLOAD_COMPANIONS, _FUSION_COMPANION})


def _is_auto(value: str) -> bool:
    """Whether the value leaves the choice to the compiler."""
    return value.lower() in ("auto", "-1")


def switches_of(flags: Mapping[str, str], chip: Chip) -> Switches:
    settings, on = {}, {}
    for name, value in flags.items():
        try:
            if name in _SETTINGS and not _is_auto(value):
                field, read = _SETTINGS[name]
                settings[field] = read(value.lower())
            elif name in _ON_COLLECTIVES and not _is_auto(value):
                on[name] = _truth(value.lower())
        except ValueError as wanted:
            raise HloError(f"the flag {name} takes {wanted}, not {value[:200]!r}") from None
    settings.setdefault("offloads_gathers", chip.default_driver == "sparsecore")
    if not chip.sparsecores:
        settings.pop("offloads_gathers", None)
    on = _defaults(chip) | on
    return Switches(drivers=_drivers(on, chip), not_offloaded=_not_offloaded(on, chip), **settings)


def changes_a_default(name: str, value: str, chip: Chip) -> bool:
    """For a list of every flag, as in a dump folder. One that is unknown or can't be read doesn't."""
    with suppress(ValueError):
        if name in _SETTINGS:
            field, read = _SETTINGS[name]
            return bool(read(value.lower()) != getattr(switches_of({}, chip), field))
        if name in _ON_COLLECTIVES:
            return _truth(value.lower()) != _defaults(chip).get(name, False)
        return _truth(value.lower()) == _OFFLOAD_COMPANIONS.get(name)
    return False


def _defaults(chip: Chip) -> dict[str, bool]:
    names = list(_ON_BY_DEFAULT)
    for kind in chip.asynchronous_by_default:
        names += _switching(kind, chip.default_driver)
    return dict.fromkeys(names, True)


def _switching(kind: str, driver: str) -> tuple[str, ...]:
    if kind in _FOR_ANY_DRIVER:
        return (_FOR_ANY_DRIVER[kind],)
    return _BY_DRIVER.get(driver, {}).get(kind, ())


def _drivers(on: Mapping[str, bool], chip: Chip) -> dict[str, str]:
    is_able = {"sparsecore": _can_offload(chip), "fused": on[_FUSION]}
    drivers: dict[str, str] = {}
    for driver, kinds in _BY_DRIVER.items():
        for kind, names in kinds.items():
            if is_able[driver] and all(map(on.get, names)):
                drivers.setdefault(kind, driver)
    general = drivers.get("all-gather", chip.default_driver)
    return drivers | {kind: general for kind, name in _FOR_ANY_DRIVER.items() if on.get(name)}


def _not_offloaded(on: Mapping[str, bool], chip: Chip) -> frozenset[tuple[str, int]]:
    """MaxText's list of flags says that the basic ones cover one axis. What can be fused instead overlaps."""
    drivers = _drivers(on, chip)
    return frozenset(
        (kind, axes)
        for kind, flags in _MORE_AXES.items()
        if drivers.get(kind) == "sparsecore" != chip.default_driver
        if not all(map(on.get, (_FUSION, *_BY_DRIVER["fused"][kind])))
        for name, covered in flags.items()
        for axes in covered
        if not on.get(name) and axes <= chip.torus_dimensions
    )


def _can_offload(chip: Chip) -> bool:
    return chip.sparsecore_collectives and chip.sparsecores > 0


def remarks(flags: Mapping[str, str], chip: Chip) -> list[str]:
    """Sentences on the flags that don't do what the user may think."""
    sentences, switches = [], switches_of(flags, chip)
    asked = {name for name in flags.keys() & _ON_COLLECTIVES if not _is_auto(flags[name])}
    asked = {name for name in asked if _truth(flags[name].lower())}
    for kind, names in _BY_DRIVER["fused"].items():
        if kind not in switches.drivers and names[0] in asked and names[1] not in flags:
            sentences.append(f"Every {kind} blocks: {names[0]} does nothing without {names[1]}=true.")
    for kind, wider in _MORE_AXES.items():
        if lacking := [name for name, axes in wider.items() if (kind, axes[0]) in switches.not_offloaded]:
            needed = " ".join(command_line(dict.fromkeys(lacking, True)))
            sentences.append(f"Any {kind} over several axes of the torus is only offloaded with {needed}.")
    if any(name.startswith(_OFFLOAD) for name in asked):
        missing = {name: value for name, value in _companions(chip).items() if name not in flags}
        if not _can_offload(chip):
            sentences.append(
                f"{chip.name} can't offload collectives, so the flags that ask it to do nothing."
            )
        elif missing:
            sentences.append(
                f"Collectives are taken to be offloaded, though on {chip.name} that may also need "
                f"{' '.join(command_line(missing))}."
            )
    if unknown := [name for name in flags if name not in KNOWN_FLAGS and name not in _companions(chip)]:
        sentences.append(f"These flags have no modelled effect: {', '.join(unknown)}.")
    return sentences


def _companions(chip: Chip) -> dict[str, Any]:
    return ({} if chip.default_driver == "sparsecore" else _OFFLOAD_COMPANIONS) | read_flags(
        chip.offload_flags
    )


def _on(driver: str, *kinds: str) -> dict[str, Any]:
    names: list[str] = []
    for kind in kinds or _BY_DRIVER[driver]:
        names += _switching(kind, driver)
        names += _MORE_AXES.get(kind, ()) if driver == "sparsecore" else ()
    return dict.fromkeys(names, True)


def _off(driver: str) -> dict[str, Any]:
    """The others of a kind do nothing without its first."""
    return {names[0]: False for names in _BY_DRIVER[driver].values()}


_UNFUSED = {_FUSION: False} | _off("fused")
# A collective is fused or offloaded, never both. `coprocessor` is only modelled: no flag asks for it.
COLLECTIVE_FLAGS = {
    "blocking": _UNFUSED | _off("sparsecore") | {_FOR_ANY_DRIVER["collective-permute"]: False},
    "fused": {_FUSION: True} | _on("fused") | _off("sparsecore") | {_FUSION_COMPANION: True},
    "sparsecore": _UNFUSED | _on("sparsecore"),
}


def flags_for_collectives(mode: str, chip: Chip) -> dict[str, Any]:
    """What `--collectives MODE` is short for, as far as the chip's compiler allows it."""
    flags = dict(COLLECTIVE_FLAGS.get(mode, {}))
    if mode in _BY_DRIVER:
        flags |= _on(mode, "all-to-all", "ragged-all-to-all")
    if mode == "fused" and not chip.fuses_safely:
        flags |= dict.fromkeys(_on("fused", "reduce-scatter", "all-reduce"), False)
    return flags


def collective_flags(mode: str, chip: Chip) -> tuple[str, ...]:
    """The same, with their companions, to add to LIBTPU_INIT_ARGS."""
    return command_line(
        flags_for_collectives(mode, chip) | (_companions(chip) if mode == "sparsecore" else {})
    )


def safe_driver(chip: Chip) -> str | None:
    """Who can overlap every kind of collective on this chip, given the flags."""
    if chip.fuses_safely:
        return "fused"
    return "sparsecore" if _can_offload(chip) else None


def asynchronous_flag(kind: str, driver: str, chip: Chip) -> str | None:
    """What lets this kind of collective run beside compute, if a flag safely does."""
    safe = safe_driver(chip) if driver == "fused" else driver
    flags = _on(safe, kind) if safe else {}
    if safe == "sparsecore" and kind in _BY_DRIVER[safe]:
        flags |= {_BY_DRIVER["fused"][kind][0]: False} | _companions(chip)
    return " ".join(command_line(flags)) or None


def flags_to_set(wanted: str, given: Mapping[str, str], chip: Chip) -> tuple[str, ...]:
    """Those that are neither given so already nor the default."""
    present = read_flags(dict.fromkeys(_ON_COLLECTIVES, False) | _defaults(chip))
    for name, value in given.items():
        if not _is_auto(value):
            present[name] = value
            with suppress(ValueError):
                present[name] = str(_truth(value.lower())).lower()
    return command_line(
        {name: value for name, value in read_flags(wanted).items() if present.get(name) != value}
    )


def vmem_flag(limit: int) -> str:
    return f"--{VMEM_LIMIT_FLAG}={limit >> 10}"


def vmem_limits(chip: Chip) -> list[int]:
    """The scoped limits worth trying. The compiler can't use the last of VMEM, so none asks for it all."""
    whole = chip.core_vmem_bytes
    steps = {whole // 4, whole // 2, whole * 3 // 4, whole * 15 // 16}
    default = chip.default_vmem_limit_bytes
    return sorted({default} | {limit for limit in steps if limit > default})
