"""A linear layer in FP8: both operands are scaled and cast, and the weights are gathered as FP8."""

import jax
import jax.numpy as jnp
from common import array, constrain, line_of, main

SIZES = {"small": (32, 32, 64, jnp.float32), "full": (65536, 8192, 16384, jnp.bfloat16)}
FP8 = jnp.float8_e4m3fn


def quantize(x):
    scale = jnp.max(jnp.abs(x)).astype(jnp.float32) / float(jnp.finfo(FP8).max)
    return (x / scale).astype(FP8), scale


def build(size="small", devices=None):
    tokens, width, hidden, dtype = SIZES[size]
    mesh = line_of(devices, "fsdp")
    x = array(mesh, (tokens, width), dtype, "fsdp")
    weight = array(mesh, (width, hidden), dtype, "fsdp")

    def fp8_layer(x, weight):
        (x, x_scale), (weight, weight_scale) = quantize(x), quantize(weight)
        weight = constrain(mesh, constrain(mesh, weight, "fsdp"), None)
        product = jnp.dot(x, weight, preferred_element_type=jnp.float32)
        return jax.nn.relu(product * x_scale * weight_scale).astype(dtype)

    return jax.jit(fp8_layer, out_shardings=x.sharding), (x, weight)


if __name__ == "__main__":
    main(build)
