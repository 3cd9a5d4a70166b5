"""Kernels whose work depends on sequence lengths, group sizes, masks or the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hlotool
from hlotool.hlo import HloError

SEQUENCES, LENGTH, PAGE, HEADS = 8, 1024, 128, 2
PAGES = SEQUENCES * LENGTH // PAGE
TOKEN_BYTES = 2 * HEADS * 128 * 2
QUERIES = (SEQUENCES, 16, 128), jnp.bfloat16
LENGTHS, TABLE = ((SEQUENCES,), jnp.int32), ((SEQUENCES, LENGTH // PAGE), jnp.int32)


def paged(q, cache, lens, table):
    return paged_attention(q, cache, cache, lens + 1, table, pages_per_compute_block=2)


def ragged(q, cache, lens, table, offsets, count):
    blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 8}
    return ragged_paged_attention(q, cache, lens + 1, table, offsets, count, **blocks)


@pytest.fixture(scope="module", params=["paged", "ragged"])
def decoding(request, lower):
    if request.param == "paged":
        return lower(paged, QUERIES, ((HEADS, PAGES, PAGE, 128), jnp.bfloat16), LENGTHS, TABLE)
    cache = (PAGES, PAGE, 2 * HEADS, 128), jnp.bfloat16
    return lower(ragged, QUERIES, cache, LENGTHS, TABLE, ((SEQUENCES + 1,), jnp.int32), ((1,), jnp.int32))


def tokens_read(work):
    return pytest.approx(work.hbm_bytes / TOKEN_BYTES, rel=0.15)  # besides the queries and the results


def test_with_nothing_known_the_cache_is_full(works, decoding):
    (found,) = works(decoding)
    assert found.hbm_bytes >= SEQUENCES * LENGTH * TOKEN_BYTES
    assert tokens_read(found) == SEQUENCES * LENGTH
    assert not found.unmodelled
    assert any("full cache: 8 sequences of 1,024 tokens" in said for said in found.assumptions)


def test_no_estimate_is_under_the_time_that_reading_the_cache_takes(decoding):
    estimate = hlotool.estimate(decoding, chip="v5e")
    assert estimate.step_seconds > SEQUENCES * LENGTH * TOKEN_BYTES / 819e9


@pytest.mark.parametrize("values", [{"lens": [511] * 4 + [255] * 4}, {"lengths": [512] * 4 + [256] * 4}])
def test_lengths_are_given_by_argument_or_by_role(works, decoding, values):
    (found,) = works(decoding, values=values)
    assert tokens_read(found) == 4 * 512 + 4 * 256
    assert not any("full cache" in said for said in found.assumptions)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"lenghts": 5}, "no integer argument or kernel's table is named lenghts"),
        ({"group_sizes": 5}, "no integer argument or kernel's table is named group_sizes"),
        ({"lens": [1, 2, 3]}, "lens holds 8 integers, but 3 were given"),
        ({"lens": 2**40}, "holds only"),
        ({"lens": 1.5}, "must be an integer"),
        ({"lengths": LENGTH + 1}, "up to 1,024 tokens"),
    ],
)
def test_values_that_fit_nothing_are_refused(decoding, values, said):
    with pytest.raises(HloError, match=said):
        hlotool.estimate(decoding, values=values)


def test_a_dump_records_lengths_but_not_tokens():
    def step(tokens, embedding, cache, lens, table):
        return paged(embedding[tokens], cache, lens, table)

    shapes = [jax.ShapeDtypeStruct(d, jnp.bfloat16) for d in ((99, 16, 128), (HEADS, PAGES, PAGE, 128))]
    tokens, lens = np.arange(8, dtype=np.int32), jnp.full(SEQUENCES, 255)
    text = hlotool.dump(step, tokens, *shapes, lens, np.zeros(*TABLE), chip="v5e", stage="lowered")
    module = hlotool.parse(text)
    assert module.hints["values"] == "3:255x8"

    def flops(**options):
        return hlotool.estimate(module, **options).matmul_flops

    assert flops() == 4 * SEQUENCES * 16 * 256 * 128
    assert flops(values={"lens": 1023}) == 4 * SEQUENCES * 16 * 1024 * 128


def test_a_dump_keeps_a_mask_table_that_jax_passes_as_an_argument():
    class Prefix(splash.Mask):
        shape = (8192, 8192)

        def __getitem__(self, index):
            queries, keys = (np.arange(8192)[part] for part in index)
            return (queries[:, None] >= keys) | (keys < 7168)

        __eq__, __hash__ = object.__eq__, object.__hash__

    attend = splash.make_splash_mha(splash.MultiHeadMask([Prefix()]), head_shards=1, q_seq_shards=1)
    x = jax.ShapeDtypeStruct((1, 8192, 128), jnp.bfloat16)
    text = hlotool.dump(lambda kernel, x: kernel(x, x, x), attend, x, chip="v5p", stage="lowered")
    blocks = 64 * 56 + sum(range(9))
    assert hlotool.estimate(hlotool.parse(text)).matmul_flops == blocks * 4 * 128**3


def test_two_calls_of_one_kernel_keep_their_own_sizes(lower):
    def twice(lhs, rhs, many, few):
        return [gmm(lhs, rhs, sizes) for sizes in (many, few)]

    arrays = ((1024, 128), jnp.bfloat16), ((4, 128, 128), jnp.bfloat16), *[((4,), jnp.int32)] * 2
    estimate = hlotool.estimate(lower(twice, *arrays), values={"many": 256, "few": [128, 0, 0, 128]})
    kernels = [op.cost.matmul_flops for op in estimate.ops if op.cost.is_kernel]
    assert sorted(kernels) == [2 * rows * 128 * 128 for rows in (256, 1024)]


def estimate_on_four(function, specs, *dims):
    mesh = AbstractMesh((4,), ("x",), axis_types=(AxisType.Auto,))
    arrays = [
        jax.ShapeDtypeStruct(
            each, jnp.int32 if len(each) == 1 else jnp.bfloat16, sharding=NamedSharding(mesh, spec)
        )
        for each, spec in zip(dims, specs, strict=True)
    ]
    return hlotool.estimate(hlotool.parse(hlotool.dump(lambda *a: function(mesh, *a), *arrays, chip="v5e")))


def test_the_busiest_shard_of_causal_attention_sets_the_step():
    causal, rows = np.tri(1024, dtype=bool), np.arange(1024).reshape(8, 128)
    masks = causal, causal[rows[[0, 7, 1, 6, 2, 5, 3, 4]].ravel()]
    by_query = P(None, "x")

    def both(mesh, *qkv):
        for mask in masks:
            mask = splash.MultiHeadMask([splash.NumpyMask(mask)])
            kernel = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=4)
            specs = kernel.manual_sharding_spec(NamedSharding(mesh, by_query)), by_query, P(), P()
            attend = jax.shard_map(
                lambda k, *a: k(*a), mesh=mesh, in_specs=specs, out_specs=by_query, check_vma=False
            )
            qkv = attend(kernel, *qkv), *qkv[1:]
        return qkv[0]

    estimate = estimate_on_four(both, (by_query, P(), P()), *[(1, 1024, 128)] * 3)
    plain, balanced = (op for op in estimate.ops if op.cost.is_kernel)
    assert (plain.cost.matmul_flops, balanced.cost.matmul_flops) == ((7 + 8) * 4 * 128**3, 9 * 4 * 128**3)
    assert balanced.seconds < plain.seconds
    assert any("1.67 times the mean" in said for said in estimate.assumptions)


def test_experts_work_on_the_rows_that_routing_fills():
    def layer(mesh, *arrays):
        def own(x, weights, sizes):
            table = [sizes] * 4
            received = jax.lax.ragged_all_to_all(x, jnp.zeros((4096, 128), x.dtype), *table, axis_name="x")
            y = gmm(jax.nn.relu(received), weights, sizes, x.dtype)
            return jax.lax.ragged_all_to_all(gmm(y * y, weights, sizes, x.dtype), x, *table, axis_name="x")

        return jax.shard_map(own, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)(*arrays)

    estimate = estimate_on_four(layer, [P("x")] * 3, (4096, 128), (16, 128, 128), (16,))
    assert estimate.matmul_flops == 2 * 2 * 1024 * 128 * 128
    sent = [op.cost.transfer for op in estimate.ops if op.cost.transfer and op.cost.transfer.is_network]
    assert len(sent) == 2
    assert sent[0].seconds == sent[1].seconds


def test_experts_with_all_tokens_and_their_own_sizes(work):
    def function(lhs, rhs, sizes, first):
        return gmm(lhs, rhs, jax.lax.dynamic_slice(sizes, [first], [2]))

    arrays = ((1024, 128), jnp.bfloat16), ((2, 128, 128), jnp.bfloat16), ((8,), jnp.int32), ((), jnp.int32)
    assert work(function, *arrays).matmul_flops == 2 * 256 * 128 * 128
