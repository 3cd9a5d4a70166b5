import jax
import jax.numpy as jnp
import pytest

from hlotool.xla.planning.arguments import argument_bytes, tokens_of


def lowered(**arrays):
    batch = {name: jax.ShapeDtypeStruct(*kind) for name, kind in arrays.items()}
    return jax.jit(lambda batch: batch).lower(batch)._lowering


@pytest.mark.parametrize(
    ("arrays", "count"),
    [
        ({"table": ((8, 16), jnp.int32), "tokens": ((8,), jnp.int32)}, 8),
        ({"a": ((64, 64), jnp.int32), "x": ((4, 32), jnp.int32), "y": ((4, 32), jnp.int32)}, 128),
        ({"images": ((16, 8, 8), jnp.uint8), "labels": ((16,), jnp.int32), "step": ((), jnp.int32)}, 16),
        ({"weights": ((64, 64), jnp.int8), "key": ((2,), jnp.uint32)}, 0),
    ],
)
def test_the_input_that_is_taken_for_the_tokens(arrays, count):
    assert tokens_of(lowered(**arrays))[0] == count


def test_arguments_are_counted_for_one_device():
    rows = jax.NamedSharding(jax.make_mesh((8,), ("rows",)), jax.P("rows"))
    weights = jax.ShapeDtypeStruct((64, 32), jnp.int4, sharding=rows)
    assert argument_bytes(jax.jit(lambda w: w).lower(weights)._lowering) == 8 * 32 // 2
