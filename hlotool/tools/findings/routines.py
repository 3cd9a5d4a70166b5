"""Indexing, sorting, reversals and solves, each timed against the other ways to write it.

A form is HLO with the same sizes, for the predicted compiler to time. It needn't compute the same values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

from hlotool.compiler import estimate_once_compiled
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.layouts import LANES
from hlotool.costmodel.model import CostModel
from hlotool.costmodel.region import Node
from hlotool.costmodel.routines import DECOMPOSITIONS, index_count, scatter_window, slides
from hlotool.hlo import parse
from hlotool.hlo.attributes import reducer_opcode
from hlotool.machine.machine import Machine
from hlotool.tools.findings.step import LEAST_SHARE, Flaw, Step, lasting

SPLITTING = "splitting of 64-bit elements"
# What is left to say where no form is faster.
ROUTINES = {
    "gather": "A gather pays for every index: take fewer and whole rows, or use a slice or a mask.",
    "scatter": "A scatter, as of a vmapped update, takes its updates one by one: "
    "make them fewer and whole rows, or combine those of "
    "one index first.",
    "reverse": "Reverse another axis than the last, or store the array reversed.",
    "top-k": "Use jax.lax.approx_max_k if nearly all of the largest will do, or choose among fewer.",
    "sort": "Sort fewer or shorter rows, or use jax.lax.top_k if only the first few are needed.",
    "triangular-solve": "It goes a row at a time: use smaller matrices, or invert once and multiply.",
    "cholesky": "It goes a row at a time: use smaller matrices, or an iteration of matmuls.",
    "decomposition": "QR, LU and eigh go a column at a time: use smaller matrices, decompose less often, or "
    "use an iteration of matmuls.",
    SPLITTING: "A TPU holds a complex or 64-bit array as two of 32 bits, and splits and joins arguments and "
    "results: pass real and imaginary parts apart, and use no f64 or int64.",
    "fft": "For a short axis multiply with the Fourier matrix, and keep real and imaginary parts apart.",
}
_OTHER_NAMES = {"topk": "top-k", "TopK": "top-k", "InvertDiagBlocksLowerTriangular": "triangular-solve"}
_OTHER_NAMES |= dict.fromkeys(("X64Combine", "X64SplitHigh", "X64SplitLow"), SPLITTING)
_OTHER_NAMES |= dict.fromkeys(DECOMPOSITIONS, "decomposition")
_WORTH_REWRITING = 0.75  # of its time, at most
_MOST_KINDS = 8
_LARGEST_FORM = 1 << 40  # elements
_ADD = "add { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }"
_EXACT = "operand_precision={highest,highest}"

_Forms = Iterator[tuple[str, str]]  # the remedy, and the form


def routine_of(step: Step, op: OpEstimate) -> tuple[str, Node] | None:
    named = ((_OTHER_NAMES.get(node.target or node.opcode, node.opcode), node) for node in step.nodes(op))
    return next((pair for pair in named if pair[0] in ROUTINES), None)


def slow_routines(step: Step) -> Iterator[Flaw]:
    alike: dict[object, list[tuple[OpEstimate, str, Node]]] = {}
    for op in step.ops:
        if op.resource == "vpu" and (routine := routine_of(step, op)) and routine[1].opcode in _FORMS:
            alike.setdefault((routine[0], op.cost), []).append((op, *routine))
    shares = {key: step.share_of(op for op, _, _ in group) for key, group in alike.items()}
    for key in sorted(alike, key=lambda key: -shares[key])[:_MOST_KINDS]:
        first, name, node = alike[key][0]
        forms = _FORMS[node.opcode](node) if shares[key] >= LEAST_SHARE and not _is_empty(node) else ()
        timed = [(_seconds(form, step.machine), remedy) for remedy, form in forms]
        seconds, remedy = min(timed, default=(math.inf, ""))
        if (seconds := max(seconds, first.cost.hbm_seconds)) < _WORTH_REWRITING * first.cost.seconds:
            for op, _, _ in alike[key]:
                title = (
                    f"The {name} of {node.operands[0].shape.bare} in {op.name} takes "
                    f"{op.cost.seconds / seconds:.1f} times as long as another form"
                )
                yield Flaw("slow-op", op.instruction, title, remedy, lasting(op, seconds))


def _is_empty(node: Node) -> bool:
    return not all(leaf.element_count for each in (node, *node.operands) for leaf in each.shape.leaves())


@lru_cache(maxsize=256)
def _seconds(form: str, machine: Machine) -> float:
    module = parse(f"HloModule form\n{_ADD}\nENTRY main {{\n{form}\n}}")
    if any(each.shape.element_count > _LARGEST_FORM for each in module.entry if not each.shape.is_tuple):
        return math.inf
    timed = estimate_once_compiled(module, CostModel(machine))
    # In the step, what is written in place needs no copy.
    return timed.step_seconds - sum(op.step_seconds for op in timed.ops if op.instruction.opcode == "copy")


def _gather(node: Node) -> _Forms:
    table, op = node.operands[0].shape, node.instruction
    rows, window = index_count(node, node.operands[1].shape), list(op.ints("slice_sizes"))
    indexed, width = op.ints("start_index_map"), math.prod(window)
    choices = math.prod(table.dims[d] for d in indexed if window[d] < table.dims[d])
    if slides(table, window, indexed):
        stretch = math.prod(window[d] for d in indexed if window[d] < table.dims[d])
        yield (
            "A vmapped dynamic_slice is a loop. Index each position: x[rows[:, None], start[:, None] + "
            "jnp.arange(size)].",
            f"""t = f32[{table.element_count // (width // stretch)},{width // stretch}] parameter(0)
            i = s32[{rows * stretch},1] parameter(1)
            y = f32[{rows * stretch},{width // stretch}] gather(t, i), offset_dims={{1}},
              collapsed_slice_dims={{0}}, start_index_map={{0}}, index_vector_dim=1,
              slice_sizes={{1,{width // stretch}}}""",
        )
    elif width == 1:
        own = table.element_count >= rows * choices
        yield (
            f"Pick with a mask: (x * jax.nn.one_hot(index, {choices})).sum(-1).",
            f"""{_one_hot(rows, choices, "f32")}
            t = f32[{f"{rows}," * own}{choices}] parameter(1)
            x = f32[{rows},{choices}] broadcast(t), dimensions={{{"0," * own}1}}
            picked = f32[{rows},{choices}] multiply(x, hot)
            zero = f32[] constant(0)
            y = f32[{rows}] reduce(picked, zero), dimensions={{1}}, to_apply=add""",
        )
    elif table.element_count == choices * width:
        yield (
            f"Multiply instead: jax.nn.one_hot(index, {choices}, dtype=table.dtype) @ table, in f32 at the "
            "highest precision.",
            _product(rows, choices, width, table.dtype, rows_are_summed=False),
        )


def _scatter(node: Node) -> _Forms:
    if len(node.operands) != 3:
        return
    target, op = node.operands[0].shape, node.instruction
    rows, window = index_count(node, node.operands[1].shape), scatter_window(node)
    indexed, width = op.ints("scatter_dims_to_operand_dims"), math.prod(window)
    if slides(target, window, indexed):
        stretch = math.prod(window[d] for d in indexed if window[d] < target.dims[d])
        whole = f"f32[{target.element_count // (width // stretch)},{width // stretch}]"
        yield (
            "A vmapped dynamic_update_slice is a loop. Index each position: x.at[rows[:, None], "
            "start[:, None] "
            "+ jnp.arange(size)].set(update).",
            f"""t = {whole} parameter(0)
            i = s32[{rows * stretch},1] parameter(1)
            u = f32[{rows * stretch},{width // stretch}] parameter(2)
            y = {whole} scatter(t, i, u), update_window_dims={{1}}, inserted_window_dims={{0}},
              scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=add""",
        )
    elif reducer_opcode(op) == "add":
        own = math.prod(target.dims[d] for d in op.ints("input_batching_dims"))
        places = target.element_count // width // own
        if width == 1 and own == rows:  # the gradient of picking one from each row
            yield from _gather_gradient(rows, places)
        elif own == 1:
            yield (
                f"Sum by a matmul: jax.nn.one_hot(index, {places}, dtype=updates.dtype).T @ "
                f"updates, in f32 at "
                "the highest precision.",
                _product(rows, places, width, target.dtype, rows_are_summed=True),
            )


def _gather_gradient(rows: int, choices: int) -> _Forms:
    yield (
        f"Pick with a mask: (x * jax.nn.one_hot(index, {choices})).sum(-1).",
        f"""{_one_hot(rows, choices, "f32")}
        y = f32[{rows},{choices}] negate(hot)""",
    )


def _one_hot(rows: int, choices: int, dtype: str) -> str:
    dims = f"[{rows},{choices}]"
    return f"""i = s32[{rows}] parameter(0)
        wide = s32{dims} broadcast(i), dimensions={{0}}
        all = s32{dims} iota(), iota_dimension=1
        same = pred{dims} compare(wide, all), direction=EQ
        hot = {dtype}{dims} convert(same)"""


def _product(rows: int, choices: int, width: int, dtype: str, *, rows_are_summed: bool) -> str:
    dtype = "bf16" if dtype == "bf16" else "f32"
    summed, left = (rows, choices) if rows_are_summed else (choices, rows)
    return f"""{_one_hot(rows, choices, dtype)}
        t = {dtype}[{summed},{width}] parameter(1)
        y = {dtype}[{left},{width}] dot(hot, t), lhs_contracting_dims={{{int(not rows_are_summed)}}},
          rhs_contracting_dims={{0}}, {_EXACT}"""


def _reverse(node: Node) -> _Forms:
    shape = node.shape
    if shape.rank - 1 not in node.instruction.ints("dimensions"):
        return
    dtype, length = "bf16" if shape.dtype == "bf16" else "f32", shape.dims[-1]
    side = length if length % LANES else LANES
    dims = [*shape.dims[:-1], *[length // side] * (side < length), side]
    blocks = f"x.reshape(*x.shape[:-1], -1, {side})[..., ::-1, :]" if side < length else "x"
    yield (
        f"If x is finite, multiply with a flipped identity: jnp.matmul({blocks}, jnp.eye({side}, "
        "dtype=x.dtype)[::-1], precision='highest'). Or reverse another axis than the last.",
        f"""x = {dtype}{dims} parameter(0)
        flip = {dtype}[{side},{side}] parameter(1)
        y = {dtype}{dims} dot(x, flip), lhs_contracting_dims={{{len(dims) - 1}}}, rhs_contracting_dims={{0}},
          {_EXACT}""",
    )


def _top_k(node: Node) -> _Forms:
    """A sort is one, if only its first or last few are read."""
    keys = node.operands[0].shape
    if not keys.dims or node.target not in ("", "TopK"):
        return
    if not (wanted := _read_of(node) if node.opcode == "sort" else next(node.shape.leaves()).dims[-1]):
        return
    rows, length = keys.element_count // keys.dims[-1], keys.dims[-1]
    matrix = f"f32[{rows},{length}]"
    yield (
        f"Take it of a matrix, since a higher rank is sorted whole: jax.lax.top_k(x.reshape(-1, {length}), "
        f"{wanted})."
        if node.opcode != "sort"
        else f"Use jax.lax.top_k(x.reshape(-1, {length}), {wanted}).",
        f"""x0 = {matrix} parameter(0)
        y = (f32[{rows},{wanted}], s32[{rows},{wanted}]) topk(x0), k={wanted}, largest=true""",
    )


def _read_of(sort: Node) -> int:
    op, rank = sort.instruction, sort.operands[0].shape.rank
    readers = [r for user in op.users for r in (user.users if user.opcode == "get-tuple-element" else [user])]
    if op.ints("dimensions") != (rank - 1,) or any(reader.opcode != "slice" for reader in readers):
        return 0
    return max((reader.shape.dims[-1] for reader in readers), default=0)


def _triangular_solve(node: Node) -> _Forms:
    matrix, result = node.operands[0].shape, node.shape
    side = matrix.dims[-1]
    count, rounds = matrix.element_count // side**2, max(side - 1, 1).bit_length()
    square, given = (
        f"f32[{count},{side},{side}]",
        f"f32[{count},{side},{result.element_count // count // side}]",
    )
    dot = "lhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_batch_dims={0}, rhs_contracting_dims={1}, "
    dot += _EXACT
    doublings = "\n".join(
        f"""p{n} = {square} dot(x{n}, a), {dot}
        q{n} = {square} dot(p{n}, x{n}), {dot}
        x{n + 1} = {square} subtract(x{n}, q{n})"""
        for n in range(rounds)
    )
    yield (
        f"Invert by matmuls, in {rounds} rounds that each double the blocks on the diagonal: from x = the "
        "diagonal's inverse, x -= x @ joining @ x, where joining is the part of the matrix between pairs of "
        "blocks. Then multiply, all at the highest precision.",
        f"""a = {square} parameter(0)
        b = {given} parameter(1)
        x0 = {square} negate(a)
        {doublings}
        y = {given} dot(x{rounds}, b), {dot}""",
    )


_FORMS: dict[str, Callable[[Node], _Forms]] = {
    "custom-call": _top_k,
    "gather": _gather,
    "reverse": _reverse,
    "scatter": _scatter,
    "sort": _top_k,
    "topk": _top_k,
    "triangular-solve": _triangular_solve,
}
