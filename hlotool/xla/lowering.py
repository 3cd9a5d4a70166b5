"""From a JAX function to a Program for a TPU, in this process. Of its arrays it reads only small integers."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.hlo.integer_text import MOST_INTEGERS
from hlotool.xla.environment import protect_process
from hlotool.xla.program import Program
from hlotool.xla.target import Target

protect_process()

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax._src import array, compiler, source_info_util  # noqa: E402
from jax._src.interpreters import pxla  # noqa: E402

# A dump's source locations are the user's lines, not ours.
source_info_util.register_exclusion(f"{Path(__file__).parent.parent}{os.sep}")


def lower_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], target: Target
) -> Program:
    """A function that is already jitted keeps its shardings, donations and static arguments."""
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    with _as_if_on(target), refusing_callbacks():
        traced = jitted.trace(*args, **kwargs)
        computation = traced.lower(lowering_platforms=("tpu",))._lowering
    leaves = jax.tree.leaves((args, kwargs))
    # Static arguments are no arrays, and are left out of what is traced.
    if len(leaves) != len(traced.jaxpr.in_avals):
        leaves = [leaf for leaf in leaves if hasattr(leaf, "shape")]
    values = integers_passed(computation, leaves if len(leaves) == len(traced.jaxpr.in_avals) else [])
    return dataclasses.replace(program_of(computation), values=values)


def integers_passed(computation: Any, args: Sequence[Any]) -> dict[int, tuple[int, ...]]:
    """Those that are real and small, by their parameters' numbers. JAX passes its larger constants first."""
    facts, passed = computation.compile_args, [*computation.const_args, *args]
    found = {}
    for number, index in enumerate(sorted(facts["kept_var_idx"]), len(facts["ordered_effects"])):
        value: Any = passed[index] if index < len(passed) else None
        if isinstance(value, array.ArrayImpl):
            if value.is_deleted() or not value.is_fully_addressable:
                continue
        elif isinstance(value, jax.Array) or not (isinstance(value, int) or hasattr(value, "__array__")):
            continue
        if np.result_type(getattr(value, "dtype", int)).kind not in "iub" or np.size(value) > MOST_INTEGERS:
            continue
        # Zeros only stand in for a shape, unless they are a constant or a mask's narrow table.
        data = np.asarray(value)
        if data.size and (data.any() or data.itemsize < 4 or index < len(computation.const_args)):
            found[number] = tuple(data.astype(np.int64).ravel().tolist())
    return found


def program_of(computation: Any, *, keep_device_order: bool = False, keep_callbacks: bool = False) -> Program:
    """`computation` is a `pxla.MeshComputation`: what `jax.stages.Lowered` wraps."""
    facts = computation.compile_args
    if facts["host_callbacks"] and not keep_callbacks:
        raise _callback_error()
    free_inputs, free_outputs = pxla.get_prop_to_input_output(
        facts["in_shardings"], facts["out_shardings"], len(facts["ordered_effects"])
    )
    mesh = mesh_of(computation)
    devices = computation._device_list if keep_device_order else None
    index = {device: i for i, device in enumerate(devices[0].client.devices())} if devices else {}
    return Program(
        name=computation._name,
        stablehlo=_bytecode(computation.stablehlo()),
        devices=facts["num_devices"],
        shardy=uses_shardy(),
        mesh=tuple(mesh.axis_sizes) if mesh else (),
        device_order=tuple(index[device] for device in devices) if devices else None,
        tupled_arguments=facts["tuple_args"],
        free_inputs=tuple(free_inputs),
        free_outputs=tuple(free_outputs),
        compiler_options=dict(computation._compiler_options_kvs),
        libtpu_flags=os.environ.get("LIBTPU_INIT_ARGS"),
    )


def uses_shardy() -> bool:
    """As JAX would tell XLA. Newer versions accept `jax_use_shardy_partitioner=False`, and ignore it."""
    return bool(compiler.get_compile_options(1, 1).executable_build_options.use_shardy_partitioner)


def mesh_of(computation: Any) -> Any:
    """The mesh that spans the computation's devices, or None."""
    facts = computation.compile_args
    shardings = itertools.chain(
        facts["in_shardings"], facts["out_shardings"], facts["intermediate_shardings"] or ()
    )
    meshes = [facts["context_mesh"], *(getattr(sharding, "mesh", None) for sharding in shardings)]
    spanning = [m for m in meshes if m is not None and m.axis_names and m.size == facts["num_devices"]]
    concrete = [mesh for mesh in spanning if isinstance(mesh, jax.sharding.Mesh)]
    return next(iter(concrete or spanning), None)


@contextlib.contextmanager
def refusing_callbacks() -> Iterator[None]:
    """Lowering a callback needs a live TPU client. JAX's complaint doesn't say that a callback is why."""
    try:
        yield
    except ValueError as error:
        if "is different from the lowering platform" not in str(error):
            raise
        raise _callback_error() from error


def _callback_error() -> HloError:
    return HloError(
        "the jitted function calls back into Python, which can't be compiled away from its devices",
        hint="Take jax.debug.print, jax.debug.callback, pure_callback and io_callback out of it.",
    )


def _bytecode(module: Any) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


@contextlib.contextmanager
def _as_if_on(target: Target) -> Iterator[None]:
    """Tells Pallas which chip it is on. It asks the current mesh, whose devices may be CPUs."""
    from jax._src.pallas.mosaic import tpu_info

    device = jax.sharding.AbstractDevice(target.device_kind, target.cores_per_device, "tpu")
    no_axes = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(no_axes) if _no_mesh_is_set() else contextlib.nullcontext():
        chip = tpu_info.chip_version_from_device_kind(target.device_kind)
        tpu_info.registry["cpu"] = lambda: tpu_info.get_tpu_info_for_chip(chip, target.cores_per_device)
        try:
            yield
        finally:
            del tpu_info.registry["cpu"]
            tpu_info.get_tpu_info.cache_clear()


def _no_mesh_is_set() -> bool:
    return bool(jax.sharding.get_abstract_mesh().empty)
