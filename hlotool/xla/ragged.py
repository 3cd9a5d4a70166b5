"""XLA has no ragged dot or ragged all-to-all for CPUs. This says the same with masks and gathers."""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction, Module, Shape, attributes
from hlotool.hlo.groups import device_groups


def without_ragged_ops(module: Module) -> Module:
    """`module` must be `portable`, and isn't edited."""
    if not module.find(*_DENSE):
        return module
    module = module.copy()
    for op in module.find(*_DENSE):
        op.computation.replace(op, _DENSE[op.opcode](Builder(op.computation, like=op), op))
    return module


def _dot(b: Builder, op: Instruction) -> Instruction:
    """A whole dot for each group."""
    (lhs, rhs, sizes), dims = op.operands, attributes.dot_dimensions(op)
    (ragged,) = op.ints("lhs_ragged_dims")
    if sizes.shape.rank != 1 or dims.lhs_batch:
        raise op.error("a ragged dot with batch dimensions can't be run on a CPU", hint="Verify one batch.")
    sizes, end = b.convert(sizes, "s32"), b.constant(0, "s32")
    result, parts = b.full(op.shape, 0), []
    for group in range(sizes.shape.dims[0]):
        start, end = end, b.op("add", end, b.reshape(b.slice(sizes, 0, group, group + 1), ()))
        if ragged in dims.lhs_contracting:
            along = ragged, dims.rhs_contracting[dims.lhs_contracting.index(ragged)]
            x, y = (
                b.op("select", _between(b, each.shape, d, start, end), each, b.full(each.shape, 0))
                for each, d in zip((lhs, rhs), along, strict=True)
            )
            part = b.dot(x, y, (dims.lhs_contracting, dims.rhs_contracting), like=op)
            parts.append(b.reshape(part, (1, *part.shape.dims)))
        else:
            weights = b.slice(rhs, op.ints("rhs_group_dims")[0], group, group + 1)
            part = b.dot(lhs, weights, (dims.lhs_contracting, dims.rhs_contracting), like=op)
            rows = _between(b, op.shape, dims.lhs_free.index(ragged), start, end)
            result = b.op("select", rows, b.reshape(part, op.shape.dims), result)
    return b.op("concatenate", *parts, dimensions=[0]) if parts else result


def _all_to_all(b: Builder, op: Instruction) -> Instruction:
    """Every device gets all rows, and looks up those that the senders' tables give it."""
    (data, buffer, *tables), groups = op.operands, device_groups(op)
    slices = tables[0].shape.dims[0]
    grid = Shape("s32", (buffer.shape.dims[0], slices))
    start, size, place = (
        _along(b, b.collective("all-to-all", b.convert(table, "s32"), groups, dimension=0), grid, 1)
        for table in tables[:3]
    )
    row, number = (b.op("iota", shape=grid, iota_dimension=d) for d in (0, 1))
    sender = b.op("divide", number, b.full(grid, slices // len(groups[0])))
    first = b.op("add", start, b.op("multiply", sender, b.full(grid, data.shape.dims[0])))
    within = b.op("subtract", row, place)
    found = b.op(
        "select", _in_range(b, within, b.full(grid, 0), size), b.op("add", first, within), b.full(grid, -1)
    )
    source = b.reduce(found, [1], "maximum")
    rows = b.op(
        "gather",
        b.collective("all-gather", data, groups, dimension=0),
        source,
        shape=op.shape,
        offset_dims=range(1, op.shape.rank),
        collapsed_slice_dims=[0],
        start_index_map=[0],
        index_vector_dim=1,
        slice_sizes=(1, *op.shape.dims[1:]),
    )
    is_written = b.op("compare", source, b.full(source.shape, 0), direction="GE")
    return b.op("select", _along(b, is_written, op.shape, 0), rows, buffer)


def _along(b: Builder, x: Instruction, shape: Shape, *dimensions: int) -> Instruction:
    return b.op("broadcast", x, shape=Shape(x.shape.dtype, shape.dims), dimensions=dimensions)


def _between(b: Builder, shape: Shape, dimension: int, start: Instruction, end: Instruction) -> Instruction:
    index = b.op("iota", shape=Shape("s32", shape.dims), iota_dimension=dimension)
    return _in_range(b, index, _along(b, start, shape), _along(b, end, shape))


def _in_range(b: Builder, x: Instruction, start: Instruction, end: Instruction) -> Instruction:
    return b.op("and", b.op("compare", x, start, direction="GE"), b.op("compare", x, end, direction="LT"))


_DENSE = {"ragged-dot": _dot, "ragged-all-to-all": _all_to_all}
