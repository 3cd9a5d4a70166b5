"""Ops that the compiler runs as routines of their own: indexing, sorting, transforms and solves."""

from __future__ import annotations

import math

from hlotool.costmodel.layouts import LANES, SUBLANES
from hlotool.costmodel.region import Node
from hlotool.costmodel.vpu import REGISTER_ELEMENTS, Rule, VectorWork, lane_dimension, reducer_ops
from hlotool.hlo import Shape

# Each rests on one or two published times: top-k and element gathers on v6e (SJTU-IFS/pallas-kernel-corpus,
# oliverdutton/fast_exact_topk_tpu), a reversal and a vmapped update (openxla/xla), and an FFT on 7x.
_COMPARE_CYCLES = 4.4  # to carry a register through one pass of a top-k or one stage of a sort
_LANE_WAIT_CYCLES = 41  # for a result that crosses lanes, where the next step needs it
_PICK_CYCLES = 17  # for the scalar unit to find one element's lane and move it
_REVERSE_CYCLES = 7  # to turn one lane to its place and select it
_SPLIT_CYCLES = 93  # for each register of a part of an array of complex numbers
_OPS_IN_A_TRIP = 7  # the index, its bounds, two slices, the update and the count
_F32_PASSES = 6  # through the MXU, at full precision


def index_count(node: Node, indices: Shape) -> int:
    vector = node.instruction.integer("index_vector_dim", indices.rank)
    return math.prod(size for d, size in enumerate(indices.dims) if d != vector)


def slides(array: Shape, window: list[int], indexed: tuple[int, ...]) -> bool:
    """Whether the index places a stretch of a dimension, as in `vmap` of a dynamic slice. That is a loop."""
    return any(1 < window[d] < array.dims[d] for d in indexed)


def _gather(node: Node) -> VectorWork:
    table, count = node.operands[0].shape, node.shape.element_count
    rows, window = index_count(node, node.operands[1].shape), list(node.instruction.ints("slice_sizes"))
    work = VectorWork(0, count, indices=rows)
    if rows > 1 and slides(table, window, node.instruction.ints("start_index_map")):
        work.ops_started = rows * _OPS_IN_A_TRIP
    elif count <= rows:
        work.cycles = rows * _PICK_CYCLES
    else:
        work.gathered_rows, work.gathered_pieces = rows, rows * math.ceil(count / rows / LANES)
        work.table_bytes = 0 if table.memory_space else table.size_bytes
    return work


def scatter_window(node: Node) -> list[int]:
    """How much of each dimension one update covers."""
    target, updates, op = node.operands[0].shape, node.operands[-1].shape, node.instruction
    absent = op.ints("inserted_window_dims") + op.ints("input_batching_dims")
    sizes = (updates.dims[d] for d in op.ints("update_window_dims"))
    return [1 if d in absent else next(sizes) for d in range(target.rank)]


