"""Runs a per-device module on this process's CPU devices. XLA may abort: see `worker` for a safe way."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from hlotool.hlo import HloError, Module
from hlotool.xla.dtypes import numpy_dtype
from hlotool.xla.embedding import embed
from hlotool.xla.environment import protect_process
from hlotool.xla.ragged import without_ragged_ops

protect_process()

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jaxlib import lapack  # noqa: E402

# Round wherever the module says so: two modules are otherwise rounded in different places by luck.
_EXACT = {"xla_allow_excess_precision": False}
_QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}  # three times as quick again


def compile_quickly(lowered: Any, options: Mapping[str, Any]) -> Any:
    """For a program that is run a few times or never, so that compiling is what takes the time."""
    return lowered.compile(compiler_options={**_quick_options(), **options})


@functools.cache
def _quick_options() -> dict[str, Any]:
    try:
        jax.jit(lambda: 0).lower().compile(compiler_options=_OLDER_EMITTERS)
    except jax.errors.JaxRuntimeError:
        return _QUICK  # this XLA has dropped them
    return _QUICK | _OLDER_EMITTERS


class Executable:
    """A `portable` module, compiled. Each argument and result has a leading axis over the devices."""

    def __init__(self, module: Module) -> None:
        count, available = module.num_partitions, jax.devices("cpu")
        if count > len(available):
            raise HloError(
                f"{module.name} needs {count} devices, and this process has {len(available)}",
                hint=f"Set JAX_NUM_CPU_DEVICES={count} before JAX starts.",
            )
        if any(
            call.string("custom_call_target").startswith("lapack_") for call in module.find("custom-call")
        ):
            # JAX loads the library when it lowers a routine, any one. Without that, XLA crashes.
            lapack.prepare_lapack_call("potrf_ffi", np.dtype("f4"))
        mesh = jax.sharding.Mesh(np.array(available[:count]), ("device",))
        by_device = jax.sharding.PartitionSpec("device")
        sharding = jax.sharding.NamedSharding(mesh, by_device)
        call = embed(without_ragged_ops(module))

        def on_each_device(*arrays: Any) -> list[Any]:
            results = call(*[jax.lax.squeeze(array, [0]) for array in arrays])
            return [jax.lax.expand_dims(result, [0]) for result in results]

        mapped = jax.shard_map(
            on_each_device, mesh=mesh, in_specs=by_device, out_specs=by_device, check_vma=False
        )
        with jax.enable_x64(True):
            arguments = [
                jax.ShapeDtypeStruct((count, *p.shape.dims), numpy_dtype(p.shape.dtype), sharding=sharding)
                for p in module.entry.parameters
            ]
            lowered = jax.jit(mapped, out_shardings=sharding, keep_unused=True).lower(*arguments)
            self._compiled = compile_quickly(lowered, _EXACT)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        with jax.enable_x64(True):
            return [np.asarray(result) for result in self._compiled(*arguments)]
