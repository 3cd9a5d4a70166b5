"""A per-device HLO module as a JAX operation, to be bound inside `jax.shard_map`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hlotool.hlo import Module
from hlotool.xla.convert import text_to_proto
from hlotool.xla.dtypes import numpy_dtype
from hlotool.xla.environment import protect_process

protect_process()

import jax  # noqa: E402
from jax._src.lib.mlir import ir  # noqa: E402
from jax._src.lib.mlir.dialects import func  # noqa: E402
from jax.extend.core import Primitive  # noqa: E402
from jax.interpreters import mlir  # noqa: E402
from jaxlib import _jax  # noqa: E402

_RAGGED_ATTRIBUTES = ("precision_config", "ragged_dot_dimension_numbers")


@dataclass(frozen=True, eq=False)
class Embedded:
    name: str
    stablehlo: bytes = field(repr=False)
    results: tuple[Any, ...] = field(repr=False)

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        results: Sequence[Any] = _call.bind(*arrays, module=self)
        return results


def embed(module: Module) -> Embedded:
    """`module` must be `portable`."""
    leaves = module.entry.root.shape.leaves()
    results = tuple(jax.core.ShapedArray(leaf.dims, numpy_dtype(leaf.dtype)) for leaf in leaves)
    return Embedded(module.name, _jax.mlir.hlo_to_stablehlo(text_to_proto(str(module))), results)


def _lower(context: Any, *operands: Any, module: Embedded) -> Sequence[Any]:
    target = context.module_context.module
    embedded = ir.Module.parse(module.stablehlo)
    embedded.operation.walk(_make_portable)
    name = mlir.merge_mlir_modules(
        target,
        f"hlotool_{module.name}",
        embedded,
        dst_symtab=context.module_context.symbol_table,
    )
    callee = context.module_context.symbol_table[name]
    return list(func.CallOp(callee, list(operands)).results)


def _make_portable(operation: Any) -> Any:
    """XLA leaves a ragged dot in its private dialect, which the TPU's client refuses."""
    if operation.name == "mhlo.ragged_dot":
        notes = {named: str(operation.attributes[named]) for named in _RAGGED_ATTRIBUTES}
        lists = ", ".join(re.findall(r"\w+ = \[[\d, ]*\]", notes["ragged_dot_dimension_numbers"]))
        notes["ragged_dot_dimension_numbers"] = f"#chlo.ragged_dot<{lists}>"
        portable = ir.Operation.create(
            "chlo.ragged_dot",
            results=[operation.result.type],
            operands=list(operation.operands),
            attributes={k: ir.Attribute.parse(v.replace("#mhlo", "#chlo")) for k, v in notes.items()},
            loc=operation.location,
            ip=ir.InsertionPoint(operation),
        )
        operation.result.replace_all_uses_with(portable.result)
        operation.erase()
    return ir.WalkResult.ADVANCE


_call = Primitive("hlotool_module")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, module: module.results)
mlir.register_lowering(_call, _lower)