def _scatter(node: Node) -> VectorWork:
    target, updates, op = node.operands[0].shape, node.operands[-1].shape, node.instruction
    rows, count = index_count(node, node.operands[len(node.operands) // 2].shape), updates.element_count
    work = VectorWork(count, count * reducer_ops(node), indices=2 * rows)  # each is read, then written
    if rows > 1 and slides(target, scatter_window(node), op.ints("scatter_dims_to_operand_dims")):
        work.ops_started = rows * _OPS_IN_A_TRIP
    else:
        work.scattered_rows, work.scattered_pieces = rows, rows * math.ceil(count / max(rows, 1) / LANES)
    return work


def _passes(keys: Shape, length: int, passes: float, arrays: int, *, along_lanes: bool) -> VectorWork:
    """Passes over rows of `length`. Along lanes, eight rows go at once, and each pass waits for the last."""
    count, rows = keys.element_count, keys.element_count // max(length, 1)
    registers, waits = count / REGISTER_ELEMENTS, 0
    if along_lanes:
        waits = math.ceil(rows / SUBLANES)
        registers = registers if rows == 1 else waits * math.ceil(length / LANES)
    cycles = passes * (registers * arrays * _COMPARE_CYCLES + waits * _LANE_WAIT_CYCLES)
    if waits == 1:
        return VectorWork(count * passes, one_core_cycles=cycles)
    return VectorWork(count * passes, cycles=cycles)


def _bitonic_stages(length: int) -> int:
    levels = max(length - 1, 0).bit_length()
    return levels * (levels + 1) // 2


def _sort(node: Node) -> VectorWork:
    keys = node.operands[0].shape
    if not keys.dims:
        return VectorWork()
    along = (node.instruction.ints("dimensions") or (keys.rank - 1,))[0]
    length, along_lanes = keys.dims[along], along == lane_dimension(keys)
    return _passes(keys, length, _bitonic_stages(length), len(node.operands), along_lanes=along_lanes)


def top_k(node: Node) -> VectorWork:
    """A matrix takes a pass for each result, unless a sort is faster. Any higher rank is sorted."""
    keys, wanted = node.operands[0].shape, next(node.shape.leaves()).dims[-1]
    length = keys.dims[-1]
    # In the compiled steps the last two dimensions change places, where that fills the lanes.
    along_lanes = keys.rank <= 2 or keys.dims[-2] < LANES
    ways = [_passes(keys, length, _bitonic_stages(length), 2, along_lanes=along_lanes)]
    if keys.rank <= 2:
        ways.append(_passes(keys, length, wanted, 1, along_lanes=True))
    return min(ways, key=lambda way: way.cycles + way.one_core_cycles)


def _reverse(node: Node) -> VectorWork:
    """Lanes can only be rotated. A reversal keeps the last dimension along them, unless it is a window's."""
    shape, flipped = node.shape, node.instruction.ints("dimensions")
    is_last = shape.rank - 1 in flipped and shape.dims[-1] > SUBLANES
    crosses = is_last or (lane_dimension(shape) in flipped and not node.sides)
    count = shape.element_count
    return VectorWork(0, count, cycles=count / SUBLANES * _REVERSE_CYCLES if crosses else 0)


def _fft(node: Node) -> VectorWork:
    """Each factor of up to 128 points is a product with its Fourier matrix, which is four real ones."""
    lengths = node.instruction.ints("fft_length")
    count = max(node.shape.element_count, node.operands[0].shape.element_count)
    factors = sum(math.ceil(math.log2(max(length, 1)) / math.log2(LANES)) for length in lengths)
    flops = 5 * count * sum(math.log2(max(length, 1)) for length in lengths)
    return VectorWork(flops, 6 * count * factors, matrix_rows=4 * _F32_PASSES * factors * count / LANES)


def complex_parts(node: Node) -> VectorWork:
    """Taking one part out of an array of 64-bit elements, or joining the two."""
    return VectorWork(cycles=node.shape.element_count / REGISTER_ELEMENTS * _SPLIT_CYCLES)


def _factorisation(node: Node) -> VectorWork:
    """Blocks on the diagonal go a row at a time, and the rest is matmuls. Nothing measures this."""
    matrix = node.operands[0].shape
    side = matrix.dims[-1]
    block, rows = min(side, LANES), matrix.element_count / max(side, 1)
    row_cycles = _LANE_WAIT_CYCLES + math.ceil(block / SUBLANES) * _COMPARE_CYCLES
    flops = node.shape.element_count * side / (3 if node.opcode == "cholesky" else 1)
    return VectorWork(flops, cycles=rows * row_cycles, matrix_rows=_F32_PASSES * flops / (block * LANES or 1))


def _by_panels(node: Node) -> VectorWork:
    """QR or LU: each column is reduced, then applied to its panel, and the rest is matmuls."""
    matrix = node.operands[0].shape
    steps = min(matrix.dims[-2:])
    # Reflectors are already there, and only a block's square is filled a column at a time.
    height = min(steps, LANES) if node.target == _REFLECTORS else matrix.dims[-2]
    columns = math.prod(matrix.dims[:-2]) * steps
    flops = columns * steps * (max(matrix.dims[-2:]) - steps / 3) * (1 if node.target == _LU else 2)
    cycles = columns * (2 * _LANE_WAIT_CYCLES + math.ceil(height / SUBLANES) * _COMPARE_CYCLES)
    return VectorWork(flops, cycles=cycles, matrix_rows=_F32_PASSES * flops / (2 * LANES * LANES))


def _jacobi(node: Node) -> VectorWork:
    """A sweep is a round for each column, which rotates the matrix on both sides, and the eigenvectors."""
    matrix = node.operands[0].shape
    rounds = matrix.dims[-1] * matrix.dims[-1].bit_length()  # sweeps grow as the logarithm of the side
    flops = 9 * matrix.element_count * rounds
    return VectorWork(flops, flops, one_core_cycles=rounds * 2 * _LANE_WAIT_CYCLES)


_LU, _REFLECTORS = "LuDecomposition", "ProductOfElementaryHouseholderReflectors"
# The custom calls of jax.numpy.linalg. Nothing measures them.
DECOMPOSITIONS: dict[str, Rule] = {
    "Eigh": _jacobi,
    _LU: _by_panels,
    _REFLECTORS: _by_panels,
    "Qr": _by_panels,
}

RULES: dict[str, Rule] = {
    "cholesky": _factorisation,
    "fft": _fft,
    "gather": _gather,
    "reverse": _reverse,
    "scatter": _scatter,
    "sort": _sort,
    "topk": top_k,
    "triangular-solve": _factorisation,
}
