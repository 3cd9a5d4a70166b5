"""The vector unit and its helpers: what each opcode asks of them, and how long that takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hlotool.costmodel.layouts import LANES, SUBLANES, has_tiles
from hlotool.costmodel.region import Node
from hlotool.hlo import Shape, attributes, opcodes
from hlotool.hlo.shape import dtype_bits, is_float
from hlotool.machine.machine import Machine

REGISTER_ELEMENTS = SUBLANES * LANES
_CYCLES_PER_CROSS_LANE_REGISTER = 2.5  # reductions and transposes in 7x profiles (vllm-project/tpu-inference)
_IN_REGISTERS = opcodes.ELEMENTWISE | opcodes.MATMUL | {"broadcast", "reduce"}
_WIDENED_FROM_BF16 = '"original_type":"BF16"'  # by the compiler, which then keeps the lower precision
_RANDOM_OPS = 30  # about ten rounds of add, rotate and xor for each word
_FP8_CONVERSION_OPS = 12  # the compiler takes 7 to 20, by the direction and the chip


class _Routine(NamedTuple):
    """What the TPU compiler emits for one element, counted in its final code."""

    ops: int
    transcendentals: int = 1
    software_ops: int = 0


_ROUTINES = {
    "cbrt": _Routine(10, 2, 7),
    "erf": _Routine(1, 1, 37),
    "exponential-minus-one": _Routine(8, 2),
    "log-plus-one": _Routine(9),
    "logistic": _Routine(4, 2),
    "power": _Routine(38, 2, 40),
    "remainder": _Routine(12, 1, 11),
    "rsqrt": _Routine(1, 1, 8),
    "sqrt": _Routine(8, 1, 5),
    **dict.fromkeys(("exp2", "log2", "tanh"), _Routine(1)),
    **dict.fromkeys(("acos", "asin", "atan2"), _Routine(44, 1, 12)),
    **dict.fromkeys(("cosine", "sine", "tan"), _Routine(96, 2, 52)),
}
_LOOKUP = _Routine(2)
_F32_DIVIDE = _Routine(2, 1, 12)
_INTEGER_DIVIDE = _Routine(293, 0)  # a bit at a time
_INTEGER_DIVIDE_BY_CONSTANT = _Routine(20, 0)


@dataclass(slots=True)
class VectorWork:
    """Counts of elements."""

    flops: float = 0
    """Arithmetic as the program asks for it."""
    ops: float = 0
    """What the ALUs execute for that, with conversions, selects and shuffles."""
    transcendentals: float = 0
    cross_lane: float = 0
    bf16_ops: float = 0
    """Those of `ops` that later chips do two to a lane."""
    software_ops: float = 0
    """Further ops on a chip with `vpu_software_math`."""
    fp8_ops: float = 0
    """Further ops on a chip that has no FP8."""

    # What routines do besides. None of it overlaps the above, and these aren't counts of elements.
    cycles: float = 0
    one_core_cycles: float = 0
    matrix_rows: float = 0
    """Rows that pass through the MXU, against one tile."""
    ops_started: float = 0
    """Small ops, in a loop that the compiler makes."""
    indices: float = 0
    """All places that are read or written by index."""
    gathered_rows: float = 0
    gathered_pieces: float = 0
    """Stretches of a row, a register wide."""
    table_bytes: float = 0
    """Of what rows are gathered from, if it is in HBM."""
    scattered_rows: float = 0
    scattered_pieces: float = 0

    def add(self, other: VectorWork, times: float = 1) -> None:
        self.flops += times * other.flops
        self.ops += times * other.ops
        self.transcendentals += times * other.transcendentals
        self.cross_lane += times * other.cross_lane
        self.bf16_ops += times * other.bf16_ops
        self.software_ops += times * other.software_ops
        self.fp8_ops += times * other.fp8_ops
        if other.cycles or other.one_core_cycles or other.matrix_rows or other.indices:
            for name in _OF_ROUTINES:
                setattr(self, name, getattr(self, name) + times * getattr(other, name))


_OF_ROUTINES = VectorWork.__slots__[VectorWork.__slots__.index("cycles") :]


def vector_seconds(work: VectorWork, machine: Machine, efficiency: float) -> float:
    chip = machine.chip
    ops = work.ops - work.bf16_ops * (1 - 1 / chip.vpu_bf16_speedup)
    if chip.vpu_software_math:
        ops += work.software_ops
    if chip.fp8_speedup <= 1:
        ops += work.fp8_ops
    # The ALUs, the transcendental unit and the cross-lane unit each have their own slots in a bundle.
    cycles = max(
        ops / chip.vpu_alus,
        work.transcendentals * chip.vpu_transcendental_cycles,
        work.cross_lane * _CYCLES_PER_CROSS_LANE_REGISTER,
    )
    arithmetic = cycles / (REGISTER_ELEMENTS * chip.clock_hz * efficiency)
    return arithmetic / machine.compute_cores + _routine_seconds(work, machine)


def _routine_seconds(work: VectorWork, machine: Machine) -> float:
    chip = machine.chip
    # A table that fits in VMEM is read whole. Of a larger one, DMAs fetch each row piece by piece.
    fetched = work.gathered_pieces if work.table_bytes > machine.vmem_limit else 0
    shared = (
        work.cycles / chip.clock_hz
        + work.matrix_rows * 2 * chip.mxu_side**2 * chip.cores / (chip.peak_bf16_flops * chip.mxu_efficiency)
        + work.gathered_rows * chip.gather_row_seconds
        + fetched * chip.gather_piece_seconds
    )
    # A scatter takes each row in turn, on one core, since two indices may be equal.
    return (
        shared / machine.compute_cores
        + work.one_core_cycles / chip.clock_hz
        + work.ops_started * chip.op_seconds
        + work.scattered_rows * chip.scatter_row_seconds
        + work.scattered_pieces * chip.scatter_piece_seconds
    )


_NONE = VectorWork()


def _nothing(node: Node) -> VectorWork:
    return _NONE


def _arithmetic(node: Node) -> VectorWork:
    count = node.shape.element_count
    ops = count * max(dtype_bits(node.shape.dtype) // 32, 1) ** 2
    return VectorWork(count, ops, bf16_ops=ops if node.shape.dtype == "bf16" else 0)


def _multiply_add(node: Node) -> VectorWork:
    """The ALUs have no fused form."""
    work = _arithmetic(node)
    work.add(_arithmetic(node))
    return work


def _one_op(node: Node) -> VectorWork:
    return VectorWork(0, node.shape.element_count)


def _convert(node: Node) -> VectorWork:
    """Registers hold f32, so bf16 costs only to unpack as it is loaded, and to pack two to a word."""
    source = node.operands[0]
    types = source.shape.dtype, node.shape.dtype
    if types == ("bf16", "f32") and source.opcode in _IN_REGISTERS:
        return _NONE
    count, has_fp8 = node.shape.element_count, any(dtype.startswith("f8") for dtype in types)
    ops = count / (2 if types == ("f32", "bf16") else 1)
    return VectorWork(0, ops, fp8_ops=_FP8_CONVERSION_OPS * count if has_fp8 else 0)


def _run(routine: _Routine, node: Node) -> VectorWork:
    count = node.shape.element_count
    ops, transcendentals, software_ops = (count * each for each in routine)
    return VectorWork(count, ops, transcendentals, software_ops=software_ops)


def _transcendental(node: Node) -> VectorWork:
    return _run(_ROUTINES.get(node.opcode, _LOOKUP), node)


def _divide(node: Node) -> VectorWork:
    is_repeated = node.operands[1].opcode == "broadcast"
    if not is_float(node.shape.dtype):
        return _run(_INTEGER_DIVIDE_BY_CONSTANT if is_repeated else _INTEGER_DIVIDE, node)
    if node.opcode == "remainder":
        return _transcendental(node)
    if is_repeated:  # the reciprocal is taken once
        return _arithmetic(node)
    is_bf16 = node.shape.dtype == "bf16" or node.instruction.mentions(_WIDENED_FROM_BF16)
    return _run(_LOOKUP if is_bf16 else _F32_DIVIDE, node)


def reducer_ops(node: Node) -> int:
    body = (inner for callee in node.instruction.callees for inner in callee.instructions)
    return max(sum(inner.opcode in opcodes.ELEMENTWISE for inner in body), 1)


def _reduce(node: Node) -> VectorWork:
    source = node.operands[0].shape
    results = next(node.shape.leaves()).element_count
    ops = reducer_ops(node)
    along_lanes = bool(source.dims) and source.minor_to_major[0] in node.instruction.ints("dimensions")
    cross_lane = min(results * LANES, source.element_count) if along_lanes else 0
    return VectorWork(max(source.element_count - results, 0) * ops, source.element_count * ops, 0, cross_lane)


def _reduce_window(node: Node) -> VectorWork:
    windowed = node.operands[1].shape if node.opcode == "select-and-scatter" else next(node.shape.leaves())
    sizes = zip(attributes.window(node.instruction), node.operands[0].shape.dims, strict=False)
    taps = math.prod(_window_taps(window, size) for window, size in sizes)
    ops = windowed.element_count * max(taps - 1, 1) * reducer_ops(node)
    return VectorWork(ops, ops)


def _window_taps(window: attributes.WindowDimension, size: int) -> int:
    if size > 1 and min(window.pad_low, window.pad_high) >= size - 1 and window.size >= 2 * size - 1:
        return 2  # every window covers the whole row: the compiler's way to write a reduce and a broadcast
    # It splits any other long window, as of a cumulative sum, into levels of at most 128.
    return min(window.size, LANES)


def lane_dimension(shape: Shape) -> int:
    return next((d for d in shape.minor_to_major if shape.dims[d] > 1), -1)


def _relayout(node: Node) -> VectorWork:
    """A copy, transpose or reshape crosses lanes if another dimension ends up along them."""
    source, result = node.operands[0].shape, node.shape
    if result.is_tuple or not (has_tiles(source) and has_tiles(result)):
        return _NONE
    before, after = lane_dimension(source), lane_dimension(result)
    if node.opcode == "reshape" and min(before, after) >= 0:
        crosses = source.dims[before] != result.dims[after]
    else:
        order = node.instruction.ints("dimensions") if node.opcode == "transpose" else ()
        crosses = before != (order[after] if order else after)
    words = result.unpadded_bytes / 4
    return VectorWork(0, words, 0, max(words, result.element_count) if crosses else 0)  # unpacked to cross


def _broadcast(node: Node) -> VectorWork:
    """Filling a row of lanes from one value crosses them, once for the row."""
    values = node.operands[0].shape.element_count
    if values == 1 or lane_dimension(node.shape) in node.instruction.ints("dimensions"):
        return _NONE
    return VectorWork(cross_lane=min(values * LANES, node.shape.element_count))


def _rotation(node: Node) -> VectorWork:
    count = node.shape.element_count
    along_lanes = lane_dimension(node.shape) in node.instruction.ints("dimensions")
    return VectorWork(0, count, 0, count if along_lanes else 0)


def _random(node: Node) -> VectorWork:
    return VectorWork(0, _RANDOM_OPS * node.shape.unpadded_bytes / 4)


def _normalisation(node: Node) -> VectorWork:
    flops = 8 * node.operands[0].shape.element_count
    return VectorWork(flops, flops)


def _mapped(node: Node) -> VectorWork:
    flops = max((operand.shape.element_count for operand in node.operands), default=0) * reducer_ops(node)
    return VectorWork(flops, flops)


Rule = Callable[[Node], VectorWork]


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# Traits give the usual rule. The later entries are the opcodes that are unlike the rest of their family.
RULES: dict[str, Rule] = {
    **dict.fromkeys(opcodes.MOVES | opcodes.FREE, _nothing),
    **_each(_nothing, "bitcast-convert input rng-get-and-update-state"),
    **dict.fromkeys(opcodes.ELEMENTWISE, _arithmetic),
    **dict.fromkeys(opcodes.TRANSCENDENTAL, _transcendental),
    **_each(_divide, "divide remainder"),
    **_each(_one_op, "iota reduce-precision"),
    **_each(_relayout, "copy dynamic-reshape reshape transpose"),
    **_each(_reduce_window, "reduce-window select-and-scatter"),
    **_each(_random, "rng rng-bit-generator"),
    **_each(_normalisation, "batch-norm-grad batch-norm-inference batch-norm-training"),
    **_each(_mapped, "map scan"),
    "convert": _convert,
    "fma": _multiply_add,
    "shuffle": _rotation,
    "reduce": _reduce,
    "broadcast": _broadcast,
}
