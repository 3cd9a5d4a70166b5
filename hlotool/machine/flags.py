"""The TPU compiler's flags: those that a compile is given, and those that advice names."""

from __future__ import annotations

from typing import Any

from hlotool.machine.chip import Chip

_FUSION = "xla_tpu_enable_async_collective_fusion"
_OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload"
_KINDS = ("all_gather", "reduce_scatter", "all_reduce")
_FUSED = {_FUSION: True} | {f"{_FUSION}_fuse_{kind}": True for kind in _KINDS}
# Only what has been made asynchronous can be fused.
_MADE_ASYNCHRONOUS = {"xla_enable_async_all_gather": True, "xla_enable_async_all_reduce": True}
_OFFLOADED = {f"{_OFFLOAD}_{kind}": True for kind in _KINDS}
# Without these, only what goes along one axis of the torus is offloaded.
_OVER_SEVERAL_AXES = {
    f"{_OFFLOAD}_{kind}": True for kind in ("2d_all_gather", "3d_all_gather", "nd_reduce_scatter")
}

# A collective is fused or offloaded, never both. `coprocessor` is only modelled: no flag asks for it.
COLLECTIVE_FLAGS: dict[str, dict[str, Any]] = {
    "blocking": dict.fromkeys([*_FUSED, *_OFFLOADED, "xla_enable_async_collective_permute"], False),
    "fused": _FUSED
    | _MADE_ASYNCHRONOUS
    | dict.fromkeys(_OFFLOADED, False)
    | {f"{_FUSION}_multiple_steps": True},
    "sparsecore": dict.fromkeys(_FUSED, False) | _OFFLOADED | _OVER_SEVERAL_AXES,
}
VMEM_LIMIT_FLAG = "xla_tpu_scoped_vmem_limit_kib"
OVERLAP_BETWEEN_SLICES = "--xla_tpu_enable_data_parallel_all_reduce_opt=true"

SCATTER_OVER_SEVERAL_AXES = f"--{_OFFLOAD}_reduce_scatter=true --{_OFFLOAD}_nd_reduce_scatter=true"
_ASYNCHRONOUS = {
    "all-to-all": "--xla_tpu_enable_async_all_to_all=true",
    "collective-permute": "--xla_enable_async_collective_permute=true",
}
_ASYNCHRONOUS_BY_DRIVER = {
    "fused": {
        "all-gather": f"--{_FUSION}_fuse_all_gather=true --xla_enable_async_all_gather=true",
        "reduce-scatter": f"--{_FUSION}_fuse_reduce_scatter=true",
        "all-reduce": f"--{_FUSION}_fuse_all_reduce=true --xla_enable_async_all_reduce=true",
    },
    "sparsecore": {
        "all-gather": " ".join(f"--{_OFFLOAD}_{axes}all_gather=true" for axes in ("", "2d_", "3d_")),
        "reduce-scatter": SCATTER_OVER_SEVERAL_AXES,
        "all-reduce": f"--{_OFFLOAD}_all_reduce=true",
    },
}


def flags_for_collectives(mode: str, chip: Chip) -> dict[str, Any]:
    flags = dict(COLLECTIVE_FLAGS.get(mode, {}))
    if mode == "fused" and not chip.fuses_safely:
        flags |= {name: False for name in _FUSED | _MADE_ASYNCHRONOUS if "reduce" in name}
    return flags


def safe_driver(chip: Chip) -> str | None:
    """Who can overlap every kind of collective on this chip, given the flags."""
    if chip.fuses_safely:
        return "fused"
    return "sparsecore" if chip.sparsecore_collectives and chip.sparsecores else None


def asynchronous_flag(kind: str, driver: str, chip: Chip) -> str | None:
    """What lets this kind of collective run beside compute, if a flag safely does."""
    safe = safe_driver(chip) if driver == "fused" else driver
    return safe and (_ASYNCHRONOUS_BY_DRIVER.get(safe, {}).get(kind) or _ASYNCHRONOUS.get(kind))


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
