"""The matmuls and collectives that a traced step can't do without, read from its jaxpr before it is lowered.

It may count too little, never too much: what XLA could drop, merge or hoist out of a loop is left out or
counted once, and so is all inside a kernel, a branch or a `while`.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax._src import core
from jax._src.interpreters import partial_eval

from hlotool.xla.planning.source import Outline

_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
_KINDS = {
    "all_gather": "all-gather",
    "all_gather_invariant": "all-gather",
    "all_to_all": "all-to-all",
    "psum": "all-reduce",
    "psum_invariant": "all-reduce",
    "reduce_scatter": "reduce-scatter",
}
_NARROWED_BITS = 16  # the TPU compiler may send f32 as bf16


class _Value(NamedTuple):
    number: int  # the same for values that may be equal
    runs: int  # how often it changes


class _Scope(NamedTuple):
    sharers: int  # the devices among which XLA may divide an op
    mesh: Any = None  # of the `shard_map` around it


def outline_of(jaxpr: Any, devices: int) -> Outline:
    live = partial_eval.dce_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), True)[0]
    walk = _Walk()
    walk.through(live, [walk.value(("argument", n)) for n in range(len(live.invars))], _Scope(devices))
    return walk.outline


def bits_of(dtype: Any) -> int:
    """NumPy gives int4 a whole byte."""
    width = re.search(r"\d+", dtype.name)
    return int(width[0]) if width and dtype.itemsize == 1 else 8 * int(dtype.itemsize)


class _Walk:
    def __init__(self) -> None:
        self.outline = Outline()
        self._numbers: dict[Hashable, int] = {}

    def value(self, origin: Hashable, runs: int = 1) -> _Value:
        return _Value(self._numbers.setdefault(origin, len(self._numbers)), runs)

    def through(self, jaxpr: Any, inputs: Sequence[_Value], scope: _Scope) -> list[_Value]:
        jaxpr, constant = getattr(jaxpr, "jaxpr", jaxpr), self.value("constant")
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Value]:
            return [constant if isinstance(a, core.Literal) else known.get(a, constant) for a in atoms]

        may_slice = any(equation.primitive.name == "dynamic_slice" for equation in jaxpr.eqns)
        for equation in jaxpr.eqns:
            results = self._results(equation, read(equation.invars), scope, may_slice)
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _results(self, equation: Any, inputs: list[_Value], scope: _Scope, may_slice: bool) -> list[_Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.through(params.get("jaxpr") or params["call_jaxpr"], inputs, scope)
        if name == "shard_map":
            mesh, manual = params["mesh"], params.get("newly_manual_axes") or params.get("manual_axes", ())
            sharers = max(scope.sharers // math.prod(mesh.shape[axis] for axis in manual), 1)
            return self.through(params["jaxpr"], inputs, scope._replace(sharers=sharers, mesh=mesh))
        if name in ("name", "stop_gradient", "sharding_constraint", "copy"):
            return inputs
        origin = (name, *inputs, *(getattr(v.aval, "shape", None) for v in equation.outvars))
        runs = max((value.runs for value in inputs), default=1)
        if origin not in self._numbers:
            if name == "scan":
                self._loop(params, inputs, origin, scope, runs * params["length"])
            elif name == "dot_general":
                self._matmul(equation, runs / scope.sharers)
            elif name in _KINDS and scope.sharers == 1 and not params.get("axis_index_groups"):
                # A sum of which each device keeps a slice is a reduce-scatter.
                kind = "reduce-scatter" if _KINDS[name] == "all-reduce" and may_slice else _KINDS[name]
                self._collective(kind, equation, scope.mesh, runs)
        return [self.value(origin if n == 0 else (origin, n), runs) for n in range(len(equation.outvars))]

    def _loop(self, params: Any, inputs: list[_Value], origin: Hashable, scope: _Scope, runs: int) -> None:
        fixed = params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])
        changing = [self.value(("in", origin, n), runs) for n in range(fixed, len(inputs))]
        if runs:
            self.through(params["jaxpr"], inputs[:fixed] + changing, scope)

    def _matmul(self, equation: Any, times: float) -> None:
        lhs, rhs = (operand.aval for operand in equation.invars)
        depth = math.prod(lhs.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
        bits = max(bits_of(lhs.dtype), bits_of(rhs.dtype))
        self.outline.flops[bits] += 2 * times * depth * equation.outvars[0].aval.size

    def _collective(self, kind: str, equation: Any, mesh: Any, runs: int) -> None:
        axes = equation.params.get("axes", equation.params.get("axis_name"))
        axes = axes if isinstance(axes, tuple) else (axes,)
        if mesh is not None and axes and set(axes) <= set(mesh.axis_names):
            groups = _groups(tuple(mesh.axis_sizes), tuple(map(mesh.axis_names.index, axes)))
            bits = sum(v.aval.size * min(bits_of(v.aval.dtype), _NARROWED_BITS) for v in equation.invars)
            self.outline.sent_bytes[kind, groups] += runs * bits / 8


@functools.cache
def _groups(sizes: tuple[int, ...], axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    devices = np.moveaxis(np.arange(math.prod(sizes)).reshape(sizes), axes, range(-len(axes), 0))
    return tuple(map(tuple, devices.reshape(-1, math.prod(sizes[axis] for axis in axes)).tolist()))
