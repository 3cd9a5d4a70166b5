"""What `hlotool.jit` returns: a jitted function whose program is rewritten before it is compiled."""

from __future__ import annotations

import functools
import hashlib
import inspect
import traceback
import types
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from hlotool.xla.environment import protect_process
from hlotool.xla.jit.lowering import Replacement, replacement_for
from hlotool.xla.jit.notices import Notices
from hlotool.xla.jit.step import Rewrite

protect_process()

import jax  # noqa: E402
from jax._src import api_util, core  # noqa: E402
from jax._src import mesh as mesh_lib  # noqa: E402


def jitted(function: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """A function that is jitted already keeps its own options, unless others are given."""
    return function if hasattr(function, "_jit_info") and not options else jax.jit(function, **options)


class RewrittenFunction:
    def __init__(
        self, function: Callable[..., Any], rewrite: Rewrite, notices: Notices, options: Mapping[str, Any]
    ) -> None:
        self._jitted = jitted(function, options)
        self._function, self._rewrite, self._notices, self._options = function, rewrite, notices, options
        self._replacements: dict[Hashable, Replacement] = {}  # by program
        # By trace, so that `jax.clear_caches` clears this too, and then by placement.
        self._compiled: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
        original = inspect.unwrap(function) if self._jitted is function else function
        functools.update_wrapper(self, original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:
            return self._jitted(*args, **kwargs)
        if not core.trace_state_clean():
            return self._call_as_jax_does(args, kwargs)
        dynamic_args, dynamic_kwargs = self._without_static(args, kwargs)
        leaves, tree = jax.tree.flatten((dynamic_args, dynamic_kwargs))
        traced = self.trace(*args, **kwargs)
        # JAX caches the trace under the static arguments, types and settings. Placement is ours to add.
        compiled = self._compiled.setdefault(traced.jaxpr, {})
        key = (tree, mesh_lib.get_concrete_mesh(), *map(_placement, leaves))
        if key not in compiled:
            compiled[key] = traced.lower().compile()
        try:
            return compiled[key](*dynamic_args, **dynamic_kwargs)
        except api_util.InternalFloatingPointError as error:  # of jax_debug_nans, which now finds the op
            api_util.maybe_recursive_nan_check(error, self._jitted._fun, args, kwargs)
            raise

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
        self._replacements.clear()
        self._compiled.clear()
        self._jitted.clear_cache()

    def _cache_size(self) -> int:
        """Private in JAX too, but it is how people check that a step compiles once."""
        return sum(map(len, self._compiled.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        """Executables can't be copied or pickled, so a copy starts without them."""
        return type(self), (self._function, self._rewrite, self._notices, self._options)

    def _rewritten(self, lowered: Any) -> Any:
        computation, facts = lowered._lowering, lowered._lowering.compile_args
        key = (
            hashlib.sha256(lowered.as_text().encode()).digest(),
            (computation._device_list, facts["committed"], *computation._platforms),
        )
        # Only the program is shared: constants, callbacks and pytrees may differ under the same text.
        if key not in self._replacements:
            self._replacements[key] = replacement_for(computation, self._rewrite)
        return self._replacements[key].put_into(lowered)

    def _without_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        info = self._jitted._jit_info
        positions = {n + len(args) if n < 0 else n for n in info.static_argnums}
        return (
            tuple(arg for n, arg in enumerate(args) if n not in positions),
            {name: value for name, value in kwargs.items() if name not in info.static_argnames},
        )

    def _call_as_jax_does(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A partitioned program can't be transformed, nor be part of an unpartitioned one."""
        callers = {
            (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
            for frame, _ in traceback.walk_stack(None)
        }
        runs_nothing = any(home.startswith("jax.") and name == "eval_shape" for home, name in callers)
        if not runs_nothing and (__name__, "trace") not in callers:  # or an outer one rewrites it all
            self._notices.not_rewritten(
                "inside jax.jit, grad, vmap, scan or shard_map no pass runs. "
                "Apply hlotool.jit last, to the outermost function"
            )
        return self._jitted(*args, **kwargs)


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
