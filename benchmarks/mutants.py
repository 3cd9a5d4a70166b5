"""The kinds of error that `mutation.py` plants.

Each kind edits the instruction and says how, or returns None if it doesn't apply there.
"""

import functools
import math

from hlotool.hlo import Builder
from hlotool.hlo.attributes import constant_values, slice_bounds
from hlotool.hlo.groups import device_groups, groups_text
from hlotool.xla.dtypes import epsilon

NUMBERS = ("f32", "bf16", "s32")
STRUCTURE = ("tuple", "while", "call", "get-tuple-element", "opt-barrier")
REDUCING = ("all-reduce", "reduce", "reduce-scatter", "reduce-window", "scatter")
OTHER_OPCODE = {"add": "subtract", "subtract": "add", "multiply": "divide", "divide": "multiply"}
OTHER_OPCODE |= {"maximum": "minimum", "minimum": "maximum", "rsqrt": "sqrt", "and": "or", "or": "and"}
OTHER_OPCODE |= {"tanh": "erf", "exponential": "exponential-minus-one", "log": "log-plus-one"}
OTHER_DIRECTION = {"LT": "LE", "LE": "LT", "GT": "GE", "GE": "GT", "EQ": "NE", "NE": "EQ"}


@functools.lru_cache(maxsize=4)
def _off_limits(module):
    """Reducers, which XLA restricts, and loops' counters, whose errors end in a hang and prove nothing."""
    found = {i for op in module.find(*REDUCING) for i in op.callee("to_apply")}
    for loop in module.find("while"):
        condition, body = loop.callee("condition"), loop.callee("body")
        found |= set(condition)
        for counter in condition.find("get-tuple-element"):
            if counter.users:
                found |= _ancestors(body.root.operands[counter.integer("index")])
    return found


def _ancestors(op):
    found, pending = {op}, [op]
    while pending:
        fresh = set(pending.pop().operands) - found
        found |= fresh
        pending += fresh
    return found


def _is_open(op):
    is_used = op.users or op.is_root
    return is_used and not op.shape.is_tuple and op not in _off_limits(op.computation.module)


def _is_number(op):
    return _is_open(op) and op.shape.dtype in NUMBERS


def _wrap(op, change):
    users, was_root = op.users, op.is_root
    changed = change(Builder(op.computation))
    for user in users:
        user.set_operands([changed if operand is op else operand for operand in user.operands])
    if was_root:
        op.computation.root = changed


def wrong_operand(op, chance):
    if not op.operands or op.opcode in STRUCTURE or not _is_open(op):
        return None
    index = chance.randrange(len(op.operands))
    old, earlier = op.operands[index], op.computation.instructions
    others = [x for x in earlier[: earlier.index(op)] if x.shape.bare == old.shape.bare and x is not old]
    if not others:
        return None
    op.set_operand(index, chance.choice(others))
    return f"operand {index} is {op.operands[index].name}"


def wrong_constant(op, chance):
    if op.opcode != "constant" or op.shape.rank or not _is_number(op):
        return None
    (value,) = constant_values(op)
    if not math.isfinite(value):
        return None
    if op.shape.dtype == "s32":
        op.payload = str(value + chance.choice((-1, 1)))
    else:
        smallest = 1 + max(2 * epsilon(op.shape.dtype), 1e-5)
        op.payload = str(value * chance.choice((smallest, 1.1, 0.5, 10)) or chance.choice((1e-6, 0.01)))
    return f"{value} is {op.payload}"


def wrong_sign(op, chance):
    if not _is_number(op):
        return None
    opcode = chance.choice(("negate", "negate", "abs"))
    _wrap(op, lambda b: b.op(opcode, op))
    return opcode


def wrong_group(op, chance):
    if op.opcode == "collective-permute":
        pairs = [list(pair) for pair in device_groups(op)]
        pairs = chance.choice(([pair[::-1] for pair in pairs], pairs[1:], pairs[:-1]))
        op.attrs["source_target_pairs"] = groups_text(pairs)
        return groups_text(pairs)
    if op.opcode == "all-reduce":
        groups = chance.choice(([[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 3], [1, 2]]))
    elif op.opcode in ("all-gather", "all-to-all", "reduce-scatter"):
        groups = chance.choice(([[1, 0, 2, 3]], [[0, 1, 3, 2]], [[3, 2, 1, 0]]))
    else:
        return None
    op.attrs["replica_groups"] = groups_text(groups)
    return groups_text(groups)


def wrong_offset(op, chance):
    if not _is_open(op):
        return None
    if op.opcode == "slice" and slice_bounds(op)[0][0] > 0:
        (start, limit, stride), *rest = slice_bounds(op)
        bounds = [(start - 1, limit - 1, stride), *rest]
        op.attrs["slice"] = "{" + ", ".join(f"[{a}:{b}:{c}]" for a, b, c in bounds) + "}"
        return "starts one early"
    if op.opcode == "iota":
        _wrap(op, lambda b: b.op("add", op, b.full(op.shape, 1)))
        return "starts at 1"
    if op.opcode in ("gather", "scatter"):
        index = 1
    elif op.opcode in ("dynamic-slice", "dynamic-update-slice"):
        whole, part = op.operands[0].shape, (op if op.opcode == "dynamic-slice" else op.operands[1]).shape
        cut = [d for d in range(whole.rank) if part.dims[d] < whole.dims[d]]
        if not cut:
            return None
        index = len(op.operands) - whole.rank + chance.choice(cut)
    else:
        return None
    b, offset, opcode = Builder(op.computation), op.operands[index], chance.choice(("add", "subtract"))
    op.set_operand(index, b.op(opcode, offset, b.full(offset.shape, 1)))
    return f"{opcode} 1 in operand {index}"


def wrong_type(op, chance):
    """An array makes a round trip through a type that can't hold it."""
    if not _is_number(op) or op.opcode in ("broadcast", "constant", "iota"):
        return None
    narrower = {"f32": ("bf16", "f16"), "bf16": ("f8e4m3fn", "f8e5m2"), "s32": ("bf16", "f32", "s16")}
    dtype = chance.choice(narrower[op.shape.dtype])
    _wrap(op, lambda b: b.convert(b.convert(op, dtype), op.shape.dtype))
    return f"through {dtype}"


def dropped_op(op, chance):
    alike = [x for x in op.operands if x.shape.bare == op.shape.bare]
    if not alike or op.opcode in (*STRUCTURE, "copy", "reshape") or not _is_open(op):
        return None
    kept = chance.choice(alike)
    op.computation.replace(op, kept)
    return f"{op.opcode} is {kept.name}"


def wrong_opcode(op, chance):
    if not _is_open(op):
        return None
    if op.opcode == "compare":
        op.attrs["direction"] = OTHER_DIRECTION[op.attrs["direction"]]
        return op.attrs["direction"]
    if op.opcode not in OTHER_OPCODE:
        return None
    op.opcode = OTHER_OPCODE[op.opcode]
    return op.opcode


KINDS = {
    "operand": wrong_operand,
    "constant": wrong_constant,
    "sign": wrong_sign,
    "group": wrong_group,
    "offset": wrong_offset,
    "type": wrong_type,
    "dropped op": dropped_op,
    "opcode": wrong_opcode,
}
