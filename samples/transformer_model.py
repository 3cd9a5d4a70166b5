"""A decoder's training step: scanned layers, causal attention, recomputation and Adam.

The arrays' dimensions have names. A `layout` maps those names to mesh axes, and is all that differs
between transformer_fsdp.py and transformer_tensor_parallel.py.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from common import array, constrain, shardings


class Config(NamedTuple):
    batch: int
    sequence: int
    layers: int
    width: int
    heads: int
    head_width: int
    hidden: int
    vocabulary: int
    dtype: Any  # of activations and matmuls; weights and Adam's state are float32


SIZES = {
    "small": Config(8, 8, 3, 32, 8, 4, 64, 64, jnp.float32),
    "full": Config(16, 1024, 16, 2048, 16, 128, 8192, 32768, jnp.bfloat16),
}

WEIGHTS = {
    "embed": ("vocabulary", "width"),
    "unembed": ("width", "vocabulary"),
    "layers": {
        "query": ("layers", "width", "heads", "head_width"),
        "key": ("layers", "width", "heads", "head_width"),
        "value": ("layers", "width", "heads", "head_width"),
        "out": ("layers", "heads", "head_width", "width"),
        "up": ("layers", "width", "hidden"),
        "down": ("layers", "hidden", "width"),
    },
}


def rms_norm(x):
    scale = jax.lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True) + 1e-6)
    return (x * scale).astype(x.dtype)


def attention(query, key, value):
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    causal = jnp.tri(query.shape[1], dtype=bool)
    weights = jax.nn.softmax(jnp.where(causal, scores.astype(jnp.float32), -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)


def layer(x, weights, place):
    normed = rms_norm(x)
    query, key, value = (
        place(jnp.einsum("bsw,whd->bshd", normed, weights[name]), "batch", "sequence", "heads", None)
        for name in ("query", "key", "value")
    )
    attended = jnp.einsum("bshd,hdw->bsw", attention(query, key, value), weights["out"])
    x = x + place(attended, "batch", "sequence", None)
    inner = place(rms_norm(x) @ weights["up"], "batch", "sequence", "hidden")
    return x + place(jax.nn.gelu(inner) @ weights["down"], "batch", "sequence", None)


def loss(weights, tokens, targets, dtype, place):
    weights = jax.tree.map(lambda w: w.astype(dtype), weights)
    x = place(weights["embed"][tokens], "batch", "sequence", None)
    x, _ = jax.lax.scan(jax.checkpoint(lambda x, w: (layer(x, w, place), None)), x, weights["layers"])
    logits = place(rms_norm(x) @ weights["unembed"], "batch", "sequence", "vocabulary")
    log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.mean(jnp.sum(jax.nn.one_hot(targets, logits.shape[-1]) * log_probabilities, axis=-1))


def adam(state, gradients):
    weights, mean, variance = state
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    # The absolute value lets any random state stand in for a real one.
    variance = jax.tree.map(lambda v, g: 0.99 * jnp.abs(v) + 0.01 * g * g, variance, gradients)
    weights = jax.tree.map(lambda w, m, v: w - 1e-3 * m * jax.lax.rsqrt(v + 1e-8), weights, mean, variance)
    return weights, mean, variance


def build_step(config, mesh, layout):
    """A jitted `(state, tokens, targets) -> (state, loss)`, and its arguments."""

    def declare(names, dtype=jnp.float32):
        return array(mesh, [getattr(config, name) for name in names], dtype, *map(layout.get, names))

    def place(x, *names):
        return constrain(mesh, x, *map(layout.get, names))

    def train_step(state, tokens, targets):
        value, gradients = jax.value_and_grad(loss)(state[0], tokens, targets, config.dtype, place)
        return adam(state, gradients), value

    weights = jax.tree.map(declare, WEIGHTS, is_leaf=lambda node: isinstance(node, tuple))
    state = (weights, weights, weights)
    tokens = declare(("batch", "sequence"), jnp.int32)
    step = jax.jit(train_step, out_shardings=(shardings(state), None), donate_argnums=0)
    return step, (state, tokens, tokens)
