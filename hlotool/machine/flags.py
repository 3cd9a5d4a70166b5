"""The TPU compiler's flags: those that a compile is given, and those that advice names."""

from __future__ import annotations

from typing import Any

from hlotool.machine.chip import Chip

VMEM_LIMIT_FLAG = "xla_tpu_scoped_vmem_limit_kib"
OVERLAP_BETWEEN_SLICES = "--xla_tpu_enable_data_parallel_all_reduce_opt=true"

_FUSION = "xla_tpu_enable_async_collective_fusion"
_OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload"
# What lets each kind run beside compute. Only what has been made asynchronous can be fused, and without
# the 2d, 3d and nd flags only what goes along one axis of the torus is offloaded.
_BY_DRIVER = {
    "fused": {
        "all-gather": (f"{_FUSION}_fuse_all_gather", "xla_enable_async_all_gather"),
        "reduce-scatter": (f"{_FUSION}_fuse_reduce_scatter",),
        "all-reduce": (f"{_FUSION}_fuse_all_reduce", "xla_enable_async_all_reduce"),
    },
    "sparsecore": {
        "all-gather": (f"{_OFFLOAD}_all_gather", f"{_OFFLOAD}_2d_all_gather", f"{_OFFLOAD}_3d_all_gather"),
        "reduce-scatter": (f"{_OFFLOAD}_reduce_scatter", f"{_OFFLOAD}_nd_reduce_scatter"),
        "all-reduce": (f"{_OFFLOAD}_all_reduce",),
    },
}
_FOR_ANY_DRIVER = {
    "all-to-all": ("xla_tpu_enable_async_all_to_all",),
    "collective-permute": ("xla_enable_async_collective_permute",),
}


def _on(driver: str) -> dict[str, Any]:
    return {name: True for names in _BY_DRIVER[driver].values() for name in names}


def _off(driver: str) -> dict[str, Any]:
    """The others of a kind do nothing without its first."""
    return {names[0]: False for names in _BY_DRIVER[driver].values()}


_UNFUSED = {_FUSION: False} | _off("fused")
# A collective is fused or offloaded, never both. `coprocessor` is only modelled: no flag asks for it.
COLLECTIVE_FLAGS = {
    "blocking": _UNFUSED | _off("sparsecore") | dict.fromkeys(_FOR_ANY_DRIVER["collective-permute"], False),
    "fused": {_FUSION: True} | _on("fused") | _off("sparsecore") | {f"{_FUSION}_multiple_steps": True},
    "sparsecore": _UNFUSED | _on("sparsecore"),
}


def flags_for_collectives(mode: str, chip: Chip) -> dict[str, Any]:
    flags = dict(COLLECTIVE_FLAGS.get(mode, {}))
    if mode == "fused" and not chip.fuses_safely:
        flags |= {name: False for name in _on("fused") if "reduce" in name}
    return flags


def safe_driver(chip: Chip) -> str | None:
    """Who can overlap every kind of collective on this chip, given the flags."""
    if chip.fuses_safely:
        return "fused"
    return "sparsecore" if chip.sparsecore_collectives and chip.sparsecores else None


def asynchronous_flag(kind: str, driver: str, chip: Chip) -> str | None:
    """What lets this kind of collective run beside compute, if a flag safely does."""
    safe = safe_driver(chip) if driver == "fused" else driver
    names = (_BY_DRIVER.get(safe, {}) | _FOR_ANY_DRIVER).get(kind, ()) if safe else ()
    return " ".join(f"--{name}=true" for name in names) or None


def collective_flags(mode: str, chip: Chip) -> tuple[str, ...]:
    """Those that `hlotool dump --collectives MODE` compiles with."""
    return tuple(
        f"--{name}={str(value).lower()}" for name, value in flags_for_collectives(mode, chip).items()
    )


def vmem_flag(limit: int) -> str:
    return f"--{VMEM_LIMIT_FLAG}={limit >> 10}"


def vmem_limits(chip: Chip) -> list[int]:
    """The scoped limits worth trying. The compiler can't use the last of VMEM, so none asks for it all."""
    whole = chip.core_vmem_bytes
    steps = {whole // 4, whole // 2, whole * 3 // 4, whole * 15 // 16}
    default = chip.default_vmem_limit_bytes
    return sorted({default} | {limit for limit in steps if limit > default})
