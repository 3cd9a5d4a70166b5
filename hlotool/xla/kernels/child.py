"""The decoder's child process: a line of JSON in, a line of JSON out. Run as a script, without hlotool."""

from __future__ import annotations

import base64
import contextlib
import json
import signal
import sys

# A damaged length in the bytecode can ask for any amount of time or memory.
MOST_SECONDS = 30
MOST_BYTES = 4 << 30


def to_text(bytecode: bytes, *, with_dialect: bool) -> str:
    from jaxlib.mlir import ir

    context = ir.Context()
    context.allow_unregistered_dialects = True
    if with_dialect:
        from jaxlib.mlir._mlir_libs import _jax_mlir_ext
        from jaxlib.mosaic.python import tpu

        # The kernels that the compiler writes itself, as for ragged_dot, are text in MLIR's own dialects.
        upstream = ir.DialectRegistry()
        _jax_mlir_ext.register_dialects(upstream)
        context.append_dialect_registry(upstream)
        tpu.register_dialect(context)
    module = ir.Module.parse(bytecode, context)
    return str(module.operation.get_asm(print_generic_op_form=True, large_elements_limit=16))


def answer(body: str) -> dict[str, str]:
    try:
        bytecode = base64.b64decode(body, validate=True)
    except ValueError:
        return {"error": "it is not base64"}
    # Without the TPU dialect its attributes pass through as text, even those newer than this jaxlib.
    with contextlib.suppress(Exception):
        return {"text": to_text(bytecode, with_dialect=False)}
    try:
        return {"text": to_text(bytecode, with_dialect=True)}
    except Exception as error:
        return {"error": " ".join(str(error).split())[:200]}


def serve() -> None:
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with contextlib.suppress(ImportError):
        import jaxlib.mlir.ir  # noqa: F401  (loaded while the parent is still busy)
    alarm = getattr(signal, "alarm", lambda seconds: 0)
    for line in sys.stdin:
        alarm(MOST_SECONDS)
        reply = answer(json.loads(line))
        alarm(0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve()
