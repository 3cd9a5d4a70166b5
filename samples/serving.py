"""A Llama-shaped decoder's two serving steps: prefill fills the KV cache, and decode makes one token.

    hlotool plan samples/serving.py --chip v5litepod-8 --axis data=1,2 --axis tensor=4,8 \
        --choice phase=prefill,decode --choice batch=8..256 --each phase \
        -- {phase} --model 8b --mesh {data},{tensor} --batch {batch}

It is an ordinary script, which knows nothing of hlotool. Weights are int8 with a scale for each column.
Positions and normalization weights are left out, since they cost little.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
from common import constrain
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from transformer_model import rms_norm


class Model(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    vocabulary: int


MODELS = {
    "70b": Model(80, 8192, 64, 8, 128, 28672, 128256),
    "8b": Model(32, 4096, 32, 8, 128, 14336, 128256),
    "tiny": Model(2, 16, 4, 2, 4, 32, 64),
}
CACHE = None, "data", "tensor"  # layers, sequences, heads; then positions and a head's width


def make_weights(m, mesh, kv_heads):
    def matrix(shape, *axes):
        values = jnp.ones(shape, jnp.int8, device=NamedSharding(mesh, P(*axes)))
        columns = NamedSharding(mesh, P(*axes[:-2], axes[-1]))
        return values, jnp.full((*shape[:-2], shape[-1]), 1 / shape[-2], jnp.bfloat16, device=columns)

    queries, keys = m.heads * m.head_width, kv_heads * m.head_width
    widening = {"query": queries, "key": keys, "value": keys, "gate": m.hidden, "up": m.hidden}
    layers = {name: matrix((m.layers, m.width, n), None, None, "tensor") for name, n in widening.items()}
    for name, n in {"out": queries, "down": m.hidden}.items():
        layers[name] = matrix((m.layers, n, m.width), None, "tensor", None)
    embed = jnp.ones((m.vocabulary, m.width), jnp.bfloat16, device=NamedSharding(mesh, P("tensor")))
    return {"embed": embed, "layers": layers, "unembed": matrix((m.width, m.vocabulary), None, "tensor")}


def project(x, matrix):
    values, scales = matrix
    return x @ values.astype(x.dtype) * scales


def attend(query, keys, values, start):
    """Each query sees the positions up to its own."""
    batch, length, _ = query.shape
    query = query.reshape(batch, length, keys.shape[1], -1, keys.shape[-1])
    scores = jnp.einsum("bqhgd,bhkd->bhgqk", query, keys).astype(jnp.float32) * keys.shape[-1] ** -0.5
    seen = jnp.arange(keys.shape[2]) <= start + jnp.arange(length)[:, None]
    shares = jax.nn.softmax(jnp.where(seen, scores, -1e30)).astype(values.dtype)
    return jnp.einsum("bhgqk,bhkd->bqhgd", shares, values).reshape(batch, length, -1)


def forward(mesh, weights, cache, tokens, start):
    """Writes the tokens' keys and values at `start`, and returns each sequence's next token."""
    batch, length = tokens.shape

    def layer(state, numbered):
        (x, cache), (number, w) = state, numbered
        normed = rms_norm(x)

        def written(held, name):
            new = project(normed, w[name]).reshape(1, batch, length, -1, held.shape[-1]).swapaxes(2, 3)
            return constrain(mesh, jax.lax.dynamic_update_slice(held, new, (number, 0, 0, start, 0)), *CACHE)

        cache = {name: written(held, name) for name, held in cache.items()}
        attended = attend(project(normed, w["query"]), cache["key"][number], cache["value"][number], start)
        x = constrain(mesh, x + project(attended, w["out"]), "data")
        normed = rms_norm(x)
        hidden = jax.nn.silu(project(normed, w["gate"])) * project(normed, w["up"])
        return (constrain(mesh, x + project(hidden, w["down"]), "data"), cache), None

    x = constrain(mesh, weights["embed"][tokens], "data")
    (x, cache), _ = jax.lax.scan(layer, (x, cache), (jnp.arange(len(cache["key"])), weights["layers"]))
    return project(rms_norm(x[:, -1:]), weights["unembed"]).argmax(-1), cache


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("phase", choices=["prefill", "decode"])
    parser.add_argument("--model", choices=MODELS, default="tiny")
    parser.add_argument("--mesh", default=f"{jax.device_count()},1", metavar="DATA,TENSOR")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--context", type=int, default=2048, help="positions in decode's KV cache")
    given = parser.parse_args()
    m, shape = MODELS[given.model], tuple(map(int, given.mesh.split(",")))
    mesh = jax.make_mesh(shape, ("data", "tensor"), axis_types=(AxisType.Auto,) * 2)
    kv_heads = max(m.kv_heads, mesh.shape["tensor"])  # past that many ways, devices repeat a head
    length, positions = (given.prompt, given.prompt) if given.phase == "prefill" else (1, given.context)

    def zeros(shape, dtype, *axes):
        return jnp.zeros(shape, dtype, device=NamedSharding(mesh, P(*axes)))

    held = (m.layers, given.batch, kv_heads, positions, m.head_width)
    cache = {name: zeros(held, jnp.bfloat16, *CACHE) for name in ("key", "value")}
    tokens = zeros((given.batch, length), jnp.int32, "data")

    def step(weights, cache, tokens, start):
        return forward(mesh, weights, cache, tokens, start)

    weights = make_weights(m, mesh, kv_heads)
    tokens, cache = jax.jit(step, donate_argnums=1)(weights, cache, tokens, positions - length)
    print(f"{given.phase} gave {tokens.size} tokens")


if __name__ == "__main__":
    main()
