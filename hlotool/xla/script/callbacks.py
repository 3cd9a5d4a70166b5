"""Lowers calls back into Python with no TPU to register them with. On the CPU they still run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax._src import callback
from jax._src.interpreters import mlir


def make_opaque(on_use: Callable[[], None]) -> None:
    """Each becomes a custom call, which the report lists as not modelled. One with no result is left out."""

    def lower(context: Any, *operands: Any, **parameters: Any) -> Any:
        on_use()
        if context.tokens_in.effects():
            context.set_tokens_out(context.tokens_in)
        return jax.ffi.ffi_lowering("python_callback")(context, *operands) if context.avals_out else []

    for primitive in (callback.pure_callback_p, callback.io_callback_p):
        mlir.register_lowering(primitive, lower, platform="tpu", cacheable=False)
