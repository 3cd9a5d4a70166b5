"""A dropless layer of experts, whose tokens travel by ragged all-to-all. `gains.py` times it."""

import jax
import jax.numpy as jnp

import hlotool

DEVICES = 8
CHOSEN = 4  # experts for each token


def offsets(sizes, axis):
    return jnp.cumsum(sizes, axis) - sizes


def exchange(rows, room, sent):
    """`sent[a, b]` rows go from device a to device b."""
    me = jax.lax.axis_index("expert")
    buffer = jnp.zeros((room, rows.shape[1]), rows.dtype)
    tables = offsets(sent, 1)[me], sent[me], offsets(sent, 0)[me], sent[:, me]
    return jax.lax.ragged_all_to_all(rows, buffer, *tables, axis_name="expert")


def layer(x, router, gate, up, down):
    shares, chosen = jax.lax.top_k(jax.nn.softmax((x @ router).astype(jnp.float32)), CHOSEN)
    order, own, room = jnp.argsort(chosen.ravel()), len(up), 2 * chosen.size
    counts = jax.lax.all_gather(jnp.bincount(chosen.ravel(), length=DEVICES * own), "expert")
    counts = counts.reshape(DEVICES, DEVICES, own)
    mine = counts[:, jax.lax.axis_index("expert")]
    experts = jnp.repeat(jnp.tile(jnp.arange(own), DEVICES), mine.ravel(), total_repeat_length=room)
    by_expert = jnp.argsort(experts)

    def matmul(rows, weights):
        return jax.lax.ragged_dot(rows, weights, mine.sum(0), preferred_element_type=x.dtype)

    h = exchange(x[order // CHOSEN], room, counts.sum(-1))[by_expert]
    h = matmul(jax.nn.silu(matmul(h, gate)) * matmul(h, up), down)[jnp.argsort(by_expert)]
    h = exchange(h, chosen.size, counts.sum(-1).T)[jnp.argsort(order)]
    return x + jnp.einsum("tkd,tk->td", h.reshape(len(x), CHOSEN, -1), shares.astype(x.dtype))


def dump(*, backward, tokens=8192, width=4096, hidden=1536, experts=64):
    mesh = jax.sharding.AbstractMesh((DEVICES,), ("expert",), (jax.sharding.AxisType.Auto,))
    split, wide = jax.P("expert"), (experts, width, hidden)
    specs = split, jax.P(), split, split, split
    shapes = (DEVICES * tokens, width), (width, experts), wide, wide, (experts, hidden, width)
    arguments = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    forward = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    gradient = jax.grad(lambda *given: (forward(*given).astype(jnp.float32) ** 2).sum(), range(len(specs)))
    step = jax.jit(gradient if backward else forward)
    return hlotool.parse(hlotool.dump(step, *arguments, chip="v5p", topology="2x2x2"))
