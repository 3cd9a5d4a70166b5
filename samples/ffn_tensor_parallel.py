"""Four feed-forward layers' training step, tensor parallel: an all-reduce a layer, each way."""

import jax
import jax.numpy as jnp
from common import array, constrain, line_of, main, mean_square, sgd_step

SIZES = {"small": (64, 16, 32, jnp.float32), "full": (16384, 4096, 16384, jnp.bfloat16)}
LAYERS = 4


def build(size="small", devices=None):
    tokens, width, hidden, dtype = SIZES[size]
    mesh = line_of(devices, "model")
    up = array(mesh, (width, hidden), dtype, None, "model")
    down = array(mesh, (hidden, width), dtype, "model", None)
    weights = [(up, down)] * LAYERS

    def loss(weights, x):
        for up, down in weights:
            x = x + constrain(mesh, jax.nn.gelu(x @ up) @ down, None, None)
        return mean_square(x)

    return sgd_step(loss, weights), (weights, array(mesh, (tokens, width), dtype))


if __name__ == "__main__":
    main(build)
