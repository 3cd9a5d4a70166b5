"""What `hlotool.jit` returns: a jitted function whose program is rewritten before it is compiled."""

from __future__ import annotations

import copy
import functools
import hashlib
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from hlotool.hlo import HloError
from hlotool.xla.environment import protect_process
from hlotool.xla.jit.lowering import Rewrite, rewritten

protect_process()

import jax  # noqa: E402
from jax._src import mesh as mesh_lib  # noqa: E402


class RewrittenFunction:
    def __init__(self, function: Callable[..., Any], rewrite: Rewrite, options: Mapping[str, Any]) -> None:
        """A function that is jitted already keeps its own options, unless others are given."""
        is_jitted = hasattr(function, "_jit_info") and not options
        self._jitted: Any = function if is_jitted else jax.jit(function, **options)
        self._rewrite = rewrite
        self._lowered: dict[Hashable, Any] = {}  # by program
        # By trace, so that `jax.clear_caches` clears this too, and then by placement.
        self._compiled: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
        functools.update_wrapper(self, inspect.unwrap(function) if is_jitted else function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dynamic_args, dynamic_kwargs = self._without_static(args, kwargs)
        leaves, tree = jax.tree.flatten((dynamic_args, dynamic_kwargs))
        self._refuse_tracers(leaves)
        traced = self._jitted.trace(*args, **kwargs)
        # JAX caches the trace under the static arguments, types and settings. Placement is ours to add.
        compiled = self._compiled.setdefault(traced.jaxpr, {})
        key = (tree, mesh_lib.get_concrete_mesh(), *map(_placement, leaves))
        if key not in compiled:
            self._refuse_tracers(traced._consts)
            compiled[key] = self._rewritten(traced.lower()).compile()
        return compiled[key](*dynamic_args, **dynamic_kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, *args: Any, **kwargs: Any) -> _Traced:
        return _Traced(self._jitted.trace(*args, **kwargs), self._rewritten)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """A `jax.stages.Lowered` that holds the rewritten program."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._lowered.clear()
        self._compiled.clear()

    def _rewritten(self, lowered: Any) -> Any:
        computation, facts = lowered._lowering, lowered._lowering.compile_args
        key = (
            hashlib.sha256(lowered.as_text().encode()).digest(),
            (lowered.in_tree, lowered.out_tree, frozenset(facts["kept_var_idx"])),
            (*facts["all_args_info"].in_avals, *facts["global_out_avals"]),
            (computation._device_list, facts["committed"], *computation._platforms),
            tuple(map(id, computation.const_args)),
        )
        if key not in self._lowered:
            self._lowered[key] = rewritten(lowered, self._rewrite)
        # A lowering keeps its executable, which must not cross into or out of `inside_xla`.
        fresh = copy.copy(self._lowered[key])
        fresh._lowering = copy.copy(fresh._lowering)
        return fresh

    def _without_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        info = self._jitted._jit_info
        positions = {n + len(args) if n < 0 else n for n in info.static_argnums}
        return (
            tuple(arg for n, arg in enumerate(args) if n not in positions),
            {name: value for name, value in kwargs.items() if name not in info.static_argnames},
        )

    def _refuse_tracers(self, values: Any) -> None:
        if any(isinstance(value, jax.core.Tracer) for value in values):
            raise HloError(
                "a function from hlotool.jit was called inside jax.jit, grad, vmap, scan or shard_map",
                hint="Its program is already partitioned, so JAX can't transform it. Apply hlotool.jit last, "
                "to the outermost function.",
            )


class _Traced:
    """A `jax.stages.Traced` that lowers to the rewritten program."""

    def __init__(self, traced: Any, rewrite: Callable[[Any], Any]) -> None:
        self._traced, self._rewrite = traced, rewrite

    def lower(self, **options: Any) -> Any:
        return self._rewrite(self._traced.lower(**options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)


def _placement(leaf: Any) -> Hashable:
    if not isinstance(leaf, jax.Array):
        return jax.config.jax_default_device  # type: ignore[no-any-return]
    # An executable takes one layout. An array of keys has no `format`.
    return getattr(leaf, "format", leaf.sharding), leaf.committed or jax.config.jax_default_device
