"""What the samples share. Each has `build(size="small", devices=None) -> (jitted function, arguments)`.

The arguments are `jax.ShapeDtypeStruct`s with shardings: `fill` turns them into arrays.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


def line_of(devices, axis):
    """A mesh with one axis, over the first `devices` devices or all of them."""
    return jax.make_mesh((devices or jax.device_count(),), (axis,), axis_types=(AxisType.Auto,))


def array(mesh, shape, dtype, *axes):
    """An argument whose dimensions are split over the mesh axes given, and whole where that is None."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*axes)))


def constrain(mesh, x, *axes):
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*axes)))


def shardings(arguments):
    return jax.tree.map(lambda argument: argument.sharding, arguments)


def mean_square(x):
    return jnp.mean(jnp.square(x.astype(jnp.float32)))


def sgd_step(loss, weights):
    """A jitted `(weights, *batch) -> (weights, loss)`."""

    def train_step(weights, *batch):
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients), value

    return jax.jit(train_step, out_shardings=(shardings(weights), None), donate_argnums=0)


def fill(arguments, seed=0):
    """Random arrays for `arguments`. Integers stay under 64, which every sample takes as an index."""
    random = np.random.default_rng(seed)

    def one(argument):
        if jnp.issubdtype(argument.dtype, jnp.integer):
            values = random.integers(64, size=argument.shape)
        else:
            values = random.normal(scale=0.2, size=argument.shape)
        return jax.device_put(np.asarray(values, argument.dtype), argument.sharding)

    return jax.tree.map(one, arguments)


def main(build):
    """`python SAMPLE.py` runs the small size. `SAMPLE.py full` is for a TPU, or for `hlotool dump`."""
    size = sys.argv[1] if len(sys.argv) > 1 else "small"
    function, arguments = build(size)
    if size == "small":
        arguments = fill(arguments)
    else:
        arguments = jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype, device=a.sharding), arguments)
    results = jax.block_until_ready(function(*arguments))
    print(f"{function.__name__} gave {len(jax.tree.leaves(results))} arrays")
