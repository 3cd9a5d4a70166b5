"""Swaps the program inside a `jax.stages.Lowered` for its rewritten form.

All around the program stays JAX's own: pytrees, dropped arguments, keys, donation, and `compile`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hlotool.hlo import HloError, Module
from hlotool.hlo.gc_pause import gc_seldom
from hlotool.machine.chip import chip_of_device_kind
from hlotool.xla.dtypes import numpy_dtype
from hlotool.xla.environment import protect_process
from hlotool.xla.jit.partitioning import Partitioned, partition
from hlotool.xla.jit.step import Rewrite, Step
from hlotool.xla.lowering import mesh_of, program_of
from hlotool.xla.markers import replace_markers
from hlotool.xla.portable import portable

protect_process()

import jax  # noqa: E402
from jax._src.lib.mlir import ir  # noqa: E402

_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding")


@dataclass(frozen=True)
class Replacement:
    stablehlo: Any = None
    flags: tuple[tuple[str, Any], ...] = ()

    def put_into(self, lowered: Any) -> Any:
        """A copy without the executable, which must not cross into or out of `inside_xla`."""
        result = copy.copy(lowered)
        result._lowering = computation = copy.copy(lowered._lowering)
        computation._executable = None
        computation._compiler_options_kvs += self.flags
        if self.stablehlo is not None:
            computation._hlo = self.stablehlo
        return result


@gc_seldom()
def replacement_for(computation: Any, rewrite: Rewrite) -> Replacement:
    mesh = mesh_of(computation)
    devices = computation._device_list
    chip = chip_of_device_kind(devices[0].device_kind) if devices else None
    program = program_of(computation, keep_callbacks=True)
    before = functools.cache(lambda: partition(program, mesh))

    def module() -> Module:
        if obstacle := next(_obstacles(computation, mesh), None):
            raise HloError(
                f"it {obstacle}",
                source=computation._name,
                hint="Take that out of the function, or run the passes with hlotool.inside_xla.",
            )
        found = before().module.copy()
        found.hints["partitioner"] = "cpu"
        if chip:
            found.hints["chip"] = chip.name
        if mesh is not None:
            found.hints["mesh"] = ",".join(map(str, mesh.axis_sizes))
        return found

    after, tpu_flags = rewrite(
        Step(module, program.devices, chip.name if chip else None, program.tpu_flags())
    )
    is_for_tpu = "tpu" in computation._platforms
    flags = tuple(tpu_flags.items()) if is_for_tpu else ()
    if after is None:
        return Replacement(None, flags)
    after = portable(after)
    _check_signature(portable(before().module), after)
    if not is_for_tpu:
        replace_markers(after)
    stablehlo = _lower(after, before(), computation, mesh)
    _copy_signature_notes(computation.stablehlo(), stablehlo)
    return Replacement(stablehlo, flags)


def _obstacles(computation: Any, mesh: Any) -> Iterator[str]:
    facts = computation.compile_args
    if facts["ordered_effects"]:
        yield "has an ordered callback"
    # Elsewhere a callback is a transfer to the host, which the CPU's partitioner doesn't know.
    if facts["host_callbacks"] and set(computation._platforms) != {"cpu"}:
        yield "calls back into Python, as jax.debug.print does"
    if facts["keepalive"]:
        yield "uses custom_partitioning, which calls back into Python"
    shardings = [*facts["in_shardings"], *facts["out_shardings"]]
    if any(getattr(sharding, "memory_kind", None) not in (None, "device") for sharding in shardings):
        yield "takes or returns an array in host memory"
    specs = [sharding.spec for sharding in shardings if hasattr(sharding, "spec")]
    if any(spec.unreduced for spec in specs):
        yield "takes or returns an unreduced array"
    if mesh is None and facts["num_devices"] > 1:
        yield "spans several devices without a jax.sharding.Mesh"


def _check_signature(before: Module, after: Module) -> None:
    old, new = (
        f"({', '.join(p.shape.bare for p in m.entry.parameters)}) -> {m.entry.root.shape.bare}"
        for m in (before, after)
    )
    if old != new:
        raise HloError(f"the passes changed what {before.name} takes or returns, from {old} to {new}")


def _lower(module: Module, partitioned: Partitioned, computation: Any, mesh: Any) -> Any:
    """StableHLO with the original's arguments and results, which runs `module` on each device."""
    from hlotool.xla.embedding import embed  # slow to import, and of no use where nothing pays

    call = embed(module)
    types = ir.FunctionType(ir.TypeAttr(_main(computation.stablehlo()).attributes["function_type"]).value)
    arguments = [
        (tuple(ir.RankedTensorType(whole).shape), numpy_dtype(parameter.shape.dtype))
        for whole, parameter in zip(types.inputs, module.entry.parameters, strict=True)
    ]

    def run(*arrays: Any) -> tuple[Any, ...]:
        return tuple(call(*arrays))

    if module.num_partitions == 1:
        function, options = run, {}
        shardings = [None] * len(arguments)
    else:
        specs = {"in_specs": partitioned.argument_specs, "out_specs": partitioned.result_specs}
        function = jax.shard_map(run, mesh=mesh, **specs, check_vma=False)
        shardings = [jax.sharding.NamedSharding(mesh, spec) for spec in partitioned.argument_specs]
        results = tuple(jax.sharding.NamedSharding(mesh, spec) for spec in partitioned.result_specs)
        options = {"out_shardings": results}
    function.__name__ = module.name.removeprefix("jit_")
    avals = [jax.ShapeDtypeStruct(*a, sharding=s) for a, s in zip(arguments, shardings, strict=True)]
    traced = jax.jit(function, keep_unused=True, **options).trace(*avals)
    return traced.lower(lowering_platforms=tuple(computation._platforms))._lowering.stablehlo()


def _main(stablehlo: Any) -> Any:
    return ir.SymbolTable(stablehlo.operation)["main"]


def _copy_signature_notes(original: Any, replacement: Any) -> None:
    """Donation, layouts and names are attributes of the main function's arguments and results."""
    old, new = _main(original), _main(replacement)
    with replacement.context:
        for name in ("arg_attrs", "res_attrs"):
            if name not in old.attributes:
                continue
            merged = []
            for index, notes in enumerate(old.attributes[name]):
                own = new.attributes[name][index] if name in new.attributes else ()
                kept = {a.name: ir.Attribute.parse(str(a.attr)) for a in notes if not _is_sharding(a)}
                merged.append(ir.DictAttr.get(kept | {a.name: a.attr for a in own if _is_sharding(a)}))
            new.attributes[name] = ir.ArrayAttr.get(merged)


def _is_sharding(attribute: Any) -> bool:
    return attribute.name in _SHARDING_ATTRIBUTES
