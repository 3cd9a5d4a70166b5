"""Between HLO text, protos and StableHLO, by jaxlib. XLA may abort on bad input, so use a `worker`."""

from __future__ import annotations

import re
from typing import Any

from jaxlib import _hlo, _jax, version

from hlotool.hlo.errors import HloError

_UNKNOWN_WORD = re.compile(r'(?:unexpected|Unknown) (attribute|opcode):? "?([\w-]+)')
_INEXACT_LITERAL = re.compile(r"\b(?:b?f|c)\d\w*\[\S* constant\(.*?\)(?=, \w+=|$)", re.MULTILINE)
_NEGATIVE_ZERO = re.compile(r"(?<=[ ({,])-0(?=[ )},])")


def text_to_proto(text: str) -> bytes:
    # XLA prints a negative zero as -0, but reads that as the integer 0.
    text = _INEXACT_LITERAL.sub(lambda literal: _NEGATIVE_ZERO.sub("-0.0", literal[0]), text)
    try:
        return bytes(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    except _jax.JaxRuntimeError as error:
        unknown = _UNKNOWN_WORD.search(str(error))
        # XLA also takes an undefined operand for an unknown opcode.
        if unknown and (unknown[1] == "attribute" or f" {unknown[2]}(" in text):
            raise HloError(
                f"jaxlib {version.__version__} doesn't know the {unknown[1]} `{unknown[2]}`, so the module "
                "is probably from a newer JAX: upgrade to the version that wrote it",
                hint="pip install --upgrade jax jaxlib (the newest may need a newer Python). "
                "A partitioned or compiled dump can be analyzed without that.",
            ) from error
        raise


def proto_to_text(module_proto: bytes) -> str:
    return printed(_hlo.HloModule.from_serialized_hlo_module_proto(module_proto))


def stablehlo_to_text(program: str | bytes) -> str:
    """Takes MLIR text, bytecode, or a portable artifact."""
    computation = _jax.mlir.mlir_module_to_xla_computation(program, use_tuple_args=False, return_tuple=False)
    return printed(computation.as_hlo_module())


def printed(module: Any) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return str(module.to_string(options))
