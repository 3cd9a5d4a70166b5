"""A lowered program's per-device module, and how XLA chose to shard its arguments and results."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hlotool.hlo import HloError, Module, parse
from hlotool.xla.convert import proto_to_text
from hlotool.xla.environment import protect_process
from hlotool.xla.program import Program
from hlotool.xla.stages import partitioned_text
from hlotool.xla.worker import run_in_child

protect_process()

from jax._src.sharding_impls import parse_flatten_op_sharding  # noqa: E402
from jaxlib import _hlo  # noqa: E402


@dataclass(frozen=True)
class Partitioned:
    module: Module
    argument_specs: tuple[Any, ...] = ()
    result_specs: tuple[Any, ...] = ()


def partition(program: Program, mesh: Any) -> Partitioned:
    """In a child process, which is stopped as soon as the partitioner is done."""
    program = replace(program, tupled_arguments=False)
    if program.devices == 1:
        return Partitioned(parse(partitioned_text(program), program.name))
    with tempfile.TemporaryDirectory(prefix="hlotool-") as folder:
        # Only the proto says how the results are sharded.
        options = {
            "xla_dump_to": folder,
            "xla_dump_hlo_pass_re": ".*spmd-partitioning",
            "xla_dump_hlo_module_re": ".*",
            "xla_dump_hlo_as_proto": True,
        }
        proto = run_in_child(
            "hlotool.xla.compiler:compile_for_cpu",
            program,
            options,
            doing=f"partitioning {program.name}",
            devices=program.devices,
            until=lambda: _dumped_module(Path(folder)),
            timeout=None,
        )
    if proto is None:
        raise HloError(f"XLA compiled {program.name} without dumping what its partitioner made")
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


def _dumped_module(folder: Path) -> bytes | None:
    """The first field of the HloProto, once XLA has written all of it."""
    for path in sorted(folder.glob("*.after_*spmd-partitioning.before_*.pb")):
        data, size = path.read_bytes(), 0
        for index, byte in enumerate(data[1:11]):
            size |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                module = data[index + 2 : index + 2 + size]
                return module if len(module) == size else None
    return None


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
                f"hlotool.jit can't express the sharding {leaf} on the mesh {dict(mesh.shape)}",
                hint="Shard all arguments and results over one mesh, and give out_shardings.",
            ) from error
    return specs
