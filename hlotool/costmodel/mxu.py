"""The matrix unit: dots and convolutions as plain matmuls, and the time that they take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from hlotool.costmodel.layouts import SUBLANES
from hlotool.hlo import Instruction, Shape, attributes
from hlotool.hlo.attributes import WindowDimension
from hlotool.hlo.shape import dtype_bits, is_float, round_up
from hlotool.machine.machine import Machine

# The MXU multiplies bf16. It does f32 as several passes over pieces of the operands.
_F32_PASSES = {"default": 1, "high": 3, "highest": 6}
_PASSES_OF_WIDE_TYPES = {"f16": 1, "f64": 24, "c64": 4, "c128": 96, "s16": 4, "u16": 4}
_PASSES_OF_WIDE_INTEGERS = 10
_MOST_PACKED_FEATURES = 16  # a register's rows. On v6e, taps of 3 and 8 share passes, of 32 and 64 not


@dataclass(frozen=True, slots=True)
class Matmul:
    """`batch` independent products of m by k with k by n."""

    batch: float
    m: int
    n: int
    k: float
    """Fractional where a window hangs over the edge of its input."""
    lhs_dtype: str
    rhs_dtype: str
    precision: str = "default"
    letters: tuple[str, str, str] = ("", "", "")
    """For the two operands and the result, a letter for each dimension: b, m, n or k."""
    padding: float = 1
    """The products that are done for each that was asked for."""
    reads: tuple[float, float] = (1, 1)
    """How often the batch as a whole goes through each operand."""
    staging_bytes: float = 0
    """HBM traffic before and after it, which overlaps nothing."""
    taps: float = 1
    """The parts of k that a sliding window reads at different offsets."""
    groups: int = 1
    """Those of the batch that are groups of one convolution's features."""

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k / self.padding


def matmul_of(instruction: Instruction, lhs: Shape, rhs: Shape, result: Shape) -> Matmul:
    if instruction.attr("dim_labels"):
        return _convolution(instruction, lhs, rhs, result)
    return dot_matmul(
        lhs,
        rhs,
        (
            instruction.ints("lhs_batch_dims"),
            instruction.ints("rhs_batch_dims") + instruction.ints("rhs_group_dims"),
        ),
        (instruction.ints("lhs_contracting_dims"), instruction.ints("rhs_contracting_dims")),
        _precision(instruction),
    )


def dot_matmul(
    lhs: Shape,
    rhs: Shape,
    batch: Sequence[Sequence[int]],
    contracting: Sequence[Sequence[int]],
    precision: str = "default",
) -> Matmul:
    """`batch` and `contracting` each hold the dimensions of the two operands."""
    left, right = (
        "".join(
            "b" if d in batch[side] else "k" if d in contracting[side] else free for d in range(shape.rank)
        )
        for side, (shape, free) in enumerate([(lhs, "m"), (rhs, "n")])
    )
    result = "b" * left.count("b") + "m" * left.count("m") + "n" * right.count("n")
    sizes = [extent(lhs.dims, left, "b"), extent(lhs.dims, left, "m"), extent(rhs.dims, right, "n")]
    k = extent(lhs.dims, left, "k")
    return Matmul(sizes[0], sizes[1], sizes[2], k, lhs.dtype, rhs.dtype, precision, (left, right, result))


def extent(dims: Sequence[int], letters: str, letter: str) -> int:
    return math.prod(size for size, own in zip(dims, letters, strict=False) if own == letter)


def _convolution(convolution: Instruction, lhs: Shape, rhs: Shape, result: Shape) -> Matmul:
    """The TPU compiler writes every dot as a convolution, with its extra dimensions as windows."""
    labels = attributes.convolution_labels(convolution)
    inputs = dict(zip(labels.lhs, lhs.dims, strict=False))
    kernel = dict(zip(labels.rhs, rhs.dims, strict=False))
    outputs = dict(zip(labels.output, result.dims, strict=False))
    groups = max(
        convolution.integer("feature_group_count", 1) * convolution.integer("batch_group_count", 1), 1
    )
    batch, m, n, k = groups, outputs["b"], kernel["o"] // groups, float(kernel["i"])
    letters = {"b": "m", "o": "n", "i": "k"}
    sliding = 1.0
    for label, window in zip(labels.spatial, attributes.window(convolution), strict=False):
        size, count = inputs[label], outputs[label]
        taps = _taps(window, size, count)
        if window.size > 1 and taps == count == window.size and size in (1, count):
            # Each output meets one tap of the kernel, and either the one input or its own.
            letters[label] = "n" if size == 1 else "b"
            batch, n = (batch, n * count) if size == 1 else (batch * count, n)
        else:
            letters[label] = "k" if count == 1 else "m"
            m, k = m * count, k * taps / max(count, 1)
            if window.size < count and taps:
                sliding *= taps / count
    left, right, out = (
        "".join(feature if label == "f" else letters.get(label, "m") for label in side)
        for side, feature in [(labels.lhs, "k"), (labels.rhs, "k"), (labels.output, "n")]
    )
    precision, order = _precision(convolution), (left, right, out)
    return Matmul(batch, m, n, k, lhs.dtype, rhs.dtype, precision, order, taps=sliding, groups=groups)


