"""Stands between JAX and execution: records what the script jits, and runs only what is cheap.

Small arrays are real, since scripts make shapes, masks and schedules of them. All others are placeholders.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from jax._src import array, core, dispatch, pjit, stages
from jax._src.interpreters import mlir, pxla

from hlotool.xla.lowering import integers_passed, refusing_callbacks
from hlotool.xla.script.placeholder import is_placeholder, placeholder
from hlotool.xla.script.shardings import result_shardings
from hlotool.xla.script.weight import bytes_of, weigh

# Bytes of real data, counting each device's copy: in one array, in all arrays, and too few to count.
_LARGEST_REAL = 4 << 20
_ALL_REAL = 64 << 20
_TINY = 1 << 10
_MOST_REAL_OPERATIONS = 100  # in a function of the script's: compiling a model for the CPU is slow
_MOST_REAL_DEVICES = 1024  # each is a thread
_TPU_ONLY = {"pallas_call", "core_map", "mpmd_map", "ffi_call", "tpu_custom_call"}

# A loop that has shown nothing new for this long never will.
_MOST_REPEATS = 1000
_FEWEST_REPEATS = 10
_PATIENCE_SECONDS = 5

_JAX_FOLDER = str(Path(jax.__file__).parent)
_PMAP = str(Path(_JAX_FOLDER, "_src", "pmap.py"))  # it jits its own wrapper of the script's function
_UNNAMED = "<unnamed function>"
_IS_REAL = ContextVar("is_real", default=False)


class StopScript(BaseException):
    """Ends the script early, past its own `except Exception`. The argument says why."""


@dataclass
class Recording:
    name: str
    computation: Any
    # The main computation has the most arithmetic. Failing that, it reads the weights and doesn't make them.
    rank: tuple[int, int]
    compiler_options: dict[str, Any] = field(default_factory=dict)
    values: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def note_arguments(self, args: Sequence[Any]) -> None:
        """A later call's replace those of a warm-up."""
        self.values |= integers_passed(self.computation, args)


class Recorder:
    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.expected: list[str] = []  # what another run of the script jitted in all, which ends the wait
        self._jitted_names: set[str] = set()
        self._computations: dict[Any, Any] = {}
        self._real_bytes = 0
        self._repeats = 0
        self._last_news = time.monotonic()

    def install(self) -> None:
        for owners, name, replacement in [
            ([jax], "jit", self._jit),
            ([pjit], "_pjit_call_impl_python", self._call),
            ([stages.Traced], "lower", self._lower_ahead_of_time),
            ([dispatch], "_batched_device_put_impl", self._device_put),
            ([pxla], "batched_device_put", self._put_shards),
            ([array, jax], "make_array_from_callback", self._from_callback),
            ([array, jax], "make_array_from_single_device_arrays", self._from_shards),
        ]:
            wrapped = _wrap(getattr(owners[0], name), replacement)
            for owner in owners:
                setattr(owner, name, wrapped)

    def forget(self) -> None:
        """What comes next starts with the whole allowance of real data."""
        self.recordings.clear()
        self._computations.clear()
        self._real_bytes = self._repeats = 0

    def _jit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """jax.numpy is jitted too. This tells `jax.jit(jnp.dot)` from a plain call of `jnp.dot`."""
        if args:
            self._jitted_names.add(getattr(args[0], "__name__", _UNNAMED))
        return original(*args, **kwargs)

    def _call(self, original: Any, *args: Any, **params: Any) -> Any:
        """Every computation comes through here, down to one eager addition."""
        if _IS_REAL.get():
            return original(*args, **params)[0], None, None, []
        jaxpr, name = params["jaxpr"], params["name"]
        source = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info or ""
        is_jaxs_own = (_JAX_FOLDER in source and _PMAP not in source) or name == _UNNAMED
        scripts_own = name in self._jitted_names or not is_jaxs_own
        computation = self._lower(args, params, record=True) if scripts_own else None
        for recording in self.recordings:
            if recording.computation is computation:
                recording.note_arguments(args)
        if self._is_cheap(args, params, computation):
            results = _really(original, *args, **params)[0]
        else:
            results = _placeholders(jaxpr, computation or self._lower(args, params, record=False))
        return results, None, None, []  # with no executable, JAX's C++ dispatch can't bypass us next time

    @refusing_callbacks()
    def _lower(self, args: Sequence[Any], params: dict[str, Any], *, record: bool) -> Any:
        types = tuple(map(pjit.convert_to_metaty, args))
        key = (types, record, *params.values())
        if key not in self._computations:
            self._computations[key] = pjit._resolve_and_lower(
                list(types),
                **params,
                lowering_platforms=("tpu",),
                lowering_parameters=mlir.LoweringParameters(),
                pgle_profiler=None,
            )
            if record:
                self._record(params["name"], params["jaxpr"], self._computations[key])
        elif record:
            self._count_repeat()
        return self._computations[key]

    def _record(self, name: str, jaxpr: Any, computation: Any) -> Recording:
        rank = (_weigh(jaxpr).multiply_adds, sum(map(bytes_of, jaxpr.in_avals)))
        self.recordings.append(Recording(name, computation, rank, values=integers_passed(computation, [])))
        self._repeats, self._last_news = 0, time.monotonic()
        return self.recordings[-1]

    def _count_repeat(self) -> None:
        self._repeats += 1
        waited = time.monotonic() - self._last_news > _PATIENCE_SECONDS
        waited |= self.expected == [recording.name for recording in self.recordings]
        if self._repeats >= (_FEWEST_REPEATS if waited else _MOST_REPEATS):
            raise StopScript(f"it had made {self._repeats} calls in a row that jitted nothing new")

    def _is_cheap(self, args: Sequence[Any], params: dict[str, Any], computation: Any) -> bool:
        jaxpr = params["jaxpr"]
        weight = _weigh(jaxpr)
        if any(map(is_placeholder, [*args, *jaxpr.consts])) or weight.primitives & _TPU_ONLY:
            return False
        if computation and (weight.operations > _MOST_REAL_OPERATIONS or "while" in weight.primitives):
            return False
        shardings = [*params["out_shardings"], *(getattr(arg, "sharding", None) for arg in args)]
        devices = max([params["ctx_mesh"].size, *(getattr(s, "num_devices", 1) for s in shardings), 1])
        if computation:
            devices = computation.compile_args["num_devices"]
        if devices > _MOST_REAL_DEVICES:
            return False
        results = sum(map(bytes_of, jaxpr.out_avals))
        return weight.largest_array * devices <= _LARGEST_REAL and self._afford(results * devices)

    def _afford(self, size: int) -> bool:
        if size <= _TINY:
            return True
        if size > _LARGEST_REAL or self._real_bytes + size > _ALL_REAL:
            return False
        self._real_bytes += size
        return True

    @refusing_callbacks()
    def _lower_ahead_of_time(self, original: Any, traced: Any, **options: Any) -> Any:
        lowered = original(traced, **options | {"lowering_platforms": ("tpu",)})
        recording = self._record(traced.fun_name, traced.jaxpr, lowered._lowering)
        return _Lowered(lowered, traced.jaxpr, recording, self._count_repeat)

    def _device_put(self, original: Any, *values: Any, **lists: Sequence[Any]) -> list[Any]:
        if _IS_REAL.get():
            return list(original(*values, **lists))
        results = []
        for index, (value, place) in enumerate(zip(values, lists["devices"], strict=True)):
            aval, sharding = core.shaped_abstractify(value), _destination(value, place)
            if not is_placeholder(value) and self._afford(bytes_of(aval) * sharding.num_devices):
                results += _really(original, value, **{name: [items[index]] for name, items in lists.items()})
            else:
                sharding.shard_shape(aval.shape)  # refuses an uneven split, as the real transfer does
                committed = place is not None or getattr(value, "committed", False)
                results.append(placeholder(aval, sharding, committed=committed))
        return results

    def _put_shards(
        self,
        original: Any,
        aval: Any,
        sharding: Any,
        xs: Any,
        devices: Any,
        committed: bool = True,
        **options: Any,
    ) -> Any:
        """Where `jax.device_put_replicated`, `multihost_utils` and their like end."""
        if any(map(is_placeholder, xs)):
            return placeholder(aval, sharding, committed=committed)
        return original(aval, sharding, xs, devices, committed, **options)

    def _from_callback(
        self, original: Any, shape: Any, sharding: Any, data_callback: Any, dtype: Any = None
    ) -> Any:
        place = getattr(sharding, "sharding", sharding)
        first = data_callback(next(iter(place.devices_indices_map(tuple(shape)).values())))
        aval = core.ShapedArray(tuple(shape), core.shaped_abstractify(first).dtype)
        if not is_placeholder(first) and self._afford(bytes_of(aval) * place.num_devices):
            return original(shape, sharding, data_callback, dtype)
        return placeholder(aval, place)

    def _from_shards(self, original: Any, shape: Any, sharding: Any, arrays: Any, **options: Any) -> Any:
        if any(map(is_placeholder, arrays)):
            return placeholder(core.ShapedArray(tuple(shape), arrays[0].dtype), sharding)
        return original(shape, sharding, arrays, **options)


