"""The XLA flags that advice names, as they go into LIBTPU_INIT_ARGS."""

from __future__ import annotations

from hlotool.machine.chip import Chip
from hlotool.xla.target import FUSES_SAFELY, VMEM_LIMIT_FLAG, flags_for_collectives

OVERLAP_BETWEEN_SLICES = "--xla_tpu_enable_data_parallel_all_reduce_opt=true"

_FUSE = "--xla_tpu_enable_async_collective_fusion_fuse"
_OFFLOAD = "--xla_tpu_enable_sparse_core_collective_offload"
SCATTER_OVER_SEVERAL_AXES = f"{_OFFLOAD}_reduce_scatter=true {_OFFLOAD}_nd_reduce_scatter=true"
_ASYNCHRONOUS = {
    "all-to-all": "--xla_tpu_enable_async_all_to_all=true",
    "collective-permute": "--xla_enable_async_collective_permute=true",
}
_ASYNCHRONOUS_BY_DRIVER = {
    "fused": {
        "all-gather": f"{_FUSE}_all_gather=true --xla_enable_async_all_gather=true",
        "reduce-scatter": f"{_FUSE}_reduce_scatter=true",
        "all-reduce": f"{_FUSE}_all_reduce=true --xla_enable_async_all_reduce=true",
    },
    "sparsecore": {
        "all-gather": " ".join(f"{_OFFLOAD}_{axes}all_gather=true" for axes in ("", "2d_", "3d_")),
        "reduce-scatter": SCATTER_OVER_SEVERAL_AXES,
        "all-reduce": f"{_OFFLOAD}_all_reduce=true",
    },
}


def asynchronous_flag(kind: str, driver: str, chip: Chip) -> str | None:
    """What lets this kind of collective run beside compute, if a flag safely does."""
    if driver == "fused" and chip.name != FUSES_SAFELY:
        if not chip.sparsecore_collectives:
            return None
        driver = "sparsecore"
    return _ASYNCHRONOUS_BY_DRIVER.get(driver, {}).get(kind) or _ASYNCHRONOUS.get(kind)


def collective_flags(mode: str, chip: Chip) -> tuple[str, ...]:
    """Those that `hlotool dump --collectives MODE` compiles with."""
    return tuple(
        f"--{name}={str(value).lower()}" for name, value in flags_for_collectives(mode, chip.name).items()
    )


def vmem_flag(limit: int) -> str:
    return f"--{VMEM_LIMIT_FLAG}={limit >> 10}"


def vmem_limits(chip: Chip) -> list[int]:
    """The scoped limits worth trying. The compiler can't use the last of VMEM, so none asks for it all."""
    whole = chip.core_vmem_bytes
    steps = {whole // 4, whole // 2, whole * 3 // 4, whole * 15 // 16}
    default = chip.default_vmem_limit_bytes
    return sorted({default} | {limit for limit in steps if limit > default})
