"""Has jaxlib print a proto or StableHLO as HLO text. XLA may abort, so call these through `worker`."""

from __future__ import annotations

from typing import Any

from jaxlib import _hlo, _jax


def proto_to_text(module_proto: bytes) -> str:
    return _printed(_hlo.HloModule.from_serialized_hlo_module_proto(module_proto))


def stablehlo_to_text(program: str | bytes) -> str:
    """Takes MLIR text, bytecode, or a portable artifact."""
    computation = _jax.mlir.mlir_module_to_xla_computation(program, use_tuple_args=False, return_tuple=False)
    return _printed(computation.as_hlo_module())


def _printed(module: Any) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return str(module.to_string(options))
