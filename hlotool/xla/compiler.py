"""Hands a Program to XLA. These functions can abort or run for minutes: call them in a child process."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.xla.convert import printed, text_to_proto
from hlotool.xla.environment import protect_process
from hlotool.xla.program import Program
from hlotool.xla.target import Target

protect_process()

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax._src import compiler  # noqa: E402
from jax._src.interpreters import mlir  # noqa: E402
from jax._src.lib.mlir import ir  # noqa: E402
from jax.experimental import mesh_utils, topologies  # noqa: E402
from jaxlib import _jax, xla_client  # noqa: E402

from hlotool.xla.batching import name_batching_dimensions  # noqa: E402

_PLACEMENT = "annotate_device_placement"
# The CPU has one memory, so its compiler forgets what a program offloads to the host.
_KEEP_PLACEMENTS = {"xla_disable_hlo_passes": "strip-memory-placement-annotations"}


def lowered_text(program: Program) -> str:
    computation = _jax.mlir.mlir_module_to_xla_computation(
        program.stablehlo, use_tuple_args=program.tupled_arguments
    )
    return printed(computation.get_hlo_module())


def compile_for_cpu(program: Program, options: dict[str, Any]) -> None:
    """Only the dumps that `options` ask for come of this.

    One device plays every part: nothing will run, and XLA refuses more than 2,048 real CPU devices.
    """
    _compile(program, jax.devices()[:1] * program.devices, options | _KEEP_PLACEMENTS)


def compile_for_tpu(program: Program, options: dict[str, Any], target: Target) -> str:
    executable = _compile(program, _assign(program, tpu_devices(target)), options)
    return printed(executable.hlo_modules()[0])


def partition_text(text: str, devices: int, shardy: bool, options: dict[str, Any]) -> None:
    """Like `compile_for_cpu`, from HLO text. XLA's clients take only StableHLO."""
    stablehlo = _jax.mlir.hlo_to_stablehlo(text_to_proto(text))
    # An argument or result that has a sharding keeps it, whatever these say.
    free = (True,)
    compile_for_cpu(Program("main", stablehlo, devices, shardy, free_inputs=free, free_outputs=free), options)


def tpu_devices(target: Target) -> list[Any]:
    """Devices that can be compiled for but not run on, in the order of `target.places()`."""
    try:
        devices = topologies.get_topology_desc(**target.libtpu_arguments()).devices
    except jax.errors.JaxRuntimeError as error:
        raise HloError(
            f"libtpu can't describe {target.chip} {'x'.join(map(str, target.topology))}: {error}",
            hint="Give a --topology that Google Cloud offers for this chip, or dump the partitioned stage.",
        ) from error
    return sorted(devices, key=lambda d: (_slice_of(d), d.coords[::-1], d.core_on_chip))


def _slice_of(device: Any) -> int:
    return int(getattr(device, "slice_index", 0))


def _assign(program: Program, devices: list[Any]) -> list[Any]:
    if program.device_order is not None:
        return [devices[index] for index in program.device_order]
    devices = devices[: program.devices]
    if not program.mesh or _slice_of(devices[-1]) > 0:
        return devices  # over several slices, the first axis crosses them
    try:
        return list(mesh_utils.create_device_mesh(program.mesh, devices, allow_split_physical_axes=True).flat)
    except (AssertionError, NotImplementedError, ValueError):
        return devices  # they don't form a box


def cpu_job(program: Program, options: dict[str, Any]) -> tuple[bytes, Any]:
    """What `compile_for_cpu` hands to XLA, for a child without JAX. This one is safe in any process."""
    with mlir.make_ir_context():
        module = ir.Module.parse(program.stablehlo)
        _prepare_as_for_tpu(module)
        settings = _settings(program, [0] * program.devices, options | _KEEP_PLACEMENTS, None)
        return mlir.module_to_bytecode(module), settings


def _settings(program: Program, device_ids: list[int], options: dict[str, Any], client: Any) -> Any:
    settings = compiler.get_compile_options(
        num_replicas=1,
        num_partitions=len(device_ids),
        device_assignment=np.array([device_ids]),
        env_options_overrides=options,
        backend=client,
    )
    settings.executable_build_options.use_shardy_partitioner = program.shardy
    settings.parameter_is_tupled_arguments = program.tupled_arguments
    settings.executable_build_options.allow_spmd_sharding_propagation_to_parameters = program.free_inputs
    settings.executable_build_options.allow_spmd_sharding_propagation_to_output = program.free_outputs
    return settings


def _compile(program: Program, devices: list[Any], options: dict[str, Any]) -> Any:
    client = devices[0].client
    settings = _settings(program, [device.id for device in devices], options, client)
    with mlir.make_ir_context():
        module = ir.Module.parse(program.stablehlo)
        if client.platform == "cpu":
            _prepare_as_for_tpu(module)
        return compiler.backend_compile_and_load(
            client, module, xla_client.DeviceList(tuple(devices)), settings, []
        )


def _prepare_as_for_tpu(module: Any) -> None:
    """Does what the TPU compiler does before it partitions, and the CPU's doesn't."""
    found = defaultdict(list)

    def collect(operation: Any) -> Any:
        found[operation.name].append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    for call in found["stablehlo.custom_call"]:
        _rename_placement(call.attributes)
    callers = defaultdict(list)
    for call in found["func.call"]:
        callers[call.attributes["callee"].value].append(call)
    for operation in found["stablehlo.gather"] + found["stablehlo.scatter"]:
        name_batching_dimensions(operation, callers)


def _rename_placement(attributes: Any) -> None:
    if attributes["call_target_name"].value == _PLACEMENT:
        to_host = "_host" in str(attributes["mhlo.frontend_attributes"])
        attributes["call_target_name"] = ir.StringAttr.get("MoveToHost" if to_host else "MoveToDevice")
        attributes["has_side_effect"] = ir.BoolAttr.get(False)
