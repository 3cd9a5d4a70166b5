"""Swaps the program inside a `jax.stages.Lowered` for its rewritten form.

All around the program stays JAX's own: pytrees, dropped arguments, keys, donation, and `compile`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from hlotool.hlo import HloError, Module
from hlotool.machine.chip import chip_of_device_kind
from hlotool.machine.flags import COLLECTIVE_FLAGS
from hlotool.xla.dtypes import numpy_dtype
from hlotool.xla.embedding import embed
from hlotool.xla.environment import protect_process
from hlotool.xla.jit.partitioning import Partitioned, partition
from hlotool.xla.lowering import mesh_of, program_of
from hlotool.xla.markers import replace_markers
from hlotool.xla.portable import portable

protect_process()

import jax  # noqa: E402
from jax._src.lib.mlir import ir  # noqa: E402

Rewrite = Callable[[Module], tuple[Module, dict[str, Any]]]
"""Gives the new module, and flags for the TPU compiler."""

_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding")


def rewritten(lowered: Any, rewrite: Rewrite) -> Any:
    computation = lowered._lowering
    mesh = mesh_of(computation)
    if unsupported := next(_unsupported(computation, mesh), None):
        raise HloError(
            f"hlotool.jit can't rewrite {computation._name}: it {unsupported}",
            hint="Take that out of the function, or run the passes with hlotool.inside_xla.",
        )
    program = program_of(computation)
    before = partition(program, mesh)
    before.module.hints.update(_machine_hints(computation, mesh))
    after, tpu_flags = rewrite(before.module.copy())
    after = portable(after)
    _check_signature(portable(before.module), after)
    replacement = copy.copy(computation)
    if "tpu" in computation._platforms:
        replacement._compiler_options_kvs += tuple(_beside(tpu_flags, program.tpu_flags()).items())
    else:
        replace_markers(after)
    replacement._hlo = _lower(after, before, computation, mesh)
    replacement._executable = None
    _copy_signature_notes(computation.stablehlo(), replacement._hlo)
    result = copy.copy(lowered)
    result._lowering = replacement
    return result


def _unsupported(computation: Any, mesh: Any) -> Iterator[str]:
    facts = computation.compile_args
    if facts["host_callbacks"] or facts["ordered_effects"]:
        yield "calls back into Python (jax.debug.print, pure_callback, io_callback or custom_partitioning)"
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


def _beside(ours: dict[str, Any], users: dict[str, Any]) -> dict[str, Any]:
    """The user's flags win. Those on collectives depend on each other, so one of theirs ousts ours."""
    on_collectives = {name for flags in COLLECTIVE_FLAGS.values() for name in flags}
    taken = users.keys() | (on_collectives if users.keys() & on_collectives else set())
    return {name: value for name, value in ours.items() if name not in taken}


def _machine_hints(computation: Any, mesh: Any) -> dict[str, str]:
    hints = {"partitioner": "cpu"}
    if computation._device_list and (chip := chip_of_device_kind(computation._device_list[0].device_kind)):
        hints["chip"] = chip.name
    if mesh is not None:
        hints["mesh"] = ",".join(map(str, mesh.axis_sizes))
    return hints


def _check_signature(before: Module, after: Module) -> None:
    old, new = (
        f"({', '.join(p.shape.bare for p in m.entry.parameters)}) -> {m.entry.root.shape.bare}"
        for m in (before, after)
    )
    if old != new:
        raise HloError(f"the passes changed what {before.name} takes or returns, from {old} to {new}")


def _lower(module: Module, partitioned: Partitioned, computation: Any, mesh: Any) -> Any:
    """StableHLO with the original's arguments and results, which runs `module` on each device."""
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
