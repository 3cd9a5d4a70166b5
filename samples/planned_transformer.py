"""A decoder's training step for any mix of six kinds of parallelism.

    hlotool plan samples/planned_transformer.py --chip v5p --topology 4x4x4 --max-axes 2

`hlotool plan` reads AXES and CHOICES, and calls `build`. The step has grouped-query attention, rotary
positions, a gated feed-forward or a mixture of experts, and Adam. Every layout computes the same thing.
It is written for one device, under `shard_map`, so that each axis's collectives can be read below.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from common import array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from transformer_model import adam, rms_norm

AXES = ["data", "pipeline", "fsdp", "expert", "context", "tensor"]
CHOICES = {"model": ["8b"], "sequence": [4096], "batch": [128], "recompute": ["layer", "attention"]}


class Model(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    vocabulary: int
    experts: int = 1
    block: int = 512  # tokens that attend, or are routed, together
    dtype: Any = jnp.bfloat16  # of activations and matmuls; weights and Adam's state are float32


MODELS = {
    "8b": Model(32, 4096, 32, 8, 128, 14336, 128256),
    "8x7b": Model(32, 4096, 32, 8, 128, 14336, 32000, experts=8),
    "1b": Model(16, 2048, 16, 8, 128, 8192, 32768),
    "tiny": Model(2, 16, 4, 2, 4, 32, 64, experts=4, block=4, dtype=jnp.float32),
}

# What a layer keeps for the backward pass. Attention's scores are never kept.
RECOMPUTE = {
    "layer": jax.checkpoint_policies.nothing_saveable,
    "attention": jax.checkpoint_policies.save_only_these_names("projection"),
}

# The mesh axes that split each kind of dimension.
BATCH = ("data", "fsdp", "expert", "pipeline")  # the last only outside the layers
STORED = ("fsdp", "expert", "context")  # a weight is stored in pieces, and gathered for use
EXPERT_STORED = ("fsdp", "context")
TABLE_STORED = (*STORED, "pipeline")

EXPERTS_A_TOKEN = 2
CAPACITY_FACTOR = 1.25
MICROBATCHES_A_STAGE = 4


def build(mesh, *, model, sequence, batch, recompute):
    """The step, its arguments, and the tokens that it trains on."""
    m, size = MODELS[model], mesh.shape
    for count, what, axes in [
        (batch, "sequences", BATCH),
        (sequence, "positions", ("context", "tensor")),
        (m.layers, "layers", ("pipeline",)),
        (m.experts, "experts", ("expert",)),
        (m.kv_heads, "key-value heads", ("tensor",)),
        (sequence // m.block if m.experts > 1 else sequence, "routing groups", ("context",)),
    ]:
        ways = math.prod(size[axis] for axis in axes)
        if count % ways:
            raise ValueError(f"{what} ({count}) don't divide {ways} ways")

    weights = declare_weights(m, mesh)
    specs = jax.tree.map(lambda w: w.sharding.spec, weights)

    def summed(gradient, spec):
        """Over the devices that hold the same piece of the weight."""
        copies = [axis for axis in AXES if axis not in jax.tree.leaves(tuple(spec))]
        return total(gradient, *copies).astype(jnp.float32) / (batch * sequence)

    @jax.shard_map(
        mesh=mesh,
        in_specs=((specs,) * 3, P(BATCH, "context"), P(BATCH, "context")),
        out_specs=((specs,) * 3, P()),
        check_vma=False,
    )
    def train_step(state, tokens, targets):
        narrow = jax.tree.map(lambda w: w.astype(m.dtype), state[0])
        value, gradients = jax.value_and_grad(loss)(narrow, tokens, targets, m, recompute)
        return adam(state, jax.tree.map(summed, gradients, specs)), total(value, *AXES) / (batch * sequence)

    tokens = array(mesh, (batch, sequence), jnp.int32, BATCH, "context")
    return jax.jit(train_step, donate_argnums=0), ((weights,) * 3, tokens, tokens), batch * sequence


def layer_weights(m):
    """Each weight's shape, and the axes that split it."""
    if m.experts == 1:
        router = {}
        up = (m.width, m.hidden), (STORED, "tensor")
        down = (m.hidden, m.width), ("tensor", STORED)
    else:
        router = {"router": ((m.width, m.experts), ())}
        up = (m.experts, m.width, m.hidden), ("expert", EXPERT_STORED, "tensor")
        down = (m.experts, m.hidden, m.width), ("expert", "tensor", EXPERT_STORED)
    key = (m.width, m.kv_heads, m.head_width), (STORED, "tensor")
    query = (m.width, m.heads, m.head_width), (STORED, "tensor")
    out = (m.heads, m.head_width, m.width), ("tensor", None, STORED)
    return router | {"query": query, "key": key, "value": key, "out": out, "gate": up, "up": up, "down": down}


def declare_weights(m, mesh):
    layers = {
        name: array(mesh, (m.layers, *shape), jnp.float32, "pipeline", *axes)
        for name, (shape, axes) in layer_weights(m).items()
    }
    table = array(mesh, (m.vocabulary, m.width), jnp.float32, "tensor", TABLE_STORED)
    return {"embed": table, "unembed": table, "layers": layers}


# Collectives that vanish on an axis of size 1.


def used(axes):
    return tuple(axis for axis in axes if jax.lax.axis_size(axis) > 1)


def gather(x, dimension, *axes):
    return jax.lax.all_gather(x, used(axes), axis=dimension, tiled=True) if used(axes) else x


def scatter(x, dimension, axis):
    return jax.lax.psum_scatter(x, axis, scatter_dimension=dimension, tiled=True) if used([axis]) else x


def total(x, *axes):
    return jax.lax.psum(x, used(axes)) if used(axes) else x


def exchange(x, split, join):
    return jax.lax.all_to_all(x, "expert", split, join, tiled=True) if used(["expert"]) else x


def first(count, axis):
    """The global number of the first of this device's `count` things."""
    return jax.lax.axis_index(axis) * count if used([axis]) else 0


def loss(weights, tokens, targets, m, recompute):
    """This device's share of the sum over all tokens."""
    one_layer = jax.checkpoint(lambda x, w: (layer(x, w, m), None), policy=RECOMPUTE[recompute])

    def stack(x):
        return jax.lax.scan(one_layer, x, weights["layers"])[0]

    embed, unembed = (gather(weights[name], 1, *TABLE_STORED) for name in ("embed", "unembed"))
    offset = first(len(embed), "tensor")
    x = embed.at[tokens - offset].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    x = scatter(x, 1, "tensor")
    x = pipelined(stack, x) if used(["pipeline"]) else stack(x)
    logits = jnp.einsum("bsw,vw->bsv", gather(rms_norm(x), 1, "tensor"), unembed).astype(jnp.float32)
    logits -= gather(jax.lax.stop_gradient(logits).max(-1, keepdims=True), 2, "tensor").max(-1, keepdims=True)
    chosen = jnp.sum(jax.nn.one_hot(targets - offset, len(unembed)) * logits)
    return jnp.sum(jnp.log(total(jnp.exp(logits).sum(-1), "tensor"))) / jax.lax.axis_size("tensor") - chosen


def pipelined(stack, x):
    """GPipe: at each tick every stage works on one microbatch, and hands it to the next."""
    stages, stage = jax.lax.axis_size("pipeline"), jax.lax.axis_index("pipeline")
    x = gather(x, 0, "pipeline")
    microbatches = x.reshape(math.gcd(len(x), MICROBATCHES_A_STAGE * stages), -1, *x.shape[1:])

    def tick(done, entering):
        handed = jax.lax.ppermute(done, "pipeline", [(n, n + 1) for n in range(stages - 1)])
        return (stack(jnp.where(stage == 0, entering, handed)),) * 2

    fed = jnp.pad(microbatches, [(0, stages - 1), (0, 0), (0, 0), (0, 0)])
    outputs = jax.lax.scan(tick, jnp.zeros_like(fed[0]), fed)[1][stages - 1 :]
    return scatter(jnp.where(stage == stages - 1, outputs.reshape(x.shape), 0), 0, "pipeline")


def layer(x, pieces, m):
    """Between the matmuls, the tensor axis splits the sequence."""
    w = dict(pieces)
    for name, (_, axes) in layer_weights(m).items():
        for dimension, split in enumerate(axes):
            if split in (STORED, EXPERT_STORED):
                w[name] = gather(w[name], dimension, *split)
    normed = gather(rms_norm(x), 1, "tensor")
    query, key, value = (kept(jnp.einsum("bsw,whd->bshd", normed, w[n])) for n in ("query", "key", "value"))
    x += kept(scatter(jnp.einsum("bshd,hdw->bsw", attention(query, key, value, m), w["out"]), 1, "tensor"))
    normed = gather(rms_norm(x), 1, "tensor")
    return x + scatter((mixture if m.experts > 1 else feed_forward)(normed, w, m), 1, "tensor")


def kept(x):
    return checkpoint_name(x, "projection")


def rotate(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def attention(query, key, value, m):
    """Each part of the context gathers all keys and values, and takes its own queries a block at a time."""
    batch, length, kv_heads, _ = key.shape
    block, positions = math.gcd(m.block, length), first(length, "context") + jnp.arange(length)
    key, value = (gather(x, 1, "context") for x in (rotate(key, positions), value))

    @jax.checkpoint
    def attend(inputs):
        queries, at = inputs
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", queries, key).astype(jnp.float32) * m.head_width**-0.5
        shares = jax.nn.softmax(jnp.where(at[:, None] >= jnp.arange(key.shape[1]), scores, -1e30))
        return jnp.einsum("bhgqk,bkhd->bqhgd", shares.astype(value.dtype), value)

    blocks = rotate(query, positions).reshape(batch, length // block, block, kv_heads, -1, m.head_width)
    attended = jax.lax.map(attend, (blocks.swapaxes(0, 1), positions.reshape(-1, block)))
    return attended.swapaxes(0, 1).reshape(query.shape)


def feed_forward(x, w, m):
    return (jax.nn.silu(kept(x @ w["gate"])) * kept(x @ w["up"])) @ w["down"]


def mixture(x, w, m):
    """Each block of tokens fills a fixed number of slots at each expert. The overflow is dropped."""
    groups = x.reshape(-1, m.block, m.width)
    shares = jax.nn.softmax((groups @ w["router"]).astype(jnp.float32))
    picked = jnp.sum(shares[..., None, :] > shares[..., None], axis=-1) < EXPERTS_A_TOKEN
    capacity = math.ceil(CAPACITY_FACTOR * EXPERTS_A_TOKEN * m.block / m.experts)
    slots = jax.nn.one_hot(jnp.where(picked, jnp.cumsum(picked, axis=1) - 1, -1), capacity, dtype=x.dtype)
    sent = exchange(jnp.einsum("gtec,gtw->egcw", slots, groups), 0, 1)
    done = feed_forward(sent.reshape(len(sent), -1, m.width), w, m).reshape(sent.shape)
    weighted = slots * shares[..., None].astype(x.dtype)
    return jnp.einsum("gtec,egcw->gtw", weighted, exchange(done, 1, 0)).reshape(x.shape)
