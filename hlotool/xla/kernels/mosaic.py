"""A Mosaic module's grid, blocks and index maps."""

from __future__ import annotations

import re
from dataclasses import replace

from hlotool.hlo import kernel as k
from hlotool.xla.kernels.body import BodyReader, buffer_of
from hlotool.xla.kernels.syntax import Operation, first_type

_NAME = r'sym_name = "([^"]*)"'


def describe(module: Operation) -> k.Kernel:
    functions = {op.attribute(_NAME): op for op in module.regions[0].operations if op.name == "func.func"}
    main = functions.get("main") or list(functions.values())[0]  # noqa: RUF015 (IndexError means no kernel)
    grid = tuple(size if size >= 0 else None for size in main.integers("iteration_bounds"))
    types = [first_type(text) for text in main.regions[0].arguments.values()]
    buffers = [buffer_of(memory) for memory in types if memory]
    rank, arguments = len(types) - len(buffers), len(buffers)
    grid += (1,) * (rank - len(grid))
    prefetched = int(main.attribute(r"scalar_prefetch = (\d+)") or 0)

    reader = BodyReader(buffers)
    windows = re.findall(r"\{([^{}]*)\}", main.text.partition("window_params = [")[2])
    for number, window in enumerate(windows, prefetched):
        if transform := re.search(r'transform_indices = @"?([\w.$]+)', window):
            index_map = reader.function(functions[transform[1]].regions[0], rank)
            buffers[number] = replace(
                buffers[number],
                index_map=index_map,
                axes=_axes(index_map, rank),
                copies=1 if "pipeline_mode<synchronous>" in window else 2,
                overlapping="element_window" in window,
            )
    body = reader.function(main.regions[0], rank)
    semantics = re.findall(r"dimension_semantics<(\w+)>", main.text)
    return k.Kernel(
        name=module.attribute(_NAME) or main.attribute(_NAME) or "kernel",
        grid=grid,
        semantics=(*semantics, *["arbitrary"] * rank)[:rank],
        buffers=tuple(buffers),
        arguments=arguments,
        prefetched=prefetched,
        body=body,
        scopes=tuple(reader.scopes),
        core="sparsecore" if "core_type<sc_" in main.text else "tensorcore",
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
