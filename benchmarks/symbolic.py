"""Proves for `mutation.py` that a mutant is no error. It uses neither the checker nor XLA, and draws no data.

Each device's results are worked out as formulas of the arguments, with loops unrolled. What no argument
reaches is computed outright. Equal formulas prove equal results for finite numbers.
Unequal ones prove nothing.
"""

import functools
import operator
from collections import Counter
from typing import NamedTuple

import numpy as np

from hlotool.hlo.attributes import constant_values
from hlotool.hlo.groups import device_groups
from hlotool.xla.dtypes import numpy_dtype

NUMPY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negate": np.negative,
    "abs": np.abs,
}
NUMPY |= {"maximum": np.maximum, "minimum": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or}
NUMPY |= {"remainder": np.fmod, "select": np.where, "convert": np.asarray, "divide": np.divide}
NUMPY |= {"clamp": lambda low, x, high: np.clip(x, low, high)}
MOVES = ("broadcast", "reshape", "transpose", "slice", "reverse")
COMMUTE = ("add", "maximum", "minimum", "and", "or")
NOTES = ("metadata", "sharding", "channel_id", "frontend_attributes", "backend_config", "replica_groups")
_names = {}
_ranges = {}
_unrounded = {}  # for integers that went through a float type: what they were before
_rows = {}  # for a buffer that a loop fills: what it began as, and each row written since


class Formula(NamedTuple):
    """A number times a product of powers of named terms."""

    times: float
    powers: frozenset


class Term(NamedTuple):
    number: int
    is_nonnegative: bool
    is_zero_or_one: bool


class Range(NamedTuple):
    low: int
    high: int
    or_lowest: bool = False  # abs leaves -2 ** 31 as it is


def term(*parts, nonnegative=False, zero_or_one=False):
    found = _names.setdefault(parts, Term(len(_names), nonnegative or zero_or_one, zero_or_one))
    return Formula(1.0, frozenset({(found, 1)}))


def key(x):
    if isinstance(x, list):
        return tuple(map(key, x))
    if is_known(x):
        return x.shape, (x.astype(float) + 0.0).tobytes()  # -0 is 0
    return x


def is_known(x):
    return isinstance(x, np.ndarray)


def uniform(x):
    return float(x.flat[0]) if is_known(x) and (x == x.flat[0]).all() else None


def is_nonnegative(x):
    if is_known(x):
        return bool((x >= 0).all())
    return x.times > 0 and all(t.is_nonnegative or power % 2 == 0 for t, power in x.powers)


def is_zero_or_one(x):
    return not is_known(x) and x.times == 1 and all(t.is_zero_or_one and power > 0 for t, power in x.powers)


def product(x, y, power=1):
    factors = [as_formula(x), as_formula(y)]
    powers = Counter(dict(factors[0].powers))
    powers.update({t: n * power for t, n in factors[1].powers})
    return Formula(factors[0].times * factors[1].times ** power, frozenset(p for p in powers.items() if p[1]))


def as_formula(x):
    if not is_known(x):
        return x
    return (
        term(key(x), nonnegative=is_nonnegative(x))
        if uniform(x) is None
        else Formula(uniform(x), frozenset())
    )


def known(op, values):
    return np.broadcast_to(np.asarray(values).astype(numpy_dtype(op.shape.dtype)), op.shape.dims)


def computed(op, xs):
    """From known operands, or None."""
    if op.opcode == "constant":
        return known(op, np.reshape(constant_values(op), op.shape.dims))
    if op.opcode == "iota":
        return known(op, np.indices(op.shape.dims)[op.integer("iota_dimension")])
    if op.opcode == "broadcast":
        dims = [n if d in op.ints("dimensions") else 1 for d, n in enumerate(op.shape.dims)]
        return known(op, xs[0].reshape(dims))
    if op.opcode == "reshape":
        return xs[0].reshape(op.shape.dims)
    if op.opcode == "dynamic-slice":
        return xs[0][tuple(slice(int(at), int(at) + n) for at, n in zip(xs[1:], op.shape.dims, strict=True))]
    if op.opcode == "compare":
        return known(op, getattr(operator, op.attrs["direction"].lower())(*xs))
    return known(op, NUMPY[op.opcode](*xs)) if op.opcode in NUMPY else None


