"""Rewrites ops into the cheaper ones that the TPU compiler runs in their place.

Evidence: in the compiled steps a dot that isn't a product of matrices is a `multiply`, with a `reduce` if it
sums, and a quantized matmul reads its 8-bit operands. A scan's outputs start as `AllocateBuffer`.
XLA's `scatter_expander.cc` makes the update. `approx_max_k` counts its own indices (TPU-KNN, arXiv
2206.14286).
"""

from __future__ import annotations

import math
from collections import defaultdict

from hlotool.hlo import Builder, Instruction, Module, Shape
from hlotool.hlo.attributes import dot_dimensions
from hlotool.hlo.shape import is_float
from hlotool.passes.cleanup.dead_code import remove_dead_code
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.replacing import replace_each

_APPROXIMATE = ("ApproxTopK", "PartialReduce")
_SCORES_WRITTEN = (
    "A matmul before approx_max_k is taken to write out its scores. The TPU compiler may fuse the two, "
    "which would save their time and memory."
)


def run(module: Module, context: PassContext) -> list[str]:
    matmuls = module.find("dot", "convolution", "ragged-dot")
    changed = sum(map(_read_narrow_integers, matmuls)) + sum(map(_leave_unfilled, module.find("while")))
    searches = [op for op in module.find("custom-call") if op.string("custom_call_target") in _APPROXIMATE]
    changed += sum(map(_count_own_indices, searches))
    for computation in dict.fromkeys(op.computation for op in (*matmuls, *module.find("scatter"))):
        changed += replace_each(
            computation, lambda op: _RULES[op.opcode](op) if op.opcode in _RULES else None
        )
    if changed:
        remove_dead_code(module)
    return [_SCORES_WRITTEN] if any(x.opcode == "dot" for op in searches for x in op.operands) else []


def _read_narrow_integers(matmul: Instruction) -> bool:
    """The MXU takes an integer that the program only widened for it as it was."""
    widened = [x for x in matmul.operands[:2] if x.opcode == "convert" and x.shape.dtype == "s32"]
    if widened:
        matmul.set_operands([x.operands[0] if x in widened else x for x in matmul.operands])
    return bool(widened)


def _count_own_indices(call: Instruction) -> bool:
    spread = {x: x.operands[0] if x.opcode == "broadcast" else x for x in call.operands[1:]}
    if iotas := [x for x, source in spread.items() if source.opcode == "iota"]:
        first = Builder(call.computation, like=call).constant(0, iotas[0].shape.dtype)
        call.set_operands([first if x in iotas else x for x in call.operands])
    return bool(iotas)


def _leave_unfilled(loop: Instruction) -> bool:
    """An array that a loop writes row by row, and never reads, needs no first value."""
    first, state = loop.operands[0], loop.callee("body").parameters[0]
    if first.opcode != "tuple" or len(first.users) > 1:
        return False
    readers = defaultdict(list)
    for part in state.users:
        if part.opcode != "get-tuple-element":
            return False
        readers[part.integer("index")].append(part)
    unread = [
        n
        for n, parts in readers.items()
        if first.operands[n].opcode == "broadcast" and len(parts) == 1 and _takes_a_row(parts[0])
    ]
    for n in unread:
        fill = first.operands[n]
        builder = Builder(loop.computation, like=fill)
        first.set_operand(
            n, builder.op("custom-call", shape=fill.shape, custom_call_target='"AllocateBuffer"')
        )
    return bool(unread)


def _takes_a_row(array: Instruction) -> bool:
    """Whether its one use is to have a row overwritten, in a fusion or not."""
    if len(array.users) != 1:
        return False
    (user,) = array.users
    if user.opcode == "fusion":
        return _takes_a_row(user.callees[0].parameters[user.operands.index(array)])
    is_updated = user.opcode == "dynamic-update-slice" and user.operands[0] is array
    is_last = user.is_root or all(after.is_root for after in user.users)
    return is_updated and is_last and user.operands[1].shape.dims == (1, *array.shape.dims[1:])


def _as_product(dot: Instruction) -> Instruction | None:
    """A dot that sums nothing, or whose operands are both vectors."""
    lhs, rhs, *others = dot.operands
    dims = dot_dimensions(dot)
    summed = [lhs.shape.dims[d] for d in dims.lhs_contracting]
    rank, batch = dot.shape.rank, len(dims.lhs_batch)
    if others or dot.shape.dynamic or (math.prod(summed) > 1 and math.prod(dot.shape.dims[batch:]) > 1):
        return None
    builder = Builder(dot.computation, like=dot)
    dtype = "f32" if summed and is_float(dot.shape.dtype) else dot.shape.dtype
    whole = Shape(dtype, (*dot.shape.dims, *summed))
    middle, sums = batch + len(dims.lhs_free), range(rank, whole.rank)

    def spread(x: Instruction, order: tuple[int, ...], places: list[int]) -> Instruction:
        x = builder.convert(x, dtype)
        if list(order) != sorted(order):
            x = builder.op("transpose", x, dimensions=order)
        return x if len(places) == whole.rank else builder.op("broadcast", x, shape=whole, dimensions=places)

    left = spread(lhs, dims.lhs_batch + dims.lhs_free + dims.lhs_contracting, [*range(middle), *sums])
    places = [*range(batch), *range(middle, whole.rank)]
    right = spread(rhs, dims.rhs_batch + dims.rhs_free + dims.rhs_contracting, places)
    result = builder.op("multiply", left, right)
    if summed:
        adder = Builder(dot.computation.module.add_computation("sum"))
        adder.computation.root = adder.op("add", adder.parameter(Shape(dtype)), adder.parameter(Shape(dtype)))
        zero = builder.constant(0, dtype)
        result = builder.op("reduce", result, zero, dimensions=sums, to_apply=adder.computation)
    return builder.convert(result, dot.shape.dtype)


def _as_update(scatter: Instruction) -> Instruction | None:
    """A scatter at one place, which sets the elements there or combines them by one op."""
    if len(scatter.operands) != 3:
        return None
    target, indices, update = scatter.operands
    indexed, combine = scatter.ints("scatter_dims_to_operand_dims"), scatter.callee("to_apply").root
    sets = combine.opcode == "parameter"
    is_plain = sets or combine.operands == combine.computation.parameters
    if indices.shape.element_count != len(indexed) or not is_plain or target.shape.dynamic:
        return None
    builder = Builder(scatter.computation, like=scatter)
    absent = scatter.ints("inserted_window_dims") + scatter.ints("input_batching_dims")
    window = (update.shape.dims[d] for d in scatter.ints("update_window_dims"))
    sizes = [1 if d in absent else next(window) for d in range(target.shape.rank)]
    offsets = [builder.constant(0, indices.shape.dtype)] * target.shape.rank
    vector = builder.reshape(indices, [len(indexed)])
    for n, dimension in enumerate(indexed):
        offsets[dimension] = builder.reshape(builder.slice(vector, 0, n, n + 1), ())
    part = builder.reshape(update, sizes)
    if not sets:
        old = builder.op("dynamic-slice", target, *offsets, dynamic_slice_sizes=sizes)
        part = builder.op(combine.opcode, old, part, shape=part.shape, **combine.attrs)
    return builder.op("dynamic-update-slice", target, part, *offsets)


_RULES = {"dot": _as_product, "scatter": _as_update}