@lru_cache(maxsize=4096)
def _taps(window: WindowDimension, size: int, outputs: int) -> int:
    """The pairs of an output and a window position that land on data, not on padding or a hole."""
    stride, dilation, last = window.stride, window.base_dilation, (size - 1) * window.base_dilation
    common = math.gcd(stride, dilation)
    period = dilation // common
    inverse = pow(stride // common, -1, period)
    total = 0
    for position in range(min(window.size, 1 << 20)):
        offset = position * window.window_dilation - window.pad_low
        # Count the o for which 0 <= o * stride + offset <= last is a multiple of the dilation.
        low, high = max(-(offset // stride), 0), min((last - offset) // stride, outputs - 1)
        if low <= high and offset % common == 0:
            residue = -offset // common * inverse % period
            total += (high - residue) // period - (low - 1 - residue) // period
    return total


def _precision(instruction: Instruction) -> str:
    algorithm = instruction.attr("algorithm") or ""
    if algorithm.endswith(("_x3", "_x6", "_x9", "f32_f32_f32")):
        return "high" if algorithm.endswith("_x3") else "highest"
    asked = (instruction.attr("operand_precision") or "").lower()
    return "highest" if "highest" in asked else "high" if "high" in asked else "default"


def speedup(matmul: Matmul, machine: Machine) -> float:
    """Its rate over that of bf16. The wider operand decides."""
    return min(_speedup(dtype, matmul.precision, machine) for dtype in (matmul.lhs_dtype, matmul.rhs_dtype))


def _speedup(dtype: str, precision: str, machine: Machine) -> float:
    bits, chip = dtype_bits(dtype), machine.chip
    if dtype == "f32":
        return 1 / _F32_PASSES.get(precision, 1)
    if dtype in _PASSES_OF_WIDE_TYPES:
        return 1 / _PASSES_OF_WIDE_TYPES[dtype]
    if is_float(dtype) or dtype == "pred":
        return chip.fp8_speedup if bits <= 8 and dtype != "pred" else 1
    return 1 / _PASSES_OF_WIDE_INTEGERS if bits > 8 else chip.int8_speedup if bits > 4 else chip.int4_speedup


def mxu_seconds(matmul: Matmul, machine: Machine, *, may_swap: bool = True) -> float:
    """One operand is held in the array, padded to its side, while the other's rows stream through.

    The compiler holds whichever wastes less. A kernel's author has chosen already.
    """
    chip = machine.chip
    side = chip.mxu_side
    batch, n, k = _passes(matmul, side) if may_swap else (matmul.batch, matmul.n, math.ceil(matmul.k))
    held = round_up(matmul.m, SUBLANES) * round_up(n, side)
    if may_swap:
        held = min(held, round_up(n, SUBLANES) * round_up(matmul.m, side))
    rate = chip.peak_bf16_flops / chip.cores * machine.compute_cores * speedup(matmul, machine)
    return 2 * batch * held * round_up(k, side) / (rate * chip.mxu_efficiency)


def _passes(matmul: Matmul, side: int) -> tuple[float, int, int]:
    """The batch, n and k of the products that the compiler makes of it."""
    batch, n, k = matmul.batch, matmul.n, math.ceil(round(matmul.k / matmul.taps, 6))
    if matmul.groups > 1:
        # Groups lie along the array's diagonal, and the rest of it multiplies by zero.
        rounds = math.ceil(matmul.groups / max(side // max(n, k, 1), 1))
        together = math.ceil(matmul.groups / rounds)
        batch, n, k = batch / matmul.groups * rounds, n * together, k * together
    elif batch > 1 and 0 < k * n < side:
        batch = max(batch / side * k * n, 1)  # too small for a pass each
    if k <= _MOST_PACKED_FEATURES:
        return batch, n, math.ceil(round(k * matmul.taps, 6))
    return batch * matmul.taps, n, k  # each tap reads the input at another offset
