"""One feed-forward layer, sequence parallel: all-gather, matmul, matmul, reduce-scatter."""

import jax
import jax.numpy as jnp
from common import array, constrain, line_of, main

SIZES = {"small": (64, 16, 64, jnp.float32), "full": (16384, 8192, 32768, jnp.bfloat16)}


def build(size="small", devices=None):
    tokens, width, hidden, dtype = SIZES[size]
    mesh = line_of(devices, "model")
    x = array(mesh, (tokens, width), dtype, "model", None)
    up = array(mesh, (width, hidden), dtype, None, "model")
    down = array(mesh, (hidden, width), dtype, "model", None)

    def feed_forward(x, up, down):
        inner = constrain(mesh, constrain(mesh, x, None, None) @ up, None, "model")
        return jax.nn.gelu(inner) @ down

    return jax.jit(feed_forward, out_shardings=x.sharding), (x, up, down)


if __name__ == "__main__":
    main(build)
