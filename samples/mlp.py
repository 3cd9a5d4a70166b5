"""A two-layer MLP's training step, data parallel: each weight gradient is all-reduced."""

import jax
import jax.numpy as jnp
from common import array, line_of, main, mean_square, sgd_step

SIZES = {"small": (32, 16, 64, jnp.float32), "full": (32768, 4096, 16384, jnp.bfloat16)}


def build(size="small", devices=None):
    batch, width, hidden, dtype = SIZES[size]
    mesh = line_of(devices, "data")
    weights = (array(mesh, (width, hidden), dtype), array(mesh, (hidden, width), dtype))
    x = array(mesh, (batch, width), dtype, "data")

    def loss(weights, x, target):
        up, down = weights
        return mean_square(jax.nn.gelu(x @ up) @ down - target)

    return sgd_step(loss, weights), (weights, x, x)


if __name__ == "__main__":
    main(build)
