"""A Mosaic module's grid, blocks and index maps. Runs in a worker, with jaxlib but without jax."""

from __future__ import annotations

import base64
import contextlib
import sys
from dataclasses import replace

from jaxlib.mlir._mlir_libs import _mlir
from jaxlib.mlir._mlir_libs._mlir import ir

from hlotool.hlo import kernel as k
from hlotool.hlo.errors import HloError
from hlotool.xla.kernels.body import BodyReader, buffer_of
from hlotool.xla.kernels.operations import (
    Operation,
    attribute,
    integers,
    name_of,
    parameters,
    shaped_types,
    value_of,
)

_MOST_BYTES = 4 << 30  # a damaged length in the bytecode can ask for any amount of memory


def read(body_base64: str) -> k.Kernel:
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    try:
        bytecode = base64.b64decode(body_base64, validate=True)
    except ValueError:
        raise HloError("it is not base64") from None
    module = _parse(bytecode)
    # Or the bindings try to import an unregistered dialect anew for each operation, ten times slower.
    _mlir.globals.dialect_search_modules = []
    try:
        return _describe(module.operation)
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        raise HloError("it is MLIR, but not a Mosaic kernel of a known form") from None


def _parse(bytecode: bytes) -> ir.Module:
    # Without the TPU dialect its attributes pass through as text, even those newer than this jaxlib.
    with contextlib.suppress(Exception):
        return ir.Module.parse(bytecode, _context())
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mosaic.python import tpu

    # The kernels that the compiler writes itself, as for ragged_dot, are text in MLIR's own dialects.
    context, upstream = _context(), ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(upstream)
    context.append_dialect_registry(upstream)
    tpu.register_dialect(context)
    try:
        return ir.Module.parse(bytecode, context)
    except Exception as error:
        raise HloError(" ".join(str(error).split())[:200]) from None


def _context() -> ir.Context:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)  # each thread's stack would count against the limit on memory
    return context


def _describe(module: Operation) -> k.Kernel:
    members = module.regions[0].blocks[0].operations
    functions = {value_of(op, "sym_name", None): op for op in members if name_of(op) == "func.func"}
    main = functions.get("main") or list(functions.values())[0]  # noqa: RUF015 (IndexError means no kernel)
    grid = tuple(size if size >= 0 else None for size in integers(main, "iteration_bounds"))
    inputs = main.regions[0].blocks[0].arguments
    buffers = [buffer_of(memory) for memory in shaped_types(inputs)]
    rank, arguments = len(inputs) - len(buffers), len(buffers)
    grid += (1,) * (rank - len(grid))
    prefetched = value_of(main, "scalar_prefetch", 0)

    reader = BodyReader(buffers)
    for number, window in enumerate(attribute(main, "window_params") or (), prefetched):
        if "transform_indices" in window:
            index_map = reader.function(functions[window["transform_indices"].value], rank)
            synchronous = "pipeline_mode" in window and parameters(window["pipeline_mode"]) == "synchronous"
            buffers[number] = replace(
                buffers[number],
                index_map=index_map,
                axes=_axes(index_map, rank),
                copies=1 if synchronous else 2,
                overlapping="window_kind" in window and "element_window" in str(window["window_kind"]),
            )
    body = reader.function(main, rank)
    semantics = map(parameters, attribute(main, "dimension_semantics") or ())
    return k.Kernel(
        name=value_of(module, "sym_name", None) or value_of(main, "sym_name", None) or "kernel",
        grid=grid,
        semantics=(*semantics, *["arbitrary"] * rank)[:rank],
        buffers=tuple(buffers),
        arguments=arguments,
        prefetched=prefetched,
        body=body,
        scopes=tuple(reader.scopes),
        core="sparsecore" if parameters(attribute(main, "tpu.core_type")).startswith("sc_") else "tensorcore",
        mask_hints=reader.mask_hints(),
    )


def _axes(index_map: k.Region, rank: int) -> tuple[int, ...]:
    """The grid axes from which an index map's results are computed."""
    needed = set(index_map.yields)
    for statement in reversed(index_map.statements):
        if not isinstance(statement, k.Scalar | k.Load):
            return tuple(range(rank))
        if statement.result in needed:
            needed.update(statement.operands if isinstance(statement, k.Scalar) else statement.indices)
    return tuple(axis for axis in range(rank) if k.grid_index(axis) in needed)
