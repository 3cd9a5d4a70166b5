"""The programs of advice.py. Each is given None, or the finding whose remedy it is to follow."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

IN_VIEW, WRITTEN_AFTER = [], []


@dataclass
class Program:
    name: str
    kind: str
    machine: dict
    build: Callable


def program(group, kind, chip, topology=None):
    machine = {"chip": chip, "topology": topology}
    return lambda build: group.append(Program(build.__name__, kind, machine, build))


def mesh_of(devices):
    return AbstractMesh((devices,), ("x",), axis_types=(AxisType.Auto,))


def array(*dims, dtype="bfloat16", on=None, spec=()):
    return jax.ShapeDtypeStruct(dims, jnp.dtype(dtype), sharding=on and NamedSharding(on, P(*spec)))


def gradient(function, of=0):
    return jax.grad(lambda *args: function(*args).astype(jnp.float32).sum() ** 2, of)


def splash_kernel(mask, heads, block, shards=1):
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    sizes = splash.BlockSizes(**{f"block_{name}": block for name in names})
    masks = splash.MultiHeadMask([mask] * heads)
    return splash.make_splash_mha(masks, block_sizes=sizes, head_shards=1, q_seq_shards=shards)


def number(finding, pattern):
    return int(re.search(pattern, finding.remedy)[1])


def donated(finding):
    names = re.search(r"donate_argnames=\((.*?)\)", finding.remedy)[1] if finding else ""
    return re.findall(r"\w+", names)


@program(IN_VIEW, "undonated", "v6e")
def cache_update(finding):
    def step(cache, new, at):
        return jax.lax.dynamic_update_slice_in_dim(cache, new, at, 1)

    arguments = array(32, 8192, 8, 128), array(32, 1, 8, 128), array(dtype="int32")
    return jax.jit(step, donate_argnames=donated(finding)), arguments


@program(IN_VIEW, "copied-cache", "v5e")
def scanned_cache(finding):
    def layer(x, w, cache, layer, at):
        cache = cache.at[(*layer, jnp.arange(64), at)].set(x[:, :128])
        scores = jnp.einsum("bd,btd->bt", x[:, :128], cache[layer])
        return jnp.tanh((x + scores) @ w), cache

    def step(ws, cache, x, at):
        if not finding:
            return jax.lax.scan(lambda x, pair: layer(x, *pair, (), at), x, (ws, cache))
        body = lambda state, pair: (layer(state[0], pair[0], state[1], (pair[1],), at), None)  # noqa: E731
        return jax.lax.scan(body, (x, cache), (ws, jnp.arange(24)))[0]

    arguments = array(24, 4096, 4096), array(24, 64, 4096, 128), array(64, 4096), array(64, dtype="int32")
    return jax.jit(step, donate_argnums=1), arguments


@program(IN_VIEW, "plain-attention", "v5p")
def causal_attention(finding):
    if finding:
        kernel = splash_kernel(splash.CausalMask((8192, 8192)), 32, number(finding, r"BlockSizes (\d+)"))
        return gradient(kernel, (0, 1, 2)), (array(32, 8192, 128), *[array(8, 8192, 128)] * 2)
    plain = gradient(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), (0, 1, 2))
    return plain, (array(1, 8192, 32, 128), *[array(1, 8192, 8, 128)] * 2)


@program(IN_VIEW, "small-blocks", "v6e")
def default_blocks(finding):
    kernel = splash_kernel(
        splash.CausalMask((4096, 4096)), 8, number(finding, r"q=(\d+)") if finding else 128
    )
    return kernel, [array(8, 4096, 128)] * 3


@program(IN_VIEW, "unbalanced-kernel", "v5p")
def context_parallel(finding):
    length, mesh = 16384, mesh_of(4)
    rows = np.arange(length).reshape(8, -1)[[0, 7, 1, 6, 2, 5, 3, 4] if finding else slice(None)].ravel()
    mask = splash.CausalMask((length, length))
    mask.q_sequence = rows.astype(np.int32)
    kernel = splash_kernel(mask, 16, 1024, shards=4)
    specs = kernel.manual_sharding_spec(NamedSharding(mesh, P(None, "x"))), P(None, "x"), P(), P()
    run = jax.shard_map(
        lambda k, *qkv: k(*qkv), mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False
    )
    keys = array(16, length, 128, on=mesh)
    return lambda *qkv: run(kernel, *qkv), (array(16, length, 128, on=mesh, spec=(None, "x")), keys, keys)


@program(IN_VIEW, "whole-gather", "v6e", "2x2")
def sharded_custom_call(finding):
    def call(x):
        return jax.ffi.ffi_call("row_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    mesh = mesh_of(4)
    own = jax.shard_map(call, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    step = jax.jit(own if finding else call, out_shardings=NamedSharding(mesh, P("x")))
    return step, [array(16384, 4096, on=mesh, spec=("x",))]


@program(IN_VIEW, "sum-in-loop", "v6e", "2x2")
def mean_of_gradients(finding):
    mesh = mesh_of(4)

    def total(w, xs):
        add = lambda mean, x: (mean + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w) / 8, None)  # noqa: E731
        return jax.lax.scan(add, jnp.zeros_like(w), xs)[0]

    def summed(w, xs):
        return jax.lax.psum(total(w, xs), "x")

    own = jax.shard_map(summed, mesh=mesh, in_specs=(P(), P(None, "x")), out_specs=P(), check_vma=False)
    return own if finding else total, (
        array(4096, 4096, on=mesh),
        array(8, 1024, 4096, on=mesh, spec=(None, "x")),
    )


@program(IN_VIEW, "slow-op", "v5e")
def picked_labels(finding):
    def step(scores, labels):
        if finding:
            return (scores * jax.nn.one_hot(labels, 10)).sum(-1).mean()
        return jnp.take_along_axis(scores, labels[:, None], 1).mean()

    return step, (array(65536, 10, dtype="float32"), array(65536, dtype="int32"))


@program(IN_VIEW, "slow-op", "v4")
def vmapped_update(finding):
    def step(x, update, start):
        if finding:
            return x.at[jnp.arange(100)[:, None], start[:, None] + jnp.arange(2)].set(update)
        return jax.vmap(lambda x, u, at: jax.lax.dynamic_update_slice(x, u, (at,)))(x, update, start)

    return step, (array(100, 32, dtype="float32"), array(100, 2, dtype="float32"), array(100, dtype="int32"))


@program(IN_VIEW, "slow-op", "v6e")
def reversal(finding):
    def step(x):
        flip = jnp.eye(31, dtype=x.dtype)[::-1]
        return (jnp.matmul(x, flip, precision="highest") if finding else x[..., ::-1]) + 1

    return step, [array(8, 64, 16, 16, 8, 31, dtype="float32")]


@program(IN_VIEW, "slow-op", "v6e")
def triangular_solve(finding):
    def by_matmuls(a, b):
        rows, columns = np.indices((128, 128))
        x = jnp.eye(128) / jnp.diagonal(a, axis1=-2, axis2=-1)[..., None]
        with jax.default_matmul_precision("highest"):
            for size in 2 ** np.arange(7):
                x -= x @ jnp.where((rows // size ^ 1 == columns // size) & (rows > columns), a, 0) @ x
            return x @ b

    def solve(a, b):
        return jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=True)

    return by_matmuls if finding else solve, [array(512, 128, 128, dtype="float32")] * 2


@program(IN_VIEW, "slow-op", "v5p")
def top_k_of_a_batch(finding):
    def step(x):
        return jax.lax.top_k(x.reshape(-1, 32768) if finding else x, 4)

    return step, [array(16, 8, 32768, dtype="float32")]


@program(IN_VIEW, "f32-matmul", "v5e")
def highest_precision(finding):
    def step(x, w):
        precision = None if finding else "highest"
        return jnp.matmul(x, w, precision=precision, preferred_element_type=jnp.float32)

    return step, [array(4096, 4096, dtype="bfloat16" if finding else "float32")] * 2


@program(IN_VIEW, "recomputation", "v5p")
def checkpointed_layers(finding):
    def layer(x, w):
        keep = lambda name: checkpoint_name(x @ w[name], "kept" if finding and name in finding.remedy else "")  # noqa: E731
        return x + (jax.nn.silu(keep("gate")) * keep("up")) @ w["down"], None

    def loss(weights, x):
        policy = jax.checkpoint_policies.save_only_these_names("kept")
        return jax.lax.scan(jax.checkpoint(layer, policy=policy), x, weights)[0]

    weights = {"gate": array(8, 4096, 8192), "up": array(8, 4096, 8192), "down": array(8, 8192, 4096)}
    return gradient(loss), (weights, array(8192, 4096))


def sharded_layers(devices, tokens, layers=4):
    mesh = mesh_of(devices)

    def loss(weights, x):
        for w in weights:
            x = jax.lax.with_sharding_constraint(jnp.tanh(x @ w), NamedSharding(mesh, P("x")))
        return x

    weights = [array(4096, 4096, on=mesh, spec=("x",))] * layers
    step = jax.jit(gradient(loss), out_shardings=[w.sharding for w in weights])
    return step, (weights, array(tokens, 4096, on=mesh, spec=("x",)))


@program(IN_VIEW, "exposed-collective", "v6e", "2x4")
def fully_sharded(_):
    return sharded_layers(8, 32768)


@program(IN_VIEW, "exposed-collective", "v5e", "4x4")
def fully_sharded_on_16(_):
    return sharded_layers(16, 65536)


# These were written once the rules were done, and no rule was changed for them.


def normed(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


@program(WRITTEN_AFTER, "plain-attention", "v5e")
def encoder_stack(finding):
    def attend(q, k, v):
        if finding:
            kernel = splash_kernel(splash.FullMask((2048, 2048)), 12, number(finding, r"BlockSizes (\d+)"))
            return jax.vmap(kernel)(q, k, v)
        return jax.nn.softmax(q @ k.mT) @ v

    def layer(x, w):
        q, k, v = jnp.einsum("bsd,cdhk->cbhsk", normed(x), w["qkv"])
        x += jnp.einsum("bhsk,hkd->bsd", attend(q, k, v), w["out"])
        return x + jax.nn.gelu(normed(x) @ w["up"]) @ w["down"], None

    shapes = {"qkv": (3, 768, 12, 64), "out": (12, 64, 768), "up": (768, 3072), "down": (3072, 768)}
    weights = {name: array(6, *dims) for name, dims in shapes.items()}
    return gradient(lambda w, x: jax.lax.scan(layer, x, w)[0]), (weights, array(2, 2048, 768))


@program(WRITTEN_AFTER, "undonated", "v5p")
def decoding_two_caches(finding):
    def step(w, caches, x, at):
        rows = jnp.arange(16)
        keys, values = (cache.at[rows, at].set(x @ w) for cache in caches)
        weights = jax.nn.softmax(jnp.einsum("bd,btd->bt", x, keys))
        return jnp.einsum("bt,btd->bd", weights, values), (keys, values)

    arguments = array(1024, 1024), (array(16, 8192, 1024),) * 2, array(16, 1024), array(16, dtype="int32")
    return jax.jit(step, donate_argnames=donated(finding)), arguments


@program(WRITTEN_AFTER, "copied-cache", "7x")
def scanned_prefill_chunk(finding):
    def layer(x, w, cache, place, at):
        new = (x @ w).reshape(*[1] * len(place), 8, 64, 1024)
        cache = jax.lax.dynamic_update_slice(cache, new, (*place, 0, at, 0))
        return x + jnp.einsum("bsd,btd->bst", x, cache[place])[..., :1024], cache

    def step(ws, cache, x, at):
        if finding:
            return jax.lax.fori_loop(0, 12, lambda n, s: layer(s[0], ws[n], s[1], (n,), at), (x, cache))
        return jax.lax.scan(lambda x, pair: layer(x, *pair, (), at), x, (ws, cache))

    arguments = array(12, 1024, 1024), array(12, 8, 8192, 1024), array(8, 64, 1024), array(dtype="int32")
    return jax.jit(step, donate_argnums=1), arguments


@program(WRITTEN_AFTER, "slow-op", "v6e")
def cluster_means(finding):
    def step(points, centres):
        nearest = jnp.argmax(points @ centres.T, -1)
        if finding:
            return jax.nn.one_hot(nearest, 256, dtype=points.dtype).T @ points
        return jax.ops.segment_sum(points, nearest, 256)

    return step, (array(262144, 256), array(256, 256))


@program(WRITTEN_AFTER, "slow-op", "v5e")
def router(finding):
    def step(x, w):
        logits = (x @ w).astype(jnp.float32)
        return jax.lax.top_k(logits.reshape(-1, 256), 2)[1] if finding else jnp.argsort(-logits)[..., :2]

    return step, (array(8, 4096, 2048), array(2048, 256))


@program(WRITTEN_AFTER, "sum-in-loop", "v5p", "2x2x2")
def microbatches_of_a_stack(finding):
    def loss(ws, x):
        return jax.lax.scan(lambda x, w: (jax.nn.relu(x @ w), None), x, ws)[0].astype(jnp.float32).sum()

    def total(ws, xs):
        return jax.lax.scan(lambda sum, x: (sum + jax.grad(loss)(ws, x), None), jnp.zeros_like(ws), xs)[0]

    def summed(ws, xs):
        return jax.lax.psum(total(ws, xs), "x")

    mesh = mesh_of(8)
    own = jax.shard_map(summed, mesh=mesh, in_specs=(P(), P(None, "x")), out_specs=P(), check_vma=False)
    return own if finding else total, (
        array(6, 4096, 4096, on=mesh),
        array(4, 8192, 4096, on=mesh, spec=(None, "x")),
    )


@program(WRITTEN_AFTER, "recomputation", "7x")
def checkpointed_blocks(finding):
    def block(x, w):
        def times(x, name):
            return checkpoint_name(x @ w[name], "kept" if finding and name in finding.remedy else "")

        return x + times(jax.nn.gelu(times(jax.nn.gelu(times(normed(x), "first")), "second")), "third")

    def loss(weights, x):
        for w in weights:
            x = jax.checkpoint(block, policy=jax.checkpoint_policies.save_only_these_names("kept"))(x, w)
        return x

    weights = [{"first": array(4096, 8192), "second": array(8192, 8192), "third": array(8192, 4096)}] * 4
    return gradient(loss), (weights, array(16384, 4096))


@program(WRITTEN_AFTER, "exposed-collective", "v5p", "2x2x1")
def tensor_parallel_pair(_):
    mesh = mesh_of(4)

    def step(x, up, down):
        return jax.lax.with_sharding_constraint(jax.nn.silu(x @ up) @ down, NamedSharding(mesh, P("x")))

    up, down = array(8192, 16384, on=mesh, spec=(None, "x")), array(16384, 8192, on=mesh, spec=("x",))
    return step, (array(4096, 8192, on=mesh, spec=("x",)), up, down)
