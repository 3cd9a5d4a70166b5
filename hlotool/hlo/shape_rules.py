"""One rule for each opcode: the shape that follows from its operands and attributes.

The parser uses the rules where a shape is left out, the builder for new instructions, and the
verifier to check those that are written. Where a result can't be inferred (a reshape's
dimensions), the rule checks the declared shape and returns it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlotool.hlo import attributes, opcodes
from hlotool.hlo.groups import device_groups
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.shape import Layout, Shape, dtype_bits, is_float

UNKNOWN = Shape("opaque")
"""Stands, by identity, for a shape that is still to be inferred."""

_Rule = Callable[..., Shape]
_RULES: dict[str, tuple[_Rule, int, int | None]] = {}


class _Mismatch(Exception):
    pass


def infer_shape(instruction: Instruction) -> Shape:
    shape = _apply_rule(instruction) if instruction.opcode in _RULES else UNKNOWN
    if shape is UNKNOWN:
        raise instruction.error(f"the shape of a {instruction.opcode} can't be inferred", "Give its shape.")
    return shape


def check_shape(instruction: Instruction) -> None:
    if instruction.opcode in _RULES:
        inferred = _apply_rule(instruction)
        if inferred is not instruction.shape and not compatible(inferred, instruction.shape):
            declared = instruction.shape.bare[:200]
            raise instruction.error(f"it is declared {declared}, but its operands give {inferred.bare[:200]}")


def compatible(a: Shape, b: Shape) -> bool:
    """Equal but for layout and floating-point width, which XLA lets compiled modules mix."""
    if a is b:
        return True
    if a.dtype != b.dtype and not (is_float(a.dtype) and is_float(b.dtype)):
        return False
    if a.elements or b.elements:
        return len(a.elements) == len(b.elements) and all(map(compatible, a.elements, b.elements))
    return a.dims == b.dims or (a.rank == b.rank and "?" in a.dynamic + b.dynamic)


def _apply_rule(instruction: Instruction) -> Shape:
    rule, fewest, most = _RULES[instruction.opcode]
    shapes = [operand.shape for operand in instruction.operands]
    if len(shapes) < fewest or (most is not None and len(shapes) > most):
        wanted = f"{fewest}" if fewest == most else f"at least {fewest}"
        raise instruction.error(f"{instruction.opcode} takes {wanted} operands, not {len(shapes)}")
    try:
        return rule(instruction, *shapes)
    except _Mismatch as mismatch:
        raise instruction.error(str(mismatch)) from None
    except (IndexError, ZeroDivisionError):
        operands = ", ".join(shape.bare for shape in shapes[:4])
        raise instruction.error(f"its attributes name a dimension that isn't in {operands}") from None


def _rule(*names: str, operands: int, or_more: bool = False) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, (rule, operands, None if or_more else operands)))
        return rule

    return register


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise _Mismatch(message)


def _same(what: str, a: Shape, b: Shape) -> None:
    if not compatible(a, b):
        raise _Mismatch(f"{what}: {a.bare[:200]} and {b.bare[:200]}")


def _typed(op: Instruction, shape: Shape) -> Shape:
    """For opcodes whose result may have any element type."""
    return shape if op.shape is UNKNOWN else Shape(op.shape.dtype, shape.dims, dynamic=shape.dynamic)


def _one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)


def _dimensions(op: Instruction, rank: int) -> tuple[int, ...]:
    dimensions = op.ints("dimensions")
    if len(set(dimensions)) < len(dimensions) or not all(0 <= d < rank for d in dimensions):
        raise _Mismatch(f"dimensions={op.attr('dimensions')} must be distinct and below the rank, {rank}")
    return dimensions


# Elementwise


@_rule(*opcodes.UNARY - {"convert", "is-finite", "abs", "real", "imag"}, "opt-barrier", operands=1)
def _unary(op: Instruction, x: Shape) -> Shape:
    return x


@_rule("abs", "real", "imag", operands=1)
def _real_part(op: Instruction, x: Shape) -> Shape:
    return x.with_dtype(f"f{dtype_bits(x.dtype) // 2}") if x.dtype.startswith("c") else x


@_rule("convert", operands=1)
def _convert(op: Instruction, x: Shape) -> Shape:
    return op.shape if op.shape is UNKNOWN or x.is_tuple or x.dims == op.shape.dims else _typed(op, x)


@_rule("is-finite", operands=1)
def _is_finite(op: Instruction, x: Shape) -> Shape:
    return x.with_dtype("pred")


@_rule(*opcodes.BINARY - {"stochastic-convert"}, operands=2)
def _binary(op: Instruction, x: Shape, y: Shape) -> Shape:
    _same("its operands differ", x, y)
    if op.opcode == "compare":
        return Shape("pred", x.dims, dynamic=x.dynamic)
    return x.with_dtype(f"c{dtype_bits(x.dtype) * 2}") if op.opcode == "complex" else x


@_rule("select", operands=3)
def _select(op: Instruction, condition: Shape, x: Shape, y: Shape) -> Shape:
    _same("its choices differ", x, y)
    if condition.dtype != "pred" or condition.dims not in ((), x.dims):
        raise _Mismatch(f"{condition.bare} can't choose between values of {x.bare}")
    return x


@_rule("clamp", operands=3)
def _clamp(op: Instruction, low: Shape, x: Shape, high: Shape) -> Shape:
    _require(low.dims in ((), x.dims) and high.dims in ((), x.dims), "its bounds don't match its operand")
    return x


# Data movement


@_rule("reshape", operands=1)
def _reshape(op: Instruction, x: Shape) -> Shape:
    if op.shape is UNKNOWN or "?" in x.dynamic + op.shape.dynamic:
        return op.shape
    if x.element_count != op.shape.element_count:
        raise _Mismatch(
            f"{x.element_count} elements can't become {op.shape.element_count}: "
            f"it reshapes {x.bare} to {op.shape.bare}"
        )
    return op.shape


@_rule("bitcast", "bitcast-convert", operands=1)
def _declared(op: Instruction, x: Shape) -> Shape:
    return op.shape


@_rule("broadcast", operands=1)
def _broadcast(op: Instruction, x: Shape) -> Shape:
    if op.shape is not UNKNOWN and x.dims:
        sizes = [op.shape.dims[d] for d in _dimensions(op, op.shape.rank)]
        if len(sizes) != x.rank or any(a not in (1, b) for a, b in zip(x.dims, sizes, strict=True)):
            raise _Mismatch(f"{x.bare} doesn't fit dimensions={op.attr('dimensions')} of {op.shape.bare}")
    return op.shape


@_rule("transpose", operands=1)
def _transpose(op: Instruction, x: Shape) -> Shape:
    order = _dimensions(op, x.rank)
    _require(len(order) == x.rank, "its dimensions must name every dimension of its operand")
    # As in XLA, the layout is the one that leaves the data where it is.
    layout = Layout(tuple(order.index(d) for d in x.minor_to_major)) if x.dims else None
    return Shape(x.dtype, tuple(x.dims[d] for d in order), layout)


@_rule("reverse", operands=1)
def _reverse(op: Instruction, x: Shape) -> Shape:
    _dimensions(op, x.rank)
    return x


@_rule("slice", operands=1)
def _slice(op: Instruction, x: Shape) -> Shape:
    bounds = attributes.slice_bounds(op)
    if len(bounds) != x.rank or not all(0 <= b[0] <= b[1] <= n for b, n in zip(bounds, x.dims, strict=True)):
        raise _Mismatch(f"slice={op.attr('slice')} doesn't lie within {x.bare}")
    return x.with_dims(-(-(limit - start) // stride) for start, limit, stride in bounds)


def _require_inside(sizes: Sequence[int], x: Shape) -> None:
    if len(sizes) != x.rank or not all(0 <= a <= b for a, b in zip(sizes, x.dims, strict=True)):
        raise _Mismatch(f"a slice of {list(sizes)} doesn't fit in {x.bare}")


def _require_offsets(offsets: Sequence[Shape], x: Shape) -> None:
    as_one_vector = len(offsets) == 1 and offsets[0].dims == (x.rank,)
    if len(offsets) != x.rank and not as_one_vector:
        raise _Mismatch(f"it has {len(offsets)} offsets for the {x.rank} dimensions of {x.bare}")


@_rule("dynamic-slice", operands=1, or_more=True)
def _dynamic_slice(op: Instruction, x: Shape, *offsets: Shape) -> Shape:
    sizes = op.ints("dynamic_slice_sizes")
    _require_inside(sizes, x)
    _require_offsets(offsets, x)
    return x.with_dims(sizes)


@_rule("dynamic-update-slice", operands=2, or_more=True)
def _dynamic_update_slice(op: Instruction, x: Shape, update: Shape, *offsets: Shape) -> Shape:
    _require_inside(update.dims, x)
    _require_offsets(offsets, x)
    return x


@_rule("concatenate", operands=1, or_more=True)
def _concatenate(op: Instruction, *parts: Shape) -> Shape:
    along = _dimensions(op, parts[0].rank)[0]
    for part in parts[1:]:
        _same("its operands differ", parts[0].with_dim(along, 1), part.with_dim(along, 1))
    return parts[0].with_dim(along, sum(part.dims[along] for part in parts))


@_rule("pad", operands=2)
def _pad(op: Instruction, x: Shape, value: Shape) -> Shape:
    config = attributes.padding(op) if x.dims else []
    _require(len(config) == x.rank, "its padding must cover every dimension of its operand")
    return x.with_dims(
        low + high + n + max(n - 1, 0) * interior
        for n, (low, high, interior) in zip(x.dims, config, strict=True)
    )


@_rule("gather", operands=2)
def _gather(op: Instruction, table: Shape, indices: Shape) -> Shape:
    sizes = op.ints("slice_sizes")
    _require_inside(sizes, table)
    dropped = op.ints("collapsed_slice_dims") + op.ints("operand_batching_dims")
    vector = op.integer("index_vector_dim")
    window = [size for d, size in enumerate(sizes) if d not in dropped]
    batch = [size for d, size in enumerate(indices.dims) if d != vector]
    offset_dims, rank = op.ints("offset_dims"), len(window) + len(batch)
    return Shape(table.dtype, tuple((window if d in offset_dims else batch).pop(0) for d in range(rank)))


@_rule("scatter", operands=3, or_more=True)
def _scatter(op: Instruction, *shapes: Shape) -> Shape:
    _require(len(shapes) % 2 == 1, "it needs as many updates as targets, with the indices between them")
    return _one_or_tuple(shapes[: len(shapes) // 2])


@_rule("sort", operands=1, or_more=True)
def _sort(op: Instruction, *shapes: Shape) -> Shape:
    _dimensions(op, shapes[0].rank)
    return _one_or_tuple(shapes)


# Reductions and matmuls


def _reduced(op: Instruction, shapes: Sequence[Shape], dims: tuple[int, ...]) -> Shape:
    _require(len(shapes) % 2 == 0, "it needs one initial value for each input")
    _require(op.attr("to_apply") is not None, "it needs a reducer, in to_apply")
    return _one_or_tuple([Shape(initial.dtype, dims) for initial in shapes[len(shapes) // 2 :]])


@_rule("reduce", operands=2, or_more=True)
def _reduce(op: Instruction, *shapes: Shape) -> Shape:
    over = _dimensions(op, shapes[0].rank)
    return _reduced(op, shapes, tuple(n for d, n in enumerate(shapes[0].dims) if d not in over))


@_rule("reduce-window", operands=2, or_more=True)
def _reduce_window(op: Instruction, *shapes: Shape) -> Shape:
    window = attributes.window(op)
    _require(len(window) == shapes[0].rank, "its window must cover every dimension of its operand")
    return _reduced(op, shapes, tuple(w.output_size(n) for w, n in zip(window, shapes[0].dims, strict=True)))


@_rule("dot", operands=2, or_more=True)
def _dot(op: Instruction, lhs: Shape, rhs: Shape, *sparsity: Shape) -> Shape:
    dims = attributes.dot_dimensions(op)
    batch = [lhs.dims[d] for d in dims.lhs_batch]
    summed = [lhs.dims[d] for d in dims.lhs_contracting], [rhs.dims[d] for d in dims.rhs_contracting]
    if batch != [rhs.dims[d] for d in dims.rhs_batch]:
        raise _Mismatch(f"the batch dimensions of {lhs.bare} and {rhs.bare} differ")
    if summed[0] != summed[1] and not sparsity and "?" not in lhs.dynamic + rhs.dynamic:
        raise _Mismatch(f"it contracts {summed[0]} of {lhs.bare} with {summed[1]} of {rhs.bare}")
    free = [lhs.dims[d] for d in dims.lhs_free] + [rhs.dims[d] for d in dims.rhs_free]
    return _typed(op, Shape(lhs.dtype, tuple(batch + free)))


@_rule("convolution", operands=2, or_more=True)
def _convolution(op: Instruction, lhs: Shape, rhs: Shape, *sparsity: Shape) -> Shape:
    if op.attr("sparsity_config"):
        return op.shape
    labels, window = attributes.convolution_labels(op), attributes.window(op)
    spatial = labels.spatial
    wanted = [sorted([*spatial, *letters]) for letters in ("bf", "io", "bf")]
    found = [sorted(side.replace("?", "")) for side in (labels.lhs, labels.rhs, labels.output)]
    ranks = (len(labels.lhs), len(labels.rhs), len(window))
    if found != wanted or ranks != (lhs.rank, rhs.rank, len(spatial)):
        raise _Mismatch(f"its dim_labels and window don't describe {lhs.bare} and {rhs.bare}")
    inputs, kernel = (
        dict(zip(labels.lhs, lhs.dims, strict=True)),
        dict(zip(labels.rhs, rhs.dims, strict=True)),
    )
    if inputs["f"] != kernel["i"] * op.integer("feature_group_count", 1):
        raise _Mismatch(f"it contracts {inputs['f']} features of {lhs.bare} with {kernel['i']} of {rhs.bare}")
    sizes = {label: w.output_size(inputs[label]) for label, w in zip(spatial, window, strict=True)}
    sizes |= {"b": inputs["b"] // op.integer("batch_group_count", 1), "f": kernel["o"], "?": 1}
    return _typed(op, Shape(lhs.dtype, tuple(sizes[label] for label in labels.output)))


# Tuples and calls


@_rule("tuple", operands=0, or_more=True)
def _tuple(op: Instruction, *elements: Shape) -> Shape:
    return Shape.tuple_of(elements)


@_rule("get-tuple-element", operands=1)
def _get_tuple_element(op: Instruction, x: Shape) -> Shape:
    index = op.integer("index")
    if not 0 <= index < len(x.elements):
        raise _Mismatch(f"{x.bare[:200]} has no element {index}")
    return x.elements[index]


def _called(op: Instruction, attribute: str, arguments: Sequence[Shape], branch: int = 0) -> Shape:
    callee = op.callees[branch] if op.opcode == "conditional" else op.callee(attribute)
    parameters = callee.parameters
    if len(parameters) != len(arguments):
        raise _Mismatch(f"it gives {len(arguments)} operands to {callee.name}, which takes {len(parameters)}")
    for argument, parameter in zip(arguments, parameters, strict=True):
        if argument is not parameter.shape:
            _same(f"an operand differs from parameter {parameter.name}", argument, parameter.shape)
    return callee.root.shape


@_rule("fusion", "call", operands=0, or_more=True)
def _call(op: Instruction, *arguments: Shape) -> Shape:
    return _called(op, "calls" if op.opcode == "fusion" else "to_apply", arguments)


@_rule("while", operands=1)
def _while(op: Instruction, state: Shape) -> Shape:
    _require(_called(op, "condition", [state]).bare == "pred[]", "its condition must return pred[]")
    _same("its body changes the shape of its state", state, _called(op, "body", [state]))
    return state


@_rule("conditional", operands=2, or_more=True)
def _conditional(op: Instruction, index: Shape, *arguments: Shape) -> Shape:
    _require(len(op.callees) == len(arguments), "it needs one operand for each branch")
    results = [_called(op, "", [argument], branch) for branch, argument in enumerate(arguments)]
    for result in results[1:]:
        _same("its branches return different shapes", results[0], result)
    return results[0]


@_rule("partition-id", "replica-id", operands=0)
def _device_id(op: Instruction) -> Shape:
    return Shape("u32")


@_rule("after-all", operands=0, or_more=True)
def _after_all(op: Instruction, *tokens: Shape) -> Shape:
    return Shape("token")


# Collectives


@_rule("all-reduce", operands=1, or_more=True)
def _all_reduce(op: Instruction, *shapes: Shape) -> Shape:
    return _one_or_tuple(shapes)


@_rule("all-to-all", "collective-permute", "collective-broadcast", operands=1, or_more=True)
def _exchange(op: Instruction, *shapes: Shape) -> Shape:
    # The forms with several operands (in place, or with a dynamic root) each have their own result.
    is_plain = len(shapes) == 1 and not op.shape.is_tuple
    return _one_or_tuple(shapes) if is_plain or op.shape is UNKNOWN else op.shape


@_rule("all-gather", "reduce-scatter", operands=1, or_more=True)
def _gather_or_scatter(op: Instruction, *shapes: Shape) -> Shape:
    along = _dimensions(op, shapes[0].rank)[0]
    size = len(device_groups(op)[0])
    if size == 1 and op.shape is not UNKNOWN:
        return op.shape  # empty groups, and a header that doesn't count the devices
    if op.opcode == "all-gather":
        return _one_or_tuple([x.with_dim(along, x.dims[along] * size) for x in shapes])
    _require(all(x.dims[along] % size == 0 for x in shapes), f"it can't be split evenly among {size} devices")
    return _one_or_tuple([x.with_dim(along, x.dims[along] // size) for x in shapes])
