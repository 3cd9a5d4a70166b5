"""A rough measure of a jaxpr: enough to tell a training step from its set-up, and cheap work from dear."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jax._src import core


def _dot_depth(equation: Any) -> int:
    (contracted, _), _ = equation.params["dimension_numbers"]
    return math.prod(int(equation.invars[0].aval.shape[axis]) for axis in contracted)


def _convolution_depth(equation: Any) -> int:
    kernel = equation.invars[1].aval
    return int(kernel.size // max(1, kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]))


# Multiply-adds for each element of the result.
_DEPTHS: dict[str, Callable[[Any], int]] = {
    "dot_general": _dot_depth,
    "conv_general_dilated": _convolution_depth,
    "ragged_dot_general": lambda equation: int(equation.invars[0].aval.shape[-1]),
}
# How often an equation runs the jaxprs inside it.
_REPEATS: dict[str, Callable[[Any], int]] = {
    "scan": lambda params: int(params["length"]),
    "shard_map": lambda params: int(params["mesh"].size),
    "pallas_call": lambda params: math.prod(n for n in params["grid_mapping"].grid if isinstance(n, int)),
}


@dataclass
class Weight:
    multiply_adds: int = 0
    operations: int = 0
    largest_array: int = 0  # in bytes
    primitives: frozenset[str] = frozenset()


def weigh(jaxpr: Any) -> Weight:
    weight = Weight()
    pending = [(getattr(jaxpr, "jaxpr", jaxpr), 1)]
    while pending:
        inner, runs = pending.pop()
        sizes = [bytes_of(variable.aval) for variable in inner.invars]
        for equation in inner.eqns:
            name = equation.primitive.name
            sizes += [bytes_of(variable.aval) for variable in equation.outvars]
            if name in _DEPTHS:
                weight.multiply_adds += runs * equation.outvars[0].aval.size * _DEPTHS[name](equation)
            repeats = _REPEATS[name](equation.params) if name in _REPEATS else 1
            pending += [(nested, runs * repeats) for nested in core.jaxprs_in_params(equation.params)]
        weight.operations += runs * len(inner.eqns)
        weight.largest_array = max([weight.largest_array, *sizes])
        weight.primitives |= {equation.primitive.name for equation in inner.eqns}
    return weight


def bytes_of(aval: Any) -> int:
    itemsize = getattr(getattr(aval, "dtype", None), "itemsize", 0)
    shape: Iterable[Any] = getattr(aval, "shape", ())
    return itemsize * math.prod(size for size in shape if isinstance(size, int))
