"""An array that has a shape, a type and a sharding, but no data. Python reads it as zeros."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from jax._src import ad_util, array, core, dtypes, sharding_impls
from jax._src.interpreters import mlir, pxla
from jax._src.lib.mlir.dialects import hlo
from jax._src.numpy import array_methods, indexing
from jax.experimental.layout import Format


class Placeholder(jax.Array):  # type: ignore[misc]
    # Called when Python reads a placeholder, and when a computation closes over one.
    on_read: ClassVar[Callable[[Placeholder], None]]
    on_closure: ClassVar[Callable[[Placeholder], None]]

    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]
    is_fully_addressable = True

    def __init__(self, aval: Any, sharding: Any, committed: bool) -> None:
        self.aval, self._sharding, self._committed = aval, sharding, committed

    shape = property(lambda self: self.aval.shape)
    dtype = property(lambda self: self.aval.dtype)
    ndim = property(lambda self: self.aval.ndim)
    size = property(lambda self: self.aval.size)
    weak_type = property(lambda self: self.aval.weak_type)
    sharding = property(lambda self: self._sharding)
    committed = property(lambda self: self._committed)
    format = property(lambda self: Format(None, self.sharding))
    traceback = None
    is_fully_replicated = property(lambda self: self.sharding.is_fully_replicated)
    device = property(lambda self: self.sharding if len(self.devices()) > 1 else next(iter(self.devices())))
    global_shards = addressable_shards = property(
        lambda self: [
            array.Shard(device, self.sharding, self.shape, self.addressable_data(index))
            for index, device in enumerate(self.sharding._device_assignment)
        ]
    )

    def devices(self) -> Any:
        return self.sharding.device_set

    def addressable_data(self, index: int) -> Any:
        shard = core.ShapedArray(self.sharding.shard_shape(self.shape), self.dtype)
        return placeholder(
            shard, jax.sharding.make_single_device_sharding(self.sharding._device_assignment[index])
        )

    def platform(self) -> str:
        return "tpu"

    def on_device_size_in_bytes(self) -> int:
        """Over all devices, without padding."""
        shard = core.ShapedArray(self.sharding.shard_shape(self.shape), self.dtype)
        return int(shard.size * self.dtype.itemsize * len(self.devices()))

    def unsafe_buffer_pointer(self) -> int:
        """Scripts compare these to find arrays that are shared."""
        return id(self)

    def clone(self) -> Placeholder:
        return Placeholder(self.aval, self._sharding, self._committed)

    def __reduce__(self) -> Any:
        return jax.device_put, (self._value,)

    def block_until_ready(self) -> Placeholder:
        return self

    def is_ready(self) -> bool:
        return True

    def is_deleted(self) -> bool:
        return False

    def delete(self) -> None:
        """There is nothing to free."""

    def copy_to_host_async(self) -> None:
        """There is nothing to copy."""

    def __getitem__(self, index: Any) -> Any:
        return indexing.rewriting_take(self, index)

    def __len__(self) -> int:
        return len(self._zeros())

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Array(not computed, shape={self.shape}, dtype={self.dtype})"

    def __format__(self, specification: str) -> str:
        return format(self._value[()], specification) if specification else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        zeros = np.broadcast_to(np.zeros((), dtype or self.dtype), self._value.shape)
        return zeros.copy() if copy else zeros

    def __dlpack__(self, **options: Any) -> Any:
        return self._value.copy().__dlpack__(**options)

    @property
    def _value(self) -> Any:
        Placeholder.on_read(self)
        return self._zeros()

    def _zeros(self) -> Any:
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)  # one element of memory


def placeholder(aval: Any, sharding: Any, *, committed: bool = True) -> Any:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        bits = placeholder(
            core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding), committed=committed
        )
        return jax.random.wrap_key_data(bits, impl=aval.dtype._impl)
    return Placeholder(core.update_aval_with_sharding(aval, sharding), sharding, committed)


def is_placeholder(value: Any) -> bool:
    """Also true of the random keys and references that wrap one."""
    if isinstance(value, core.Ref):
        value = value._refs._buf
    return isinstance(getattr(value, "_base_array", value), Placeholder)


def _lower_as_constant(value: Placeholder, aval: Any = None) -> Any:
    """Behind the barrier, XLA can't see the zeros and delete the work that uses them."""
    Placeholder.on_closure(value)
    return hlo.OptimizationBarrierOp([mlir.ir_constant(value._zeros())]).results[0]


def _read_through(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self._value, name)(*args)


_EXPORTS = ("item", "tolist", "tobytes", "__buffer__", "__dlpack_device__")
array_methods._set_array_base_attributes(Placeholder, exclude={"__getitem__"})
array_methods._set_array_attributes(Placeholder)
for _name in ("__bool__", "__int__", "__float__", "__complex__", "__index__", *_EXPORTS):
    setattr(Placeholder, _name, _read_through(_name))
for _table in (core.pytype_aval_mappings, ad_util.raw_jaxval_adders):
    _table[Placeholder] = _table[array.ArrayImpl]
pxla.shard_arg_handlers[Placeholder] = lambda values, shardings, *_: [
    placeholder(value.aval, sharding) for value, sharding in zip(values, shardings, strict=True)
]
dtypes.register_canonicalize_value_handler(Placeholder, None)
mlir.register_constant_handler(Placeholder, _lower_as_constant)