def simplified(op, xs):
    """By the rules of algebra, or None."""
    opcode, values = op.opcode, list(map(uniform, xs))
    is_float = op.shape.dtype[0] in "fb"
    if (opcode in ("multiply", "dot", "and") and 0 in values) or (opcode == "divide" and values[0] == 0):
        return known(op, 0)
    if opcode == "multiply" or (opcode == "divide" and is_float and values[1] != 0):
        return product(*xs, power=1 if opcode == "multiply" else -1)
    if opcode == "negate":
        return product(xs[0], np.array(-1))
    if opcode in ("add", "subtract") and values[1] == 0:
        return xs[0]
    if opcode == "add" and values[0] == 0:
        return xs[1]
    if opcode == "select" and values[0] is not None:
        return xs[1] if values[0] else xs[2]
    if opcode == "abs" and is_nonnegative(xs[0]):
        return xs[0]
    if opcode == "convert" and is_zero_or_one(xs[0]):
        return xs[0]
    if (
        opcode == "broadcast"
        and op.operands[0].shape.dims == op.shape.dims
        and op.ints("dimensions") == tuple(range(op.shape.rank))
    ):
        return xs[0]
    if opcode in ("convert", "dot") and op.shape.dtype[0] in "fb":  # both are odd in each operand
        for n, x in enumerate(xs):
            if not is_known(x) and x.times < 0 and op.operands[n].shape.dtype[0] in "fb":
                flipped = [*xs[:n], x._replace(times=-x.times), *xs[n + 1 :]]
                return product(on_one_device(op, flipped), np.array(-1))
    if opcode in MOVES and values[0] is not None:
        return known(op, values[0])
    if opcode in MOVES and not is_known(xs[0]) and xs[0].times != 1:
        return product(on_one_device(op, [xs[0]._replace(times=1.0)]), np.array(xs[0].times))
    if opcode == "abs" and xs[0].times < 0:
        return on_one_device(op, [xs[0]._replace(times=-xs[0].times)])
    return None


def on_one_device(op, xs):
    if op.opcode in ("copy", "opt-barrier"):
        return xs[0]
    if op.opcode == "tuple":
        return list(xs)
    if op.opcode == "get-tuple-element":
        return xs[0][op.integer("index")]
    if op.opcode in ("dynamic-slice", "dynamic-update-slice"):
        whole, part = op.operands[0].shape, (op if op.opcode == "dynamic-slice" else op.operands[1]).shape
        room = np.subtract(whole.dims, part.dims)
        offsets = zip(xs[-whole.rank :], room, strict=True)
        xs = [*xs[: -whole.rank], *(np.array(np.clip(at, 0, n)) if is_known(at) else at for at, n in offsets)]
        is_row = room[0] == whole.dims[0] - 1 and not room[1:].any() and is_known(xs[-whole.rank])
        if is_row and (found := by_rows(op, xs, int(xs[-whole.rank]))) is not None:
            return found
    found = computed(op, xs) if all(map(is_known, xs)) else None
    if found is None:
        found = simplified(op, xs)
    return with_integers_followed(op, xs) if found is None else found


def with_integers_followed(op, xs):
    """A round trip through another type is harmless to integers that it holds, or that aren't used."""
    source, target = (value.shape.dtype for value in (op.operands[0], op))
    if op.opcode == "convert" and source == "s32" and holds(target, xs[0]):
        return xs[0]
    if op.opcode == "convert" and target == "s32" and holds(source, xs[0]):
        return xs[0]
    # Rounding keeps integers in order, and those up to 256 exact.
    others_are_small = sum(is_known(x) and bool((np.abs(x) < 128).all()) for x in xs) == len(xs) - 1
    if op.opcode in ("compare", "clamp") and others_are_small:
        xs = [_unrounded.get(key(x), x) for x in xs]
    if op.opcode == "scatter" and max(op.shape.dims) < 128:  # it drops what is out of range
        xs = [_unrounded.get(("shifted", key(x)), _unrounded.get(key(x), x)) for x in xs]
    result, first = named(op, xs), key(xs[0])
    if op.opcode == "convert" and source == "s32" and target in ("bf16", "f32"):
        _unrounded["as a float", result] = xs[0]
    elif op.opcode == "convert" and target == "s32" and ("as a float", first) in _unrounded:
        _unrounded[result] = _unrounded["as a float", first]
    elif op.opcode in MOVES and first in _unrounded:
        _unrounded[result] = on_one_device(op, [_unrounded[first]])
    elif op.opcode == "subtract" and first in _unrounded and others_are_small:
        _unrounded["shifted", result] = on_one_device(op, [_unrounded[first], xs[1]])
    if source == target == "s32" and (found := range_of(op, xs)):
        _ranges[result] = found
    return result


def range_of(op, xs):
    ranges = [Range(int(x.min()), int(x.max())) if is_known(x) else _ranges.get(x) for x in xs]
    if op.opcode == "abs":
        return Range(0, 2**31 - 1, or_lowest=True)
    if op.opcode == "clamp" and is_known(xs[0]) and is_known(xs[2]):
        return Range(min(ranges[0].low, ranges[2].low), ranges[2].high)
    if not all(ranges):
        return None
    if op.opcode == "minimum":
        return Range(
            min(r.low for r in ranges), min(r.high for r in ranges), any(r.or_lowest for r in ranges)
        )
    if op.opcode == "subtract" and not any(r.or_lowest for r in ranges):
        return Range(ranges[0].low - ranges[1].high, ranges[0].high - ranges[1].low)
    return ranges[0] if op.opcode in MOVES else None


def holds(dtype, x):
    found = _ranges.get(x)
    if found is None or (found.or_lowest and dtype == "s16"):
        return False
    return max(-found.low, found.high) <= {"bf16": 2**8, "s16": 2**15 - 1, "f32": 2**24}.get(dtype, -1)


def by_rows(op, xs, row):
    start, rows = _rows.get(key(xs[0]), (key(xs[0]), {}))
    if op.opcode == "dynamic-slice":
        return rows.get(row)
    rows = rows | {row: xs[1]}
    written = [(n, key(rows[n])) for n in sorted(rows)]
    buffer = term("rows", None if len(rows) == op.shape.dims[0] else start, *written)
    _rows[buffer] = start, rows
    return buffer


def named(op, xs, *more):
    keys = sorted(map(key, xs), key=repr) if op.opcode in (*COMMUTE, "all-reduce") else map(key, xs)
    attributes = [
        (name, text) for name, text in op.attrs.items() if name not in (*NOTES, "source_target_pairs")
    ]
    parts = (op.opcode, op.shape.bare, *sorted(attributes), *keys, *more)
    if op.shape.is_tuple:
        return [term(*parts, n) for n in range(len(op.shape.elements))]
    if op.shape.dtype[0] == "s" and op.opcode in ("add", "reduce", "all-reduce"):
        return term(*parts)  # it may wrap around
    keeps_sign = op.opcode in (*MOVES, "add", "convert", "reduce", "all-reduce", "all-gather", "minimum")
    inputs = xs[:1] if op.opcode == "reduce" and uniform(xs[1]) == -np.inf else xs
    nonnegative = (
        op.opcode in ("abs", "exponential", "sqrt", "rsqrt")
        or (keeps_sign and all(map(is_nonnegative, inputs)))
        or (op.opcode == "subtract" and uniform(xs[0]) == 1 and op.operands[1].opcode == "tanh")
        or (op.opcode == "maximum" and any(map(is_nonnegative, xs)))
    )
    zero_or_one = op.shape.dtype == "pred" or (op.opcode in MOVES and is_zero_or_one(xs[0]))
    return term(*parts, nonnegative=nonnegative, zero_or_one=zero_or_one)


def on_all_devices(op, operands, devices):
    """Each operand, and the result, is a list over the devices."""
    if op.opcode == "partition-id":
        return [known(op, device) for device in devices]
    if op.opcode == "call":
        return run(op.callee("to_apply"), operands, devices)
    if op.opcode == "while":
        (state,) = operands
        while all(
            bool(goes_on) for goes_on in run(op.callee("condition"), [state], devices, must_be_known=True)
        ):
            state = run(op.callee("body"), [state], devices)
        return state
    if op.opcode == "collective-permute":
        sources = {target: source for source, target in device_groups(op)}
        return [operands[0][sources[d]] if d in sources else known(op, 0) for d in devices]
    if op.attr("replica_groups"):
        groups = {device: group for group in device_groups(op) for device in group}
        return [collective(op, operands, groups[device], device) for device in devices]
    return [on_one_device(op, [operand[device] for operand in operands]) for device in devices]


def collective(op, operands, group, device):
    xs = [operand[member] for operand in operands for member in group]
    if op.opcode == "all-reduce" and len(operands) == 1 and op.callee("to_apply").root.opcode == "add":
        xs = [x for x in xs if uniform(x) != 0]
    if op.opcode == "all-gather" and all(not is_known(x) and x.times < 0 for x in xs):
        return product(named(op, [x._replace(times=-x.times) for x in xs], None), np.array(-1))
    return named(op, xs, None if op.opcode in ("all-reduce", "all-gather") else group.index(device))


def run(computation, arguments, devices, must_be_known=False):
    values = {}
    for op in computation.instructions:
        if op.opcode == "parameter":
            values[op] = arguments[op.parameter_number]
        else:
            values[op] = on_all_devices(op, [values[operand] for operand in op.operands], devices)
    if must_be_known and not all(map(is_known, values[computation.root])):
        raise ValueError(f"{computation.name} depends on the arguments")
    return values[computation.root]


@functools.lru_cache(maxsize=2)
def results_of(module):
    devices = range(module.num_partitions)
    arguments = [[term("argument", n, d) for d in devices] for n in range(len(module.entry.parameters))]
    with np.errstate(all="ignore"):
        return key(run(module.entry, arguments, devices))
