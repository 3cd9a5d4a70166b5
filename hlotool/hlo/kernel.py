"""A Pallas kernel as plain data: its grid, its buffers, and its body boiled down to what decides its cost.

Vector arithmetic is only counted (`Work`). Scalar arithmetic is kept whole, because it decides which
branches run, how long loops are and which blocks are fetched.
"""

from __future__ import annotations

from dataclasses import dataclass

#: An integer constant, the name of a scalar variable, or None for what can't be followed (vectors, floats).
Value = int | str | None


def grid_index(axis: int) -> str:
    """The variable that holds the position along a grid axis."""
    return f"index{axis}"


def grid_size(axis: int) -> str:
    """The variable that holds the length of a grid axis."""
    return f"size{axis}"


@dataclass(frozen=True, slots=True)
class Matmul:
    """`count` products of an m x k and a k x n matrix. Types have their HLO names."""

    m: int
    k: int
    n: int
    lhs_dtype: str
    rhs_dtype: str
    precision: str | None = None  # "highest" where the kernel asks for full f32
    count: float = 1

    @property
    def flops(self) -> float:
        return 2 * self.m * self.k * self.n * self.count


@dataclass(frozen=True, slots=True)
class Work:
    """The vector and matrix work of one pass through a region, without the regions inside it."""

    matmuls: tuple[Matmul, ...] = ()
    vector_ops: int = 0
    transcendentals: int = 0
    cross_lane_elements: int = 0


@dataclass(frozen=True, slots=True)
class Scalar:
    """Integer arithmetic. `op` is MLIR's name (`addi`), or a comparison's predicate (`slt`)."""

    result: str
    op: str
    operands: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Load:
    result: str
    buffer: int
    indices: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Store:
    value: Value
    buffer: int
    indices: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Copy:
    """A DMA that the kernel starts itself. `source` and `target` index `Kernel.buffers`."""

    source: int
    target: int
    dims: tuple[Value, ...]
    bits: int
    remote: bool = False
    semaphore: int | None = None  # its buffer, if that holds only one: a pipeline has one for each slot


@dataclass(frozen=True, slots=True)
class Wait:
    """For the copies that signal a `Copy.semaphore`."""

    semaphore: int


@dataclass(frozen=True, slots=True)
class Region:
    arguments: tuple[str, ...] = ()
    statements: tuple[Statement, ...] = ()
    yields: tuple[Value, ...] = ()
    work: Work = Work()


@dataclass(frozen=True, slots=True)
class If:
    results: tuple[str, ...]
    condition: Value
    then: Region
    otherwise: Region


@dataclass(frozen=True, slots=True)
class For:
    """The body's arguments are the counter and then the carried values."""

    results: tuple[str, ...]
    bounds: tuple[Value, ...]  # start, stop, step
    initial: tuple[Value, ...]
    body: Region


@dataclass(frozen=True, slots=True)
class While:
    """`test` yields whether to go on and then the body's arguments, which are also the results."""

    results: tuple[str, ...]
    initial: tuple[Value, ...]
    test: Region
    body: Region


Statement = Scalar | Load | Store | Copy | Wait | If | For | While | Region


@dataclass(frozen=True, slots=True)
class Buffer:
    """Memory as the kernel sees it: one block of an operand or result, a whole one, or scratch."""

    dims: tuple[int, ...]
    dtype: str
    bits: int
    space: str  # "vmem", "smem", "hbm", "semaphore_mem", ...
    index_map: Region | None = None  # yields the block's position; None if there is only one
    axes: tuple[int, ...] = ()  # the grid axes on which that position depends
    copies: int = 1  # 2 when double-buffered
    overlapping: bool = False  # positions count elements, not blocks


@dataclass(frozen=True, slots=True)
class MaskHints:
    """What the body does to vectors of positions, which is how attention computes a mask."""

    ordered: bool = False  # compares them with < or >
    subtracted: tuple[int, ...] = ()  # constants, as for a window's reach to the left
    added: tuple[int, ...] = ()
    divisors: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """`buffers` are the call's operands (after any grid sizes), its results, scratch, then allocations."""

    name: str
    grid: tuple[int | None, ...]  # None: the size is an operand of the call
    semantics: tuple[str, ...]  # for each axis: "parallel", "arbitrary", ...
    buffers: tuple[Buffer, ...]
    arguments: int  # how many of the buffers are passed in
    prefetched: int  # how many of the first are tables in scalar memory
    body: Region
    scopes: tuple[tuple[int, ...], ...] = ()  # sets of allocations that exist together
    core: str = "tensorcore"  # or "sparsecore"
    mask_hints: MaskHints = MaskHints()
