"""A convolutional classifier's training step, data parallel, with batch statistics over all devices."""

import itertools

import jax
import jax.numpy as jnp
from common import array, line_of, main, sgd_step

SIZES = {
    "small": (16, 8, (3, 4, 8), 64, jnp.float32),
    "full": (1024, 128, (3, 64, 128, 256, 512), 1000, jnp.bfloat16),
}


def batch_norm(x):
    wide = x.astype(jnp.float32)
    return ((wide - wide.mean((0, 1, 2))) * jax.lax.rsqrt(wide.var((0, 1, 2)) + 1e-5)).astype(x.dtype)


def build(size="small", devices=None):
    batch, pixels, channels, classes, dtype = SIZES[size]
    mesh = line_of(devices, "data")
    kernels = [array(mesh, (3, 3, *pair), dtype) for pair in itertools.pairwise(channels)]
    weights = (kernels, array(mesh, (channels[-1], classes), dtype))
    images = array(mesh, (batch, pixels, pixels, channels[0]), dtype, "data")

    def loss(weights, x, labels):
        kernels, classifier = weights
        for kernel in kernels:
            x = jax.lax.conv_general_dilated(
                x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(batch_norm(x))
        logits = (x.mean((1, 2)) @ classifier).astype(jnp.float32)
        return -jnp.sum(jax.nn.one_hot(labels, classes) * jax.nn.log_softmax(logits)) / batch

    return sgd_step(loss, weights), (weights, images, array(mesh, (batch,), jnp.int32, "data"))


if __name__ == "__main__":
    main(build)
