from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash

LENGTH, HEADS, DEPTH = 1024, 2, 128
SHAPE = (LENGTH, LENGTH)
QKV = [((HEADS, LENGTH, DEPTH), jnp.bfloat16)] * 3


def stored(mask):
    """The kernel gets the partial blocks as an operand, and doesn't compute them."""
    return splash.NumpyMask(mask[:, :])


MASKS = {
    "causal": splash.CausalMask(SHAPE),
    "stored causal": stored(splash.CausalMask(SHAPE)),
    "local": splash.LocalMask(SHAPE, (300, 0), 0),
    "two-sided": splash.LocalMask(SHAPE, (100, 200), 0),
    "stored local": stored(splash.LocalMask(SHAPE, (255, 0), 0)),
    "chunked": splash.splash_attention_mask.ChunkedCausalMask(SHAPE, 512),
    "full": splash.FullMask(SHAPE),
}


def training(mask, fused):
    backward = {"use_fused_bwd_kernel": True} if fused else {"block_q_dq": 128, "block_kv_dq": 256}
    blocks = splash.BlockSizes(block_q=128, block_kv=128, block_q_dkv=256, block_kv_dkv=128, **backward)
    attend = splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * HEADS), block_sizes=blocks)
    return jax.grad(lambda *qkv: attend(*qkv).sum(), (0, 1, 2))


def blocks_with_work(dense, rows, columns):
    return dense.reshape(LENGTH // rows, rows, LENGTH // columns, columns).any(axis=(1, 3)).sum()


@pytest.mark.parametrize(
    ("name", "fused"), [*((name, False) for name in MASKS), ("causal", True), ("stored local", True)]
)
def test_an_elided_mask_is_rebuilt(lower, works, name, fused):
    function = training(MASKS[name], fused)
    real, rebuilt = (works(lower(function, *QKV, constants=kept)) for kept in (True, False))
    passes = [(128, 128, 2), (256, 128, 5)] if fused else [(128, 128, 2), (256, 128, 4), (128, 256, 3)]
    assert sorted(found.matmul_flops for found in real) == sorted(
        HEADS * blocks_with_work(MASKS[name][:, :], rows, columns) * products * 2 * rows * columns * DEPTH
        for rows, columns, products in passes
    )
    assert not any(found.assumptions for found in real)
    assert all("mask is not in the dump" in found.assumptions[0] for found in rebuilt)
    for found, expected in zip(rebuilt, real, strict=True):
        assert replace(found, assumptions=(), hbm_bytes=0) == replace(expected, hbm_bytes=0)
        assert found.hbm_bytes == pytest.approx(expected.hbm_bytes, rel=0.05)


def listed_attention(q, k, v, *tables):
    """A forward kernel with tokamax's tables: the rows and columns of the blocks that aren't skipped."""

    def kernel(rows, columns, starts, ends, kinds, q, k, v, o):
        step = pl.program_id(1)
        scores = jnp.dot(q[0], k[0], preferred_element_type=jnp.float32)

        @pl.when(kinds[step] == 1)
        def _():
            o[0] = jnp.where(jax.lax.broadcasted_iota(jnp.int32, (128, 128), 0) >= columns[step], scores, 0)

        @pl.when(ends[step] != 0)
        def _():
            o[0] = jnp.exp(scores)

    by_row = pl.BlockSpec((1, 128, DEPTH), lambda head, step, rows, *_: (head, rows[step], 0))
    by_column = pl.BlockSpec((1, 128, DEPTH), lambda head, step, _, columns, *rest: (head, columns[step], 0))
    grid = pltpu.PrefetchScalarGridSpec(5, (HEADS, tables[0][0]), [by_row, by_column, by_column], by_row)
    result = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    return pl.pallas_call(kernel, result, grid_spec=grid, name="splash_mha_fwd")(*tables, q, k, v)


@pytest.mark.parametrize(("blocks", "said"), [(36, "causal"), (8 + 7 + 6, "a window of 255 keys")])
def test_a_list_of_blocks_shows_its_mask_by_its_length(work, blocks, said):
    found = work(listed_attention, *QKV, *[((blocks,), np.int32)] * 5)
    assert found.steps == HEADS * blocks
    assert found.transcendentals == HEADS * LENGTH * DEPTH  # once a row
    assert said in found.assumptions[0]


def test_the_user_can_give_the_window(lower, works):
    module = lower(training(stored(splash.LocalMask(SHAPE, (383, 0), 0)), fused=True), *QKV)
    forward, _ = works(module, attention_window=100)
    assert forward.active_steps == HEADS * (8 + 7)
    assert "99 keys before each query, as given" in forward.assumptions[0]
