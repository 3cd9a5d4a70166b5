"""How a computation's results would be sharded, without compiling it.

A script's weights reach its training step with whatever sharding XLA gave them on the way.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir, passmanager
from jax._src.lib.mlir.dialects import sdy
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from hlotool.xla.lowering import mesh_of, uses_shardy


def result_shardings(computation: Any) -> list[Any]:
    facts = computation.compile_args
    asked = list(facts["out_shardings"])
    devices = list(computation._device_list or jax.devices()[: facts["num_devices"]])
    mesh = mesh_of(computation)
    if mesh is None and len(devices) == 1:
        return [s if _is_settled(s) else jax.sharding.make_single_device_sharding(devices[0]) for s in asked]
    if mesh is None or not uses_shardy():
        return asked if all(map(_is_settled, asked)) else _by_compiling(computation)
    mesh = _concrete(mesh, devices)
    asked = [s.update(mesh=_concrete(s.mesh, devices)) if isinstance(s, NamedSharding) else s for s in asked]
    if all(map(_is_settled, asked)):
        return asked
    specs = _propagate(computation.stablehlo(), mesh)[len(facts["ordered_effects"]) :]
    return [
        sharding if _is_settled(sharding) else NamedSharding(mesh, PartitionSpec(*spec[: aval.ndim]))
        for sharding, spec, aval in zip(asked, specs, facts["global_out_avals"], strict=True)
    ]


def _is_settled(sharding: Any) -> bool:
    return isinstance(sharding, Sharding) and not mlir.contains_unconstrained(sharding)


def _concrete(mesh: Any, devices: list[Any]) -> Any:
    if isinstance(mesh, jax.sharding.Mesh):
        return mesh
    grid = np.array(devices).reshape(mesh.axis_sizes)
    return jax.sharding.Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def _by_compiling(computation: Any) -> list[Any]:
    """GSPMD propagates only inside a compile."""
    return list(computation.compile({"xla_backend_optimization_level": 0})._out_shardings)


def _propagate(module: Any, mesh: Any) -> list[list[Any]]:
    """For each result, the mesh axes of each dimension, by the propagation that XLA itself runs."""
    with module.context:
        copy = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy)
        main = ir.SymbolTable(copy)["main"]
        results = (
            main.attributes["res_attrs"] if "res_attrs" in main.attributes else [{}] * len(main.type.results)
        )
        return [_axes(result["sdy.sharding"], mesh) if "sdy.sharding" in result else [] for result in results]


def _axes(attribute: Any, mesh: Any) -> list[Any]:
    dimensions = []
    for dimension in sdy.TensorShardingAttr(attribute).dimension_shardings:
        names = (sdy.AxisRefAttr(axis).name for axis in sdy.DimensionShardingAttr(dimension).axes)
        dimensions.append(tuple(name for name in names if name in mesh.axis_names) or None)
    while dimensions and dimensions[-1] is None:
        dimensions.pop()
    return dimensions
