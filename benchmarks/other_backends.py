"""Compiles programs for the CPU, and sets each estimate beside that of the same program uncompiled.

python benchmarks/other_backends.py
"""

import os

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}

import jax
import jax.numpy as jnp

import hlotool

MESH = jax.sharding.Mesh(jax.devices(), "x")


def array(shape, *axes, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(MESH, jax.P(*axes)))


def block(x, weights):
    qkv, up, down = weights
    q, k, v = (part.reshape(*x.shape[:2], 16, -1) for part in jnp.split(x @ qkv, 3, -1))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    return x + jax.nn.silu(jax.nn.standardize(x) @ up) @ down, None


def transformer(weights, x):
    return jax.lax.scan(block, x, weights)[0].astype("float32").var()


def recurrence(w, xs):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()


def pooling(w, x):
    x = jax.nn.relu(jax.lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
    return jax.nn.standardize(x, axis=(0, 1, 2)).mean((1, 2)).var()


def experts(router, w, x):
    gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ router), 2)
    shares = (jax.nn.one_hot(chosen, len(w), dtype=x.dtype) * gates[..., None]).sum(1)
    return jnp.einsum("te,td,edf->tf", shares, x, w)


def layers(*axes, dtype="bfloat16"):
    return [array((4, *shape), *axes, dtype=dtype) for shape in ((2048, 6144), (2048, 8192), (8192, 2048))]


TOKENS = (16, 1024, 2048)
PROGRAMS = {
    "transformer, forward": (transformer, layers(), array(TOKENS, "x")),
    "transformer, data parallel": (jax.grad(transformer), layers(), array(TOKENS, "x")),
    "transformer, FSDP": (jax.grad(transformer), layers(None, "x"), array(TOKENS, "x")),
    "transformer, f32": (jax.grad(transformer), layers(dtype="float32"), array(TOKENS, "x", dtype="float32")),
    "recurrence": (jax.grad(recurrence), array((2048, 2048)), array((64, 1024, 2048), None, "x")),
    "convolution": (jax.grad(pooling), array((3, 3, 128, 256)), array((256, 64, 64, 128), "x")),
    "experts": (experts, array((2048, 8)), array((8, 2048, 2048), "x"), array((8192, 2048), "x")),
    "running sum": (lambda x: jnp.cumsum(x, 1), array((4096, 8192), "x")),
}

if __name__ == "__main__":
    print(f"jax {jax.__version__}: time and peak HBM on v5p, over the uncompiled program's")
    for name, (function, *arguments) in PROGRAMS.items():
        lowered = jax.jit(function).lower(*arguments)
        twin = hlotool.estimate(hlotool.parse(lowered.as_text()), chip="v5p")
        compiled = hlotool.parse(lowered.compile().as_text())
        undone, as_is = (hlotool.estimate(compiled, chip="v5p", as_is=each) for each in (False, True))
        print(
            f"{name:28} time {undone.step_seconds / twin.step_seconds:.2f}"
            f"  HBM {undone.peak_hbm_bytes / twin.peak_hbm_bytes:.2f}"
            f"  time --as-is {as_is.step_seconds / twin.step_seconds:.2f}"
        )
