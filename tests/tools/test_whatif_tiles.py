"""A kernel that is lowered again with the suggested blocks must gain about what was promised."""

import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

import hlotool


def program(function, floats, integers):
    return function, *((dims, jnp.bfloat16) for dims in floats), *((dims, jnp.int32) for dims in integers)


def forward(*tiling):
    return program(lambda *a: gmm(*a, jnp.bfloat16, tiling), [(32768, 2048), (16, 2048, 1536)], [(16,)])


def weight_gradient(*tiling):
    arrays = [(32768, 2048), (32768, 1536)]
    return program(lambda x, dy, sizes: tgmm(x.T, dy, sizes, jnp.bfloat16, tiling), arrays, [(16,)])


def paged(pages):
    def attend(q, cache, *tables):
        return paged_attention(q, cache, cache, *tables, pages_per_compute_block=pages)

    return program(attend, [(16, 16, 128), (2, 256, 128, 128)], [(16,), (16, 16)])


def ragged(pages):
    def attend(*arrays):
        return ragged_paged_attention(*arrays, num_kv_pages_per_block=pages, num_queries_per_block=8)

    return program(attend, [(16, 8, 128), (256, 128, 2, 128)], [(16,), (16, 16), (17,), (1,)])


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (forward, {"m": 128, "k": 512, "n": 256}),
        (weight_gradient, {"m": 128, "k": 512, "n": 256}),
        (paged, {"pages": 1}),
        (ragged, {"pages": 1}),
    ],
)
def test_the_gain_is_about_what_was_promised(lower, build, blocks):
    result = hlotool.whatif(lower(*build(*blocks.values())), chip="v6e", axes="tiles")
    (advice,) = result.tiles
    assert advice.present == blocks
    before = result.baseline.step_seconds
    after = hlotool.estimate(lower(*build(*advice.suggested.values())), chip="v6e")
    assert after.step_seconds < 0.6 * before
    assert max(op.cost.vmem_bytes for op in after.ops if op.cost.is_kernel) <= advice.vmem_bytes
    assert advice.gain_seconds == pytest.approx(before - after.step_seconds, rel=0.2)


def test_short_sequences_want_short_blocks(lower):
    (advice,) = hlotool.whatif(lower(*paged(16)), chip="v6e", axes="tiles", values={"lengths": 200}).tiles
    assert advice.suggested == {"pages": 2}