class _Lowered:
    """What `jit(f).lower(...)` gives the script. Compiling it is put off for ever."""

    def __init__(self, lowered: Any, jaxpr: Any, recording: Recording, on_call: Callable[[], None]) -> None:
        self._lowered, self._jaxpr, self._recording, self._on_call = lowered, jaxpr, recording, on_call

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._lowered, name) and hasattr(stages.Compiled, name):
            raise StopScript(f"it asked for the compiled function's {name}, and nothing is compiled here")
        return getattr(self._lowered, name)

    def compile(self, compiler_options: dict[str, Any] | None = None, **_: Any) -> _Lowered:
        self._recording.compiler_options = dict(compiler_options or {})
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._on_call()
        self._recording.note_arguments(jax.tree.leaves((args, kwargs)))
        return self._lowered.out_tree.unflatten(_placeholders(self._jaxpr, self._recording.computation))


def _really(function: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX slices and moves real arrays by computations of its own, whose results must be real too."""
    before = _IS_REAL.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _IS_REAL.reset(before)


_weigh = functools.cache(weigh)
_result_shardings = functools.cache(result_shardings)


def _placeholders(jaxpr: Any, computation: Any) -> list[Any]:
    committed = computation.compile_args["committed"]
    # The computation also returns the references that it changes, last.
    pairs = zip(jaxpr.out_avals, _result_shardings(computation), strict=False)
    return [placeholder(aval, sharding, committed=committed) for aval, sharding in pairs]


def _destination(value: Any, place: Any) -> Any:
    """The sharding that `jax.device_put(value, place)` gives."""
    place = getattr(place, "sharding", place)  # a Format
    if isinstance(place, jax.sharding.Sharding):
        return place
    if isinstance(place, jax.Device):
        return jax.sharding.make_single_device_sharding(place)
    here = getattr(value, "sharding", None) or jax.sharding.make_single_device_sharding(jax.devices()[0])
    return (
        here.with_memory_kind(core.mem_space_to_kind(place)) if isinstance(place, core.MemorySpace) else here
    )


def _wrap(original: Any, replacement: Any) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper
