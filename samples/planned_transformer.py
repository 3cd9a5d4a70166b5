"""A decoder's training step for any mix of six kinds of parallelism.

    hlotool plan samples/planned_transformer.py --chip v5p --topology 4x4x4 --max-axes 2

`hlotool plan` reads AXES and CHOICES, and calls `build`. The step has grouped-query attention, rotary
positions, a gated feed-forward or a mixture of experts, and Adam. Every layout computes the same thing.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from common import array, constrain, shardings
from jax.ad_checkpoint import checkpoint_name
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
BATCH = ("data", "fsdp", "expert")
STORED = ("fsdp", "expert", "context")  # a weight is stored in pieces, and gathered for use
EXPERT_STORED = ("fsdp", "context")
SPREAD = ("context", "tensor")  # the sequence, between a layer's matmuls

EXPERTS_A_TOKEN = 2
CAPACITY_FACTOR = 1.25
MICROBATCHES_A_STAGE = 4


def build(mesh, *, model, sequence, batch, recompute):
    """The step, its arguments, and the tokens that it trains on."""
    m, size = MODELS[model], mesh.shape
    for count, what, axes in [
        (batch, "sequences", (*BATCH, "pipeline")),
        (sequence, "positions", SPREAD),
        (m.layers, "layers", ("pipeline",)),
        (m.experts, "experts", ("expert",)),
        (m.kv_heads, "key-value heads", ("tensor",)),
        (sequence // m.block if m.experts > 1 else sequence, "routing groups", ("context",)),
    ]:
        ways = math.prod(size[axis] for axis in axes)
        if count % ways:
            raise ValueError(f"{what} ({count}) don't divide {ways} ways")

    def train_step(state, tokens, targets):
        value, gradients = jax.value_and_grad(loss)(state[0], tokens, targets, m, mesh, recompute)
        return adam(state, gradients), value

    state = (declare_weights(m, mesh),) * 3
    tokens = array(mesh, (batch, sequence), jnp.int32, (*BATCH, "pipeline"), "context")
    step = jax.jit(train_step, out_shardings=(shardings(state), None), donate_argnums=0)
    return step, (state, tokens, tokens), batch * sequence


def declare_weights(m, mesh):
    def stacked(shape, *axes):
        return array(mesh, (m.layers, *shape), jnp.float32, "pipeline", *axes)

    layers = {
        "query": stacked((m.width, m.heads, m.head_width), STORED, "tensor"),
        "key": stacked((m.width, m.kv_heads, m.head_width), STORED, "tensor"),
        "value": stacked((m.width, m.kv_heads, m.head_width), STORED, "tensor"),
        "out": stacked((m.heads, m.head_width, m.width), "tensor", None, STORED),
    }
    if m.experts == 1:
        up = stacked((m.width, m.hidden), STORED, "tensor")
        down = stacked((m.hidden, m.width), "tensor", STORED)
    else:
        layers["router"] = stacked((m.width, m.experts))
        up = stacked((m.experts, m.width, m.hidden), "expert", EXPERT_STORED, "tensor")
        down = stacked((m.experts, m.hidden, m.width), "expert", "tensor", EXPERT_STORED)
    table = array(mesh, (m.vocabulary, m.width), jnp.float32, "tensor", (*STORED, "pipeline"))
    return {"embed": table, "unembed": table, "layers": layers | {"gate": up, "up": up, "down": down}}


def loss(weights, tokens, targets, m, mesh, recompute):
    """Outside the layers, the pipeline's devices take a share of the batch too."""
    place, rows = functools.partial(constrain, mesh), (*BATCH, "pipeline")
    weights = jax.tree.map(lambda w: w.astype(m.dtype), weights)
    one_layer = jax.checkpoint(lambda x, w: (layer(x, w, m, mesh), None), policy=RECOMPUTE[recompute])

    def stack(x, layers):
        return jax.lax.scan(one_layer, x, layers)[0]

    x = place(place(weights["embed"], "tensor")[tokens], rows, "context")
    x = place(x, rows, SPREAD)
    x = (
        pipelined(stack, x, weights["layers"], mesh)
        if mesh.shape["pipeline"] > 1
        else stack(x, weights["layers"])
    )
    x = place(rms_norm(place(x, rows, SPREAD)), rows, "context")
    logits = place(jnp.einsum("bsw,vw->bsv", x, weights["unembed"]), rows, "context", "tensor")
    logits = logits.astype(jnp.float32)
    chosen = jnp.sum(jax.nn.one_hot(targets, m.vocabulary) * logits, axis=-1)
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - chosen)


def pipelined(stack, x, layers, mesh):
    """GPipe: at each tick every stage works on one microbatch, and hands it to the next."""
    stages, place = mesh.shape["pipeline"], functools.partial(constrain, mesh)
    a_shard = x.shape[0] // math.prod(mesh.shape[axis] for axis in BATCH)
    count = math.gcd(a_shard, MICROBATCHES_A_STAGE * stages)
    layers = jax.tree.map(lambda w: w.reshape(stages, -1, *w.shape[1:]), layers)
    microbatches = place(x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), None, BATCH, SPREAD)
    stage = jnp.arange(stages).reshape(-1, 1, 1, 1)

    def tick(held, entering):
        held = place(jnp.where(stage == 0, entering, jnp.roll(held, 1, axis=0)), "pipeline", BATCH, SPREAD)
        held = jax.vmap(stack, spmd_axis_name="pipeline")(held, layers)
        return held, place(held, "pipeline", BATCH, SPREAD)

    fed = jnp.pad(microbatches, [(0, stages - 1), (0, 0), (0, 0), (0, 0)])
    _, outputs = jax.lax.scan(tick, jnp.zeros((stages, *microbatches.shape[1:]), x.dtype), fed)
    finished = jnp.sum(jnp.where(stage == stages - 1, outputs[stages - 1 :], 0), axis=1, dtype=x.dtype)
    return place(finished, None, BATCH, SPREAD).swapaxes(0, 1).reshape(x.shape)


def layer(x, w, m, mesh):
    place = functools.partial(constrain, mesh)
    x = place(x, BATCH, SPREAD)
    normed = place(rms_norm(x), BATCH, "context")
    query, key, value = (
        kept(place(jnp.einsum("bsw,whd->bshd", normed, w[name]), BATCH, "context", "tensor"))
        for name in ("query", "key", "value")
    )
    attended = attention(rotate(query), rotate(key), value, m, mesh)
    x = x + kept(place(jnp.einsum("bshd,hdw->bsw", attended, w["out"]), BATCH, SPREAD))
    normed = place(rms_norm(x), BATCH, "context")
    return x + place((mixture if m.experts > 1 else feed_forward)(normed, w, m, place), BATCH, SPREAD)


def kept(x):
    return checkpoint_name(x, "projection")


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def attention(query, key, value, m, mesh):
    """Each part of the context gathers all keys and values, and takes its own queries a block at a time."""
    place, parts = functools.partial(constrain, mesh), mesh.shape["context"]
    batch, sequence = query.shape[:2]
    block = math.gcd(m.block, sequence // parts)
    key, value = (place(x, BATCH, None, "tensor") for x in (key, value))
    positions = jnp.arange(sequence)

    @jax.checkpoint
    def attend(inputs):
        queries, at = inputs
        scores = jnp.einsum("bpqhgd,bkhd->bphgqk", queries, key) * m.head_width**-0.5
        scores = place(scores, BATCH, "context", "tensor").astype(jnp.float32)
        shares = jax.nn.softmax(jnp.where(at[:, None, None, :, None] >= positions, scores, -1e30))
        mixed = jnp.einsum("bphgqk,bkhd->bpqhgd", shares.astype(value.dtype), value)
        return place(mixed, BATCH, "context", None, "tensor")

    blocks = jnp.moveaxis(
        query.reshape(batch, parts, -1, block, m.kv_heads, m.heads // m.kv_heads, m.head_width), 2, 0
    )
    attended = jax.lax.map(attend, (blocks, positions.reshape(parts, -1, block).swapaxes(0, 1)))
    return place(jnp.moveaxis(attended, 0, 2).reshape(query.shape), BATCH, "context", "tensor")


def feed_forward(x, w, m, place):
    gate, up = (kept(place(x @ w[name], BATCH, "context", "tensor")) for name in ("gate", "up"))
    return (jax.nn.silu(gate) * up) @ w["down"]


def mixture(x, w, m, place):
    """Each block of tokens fills a fixed number of slots at each expert. The overflow is dropped."""
    groups = x.reshape(x.shape[0], -1, m.block, m.width)
    shares = jax.nn.softmax((groups @ w["router"]).astype(jnp.float32))
    rank = jnp.sum(shares[..., None, :] > shares[..., None], axis=-1)
    picked = rank < EXPERTS_A_TOKEN
    capacity = math.ceil(CAPACITY_FACTOR * EXPERTS_A_TOKEN * m.block / m.experts)
    slots = jax.nn.one_hot(jnp.where(picked, jnp.cumsum(picked, axis=2) - 1, -1), capacity, dtype=x.dtype)

    at_home, at_experts = (None, BATCH, "context"), ("expert", BATCH[:-1], "context")
    sent = place(place(jnp.einsum("bgtec,bgtw->ebgcw", slots, groups), *at_home), *at_experts)
    gate, up = (
        kept(place(jnp.einsum("ebgcw,ewh->ebgch", sent, w[name]), *at_experts, None, "tensor"))
        for name in ("gate", "up")
    )
    done = jnp.einsum("ebgch,ehw->ebgcw", jax.nn.silu(gate) * up, w["down"])
    returned = place(place(done, *at_experts, None, "tensor"), *at_home, None, "tensor")
    weighted = slots * shares[..., None].astype(x.dtype)
    return jnp.einsum("bgtec,ebgcw->bgtw", weighted, returned).reshape(x.shape)
