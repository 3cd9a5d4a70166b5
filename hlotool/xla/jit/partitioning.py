"""A lowered program's per-device module, and how XLA chose to shard its arguments and results."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from hlotool.hlo import HloError, Module, parse
from hlotool.xla.compiler import cpu_job
from hlotool.xla.convert import proto_to_text
from hlotool.xla.environment import protect_process
from hlotool.xla.jit.cache import remembered
from hlotool.xla.program import Program
from hlotool.xla.stages import PartitionerWatch

protect_process()

from jax._src.sharding_impls import parse_flatten_op_sharding  # noqa: E402
from jaxlib import _hlo  # noqa: E402


@dataclass(frozen=True)
class Partitioned:
    module: Module
    argument_specs: tuple[Any, ...] = ()
    result_specs: tuple[Any, ...] = ()


def partition(program: Program, mesh: Any) -> Partitioned:
    program = replace(program, tupled_arguments=False, compiler_options={}, libtpu_flags=None)
    key = repr(replace(program, stablehlo=b"")), program.stablehlo, os.environ.get("XLA_FLAGS", "")
    proto = remembered(lambda: _partitioned_proto(program), *key)
    if program.devices == 1:
        return Partitioned(parse(proto_to_text(proto), program.name))
    native = _hlo.HloModule.from_serialized_hlo_module_proto(proto)
    module = parse(proto_to_text(proto), program.name)
    # The proto doesn't count the devices, and a module with no sharded argument may not show them.
    module.attrs["num_partitions"] = str(program.devices)
    shardings = [leaf for one in native.spmd_parameters_shardings or () for leaf in _leaves(one)]
    # Newer XLA no longer notes them in the text. The passes need to know what is replicated.
    for parameter, sharding in zip(module.entry.parameters, shardings, strict=True):
        parameter.attrs.setdefault("sharding", str(sharding))
    arguments = _specs(shardings, mesh)
    results = _specs(_leaves(native.spmd_output_sharding), mesh)
    count = len(list(module.entry.root.shape.leaves()))
    # A tuple whose elements are all sharded alike may have one sharding.
    return Partitioned(module, tuple(arguments), tuple(results * count if len(results) == 1 else results))


def _partitioned_proto(program: Program) -> bytes:
    """From a child process, which is stopped as soon as the partitioner is done.

    Only the proto says how the results are sharded.
    """
    with PartitionerWatch(program.devices, as_proto=True) as watch:
        call = "hlotool.xla.jit.child:compile_for_cpu", *cpu_job(program, watch.options)
        idle = {"OPENBLAS_NUM_THREADS": "1"}  # or importing numpy starts a thread for each core
        return bytes(watch.run(*call, doing=f"partitioning {program.name}", timeout=None, environment=idle))


def _leaves(proto: Any) -> list[Any]:
    sharding = _hlo.HloSharding.from_proto(proto)
    # Newer XLA names mesh axes, which JAX's reader aborts on.
    as_tiles = getattr(_hlo.HloSharding, "v3_to_v2_sharding", lambda same: same)
    return [as_tiles(leaf) for leaf in sharding.tuple_elements() or [sharding]]


def _specs(shardings: list[Any], mesh: Any) -> list[Any]:
    specs = []
    for leaf in shardings:
        try:
            specs += parse_flatten_op_sharding(leaf, mesh)
        except Exception as error:  # JAX has a different one for each way in which they can disagree
            raise HloError(
                f"the sharding {leaf} can't be expressed on the mesh {dict(mesh.shape)}",
                hint="Shard all arguments and results over one mesh, and give out_shardings.",
            ) from error
    return specs
