"""MFU counts what a model needs: each expected figure is arithmetic on the shapes."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import hlotool
from hlotool.costmodel.kernels.masks import Blocking, Mask

ROWS, WIDTH, LAYERS = 1024, 512, 3
MATMUL = 2 * ROWS * WIDTH * WIDTH


def array(*dims, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(dims, dtype)


def estimated(function, *args):
    return hlotool.estimate(hlotool.parse(hlotool.dump(function, *args, chip="v5e")))


@pytest.mark.parametrize(("wrap", "executed"), [(lambda layer: layer, 3), (jax.checkpoint, 4)])
def test_recomputation_earns_nothing(wrap, executed):
    def loss(weights, x):
        layer = wrap(lambda x, w: (jnp.tanh(x @ w), None))
        return jax.lax.scan(layer, x, weights)[0].astype(jnp.float32).sum()

    result = estimated(jax.grad(loss), array(LAYERS, WIDTH, WIDTH), array(ROWS, WIDTH))
    assert result.matmul_flops == executed * LAYERS * MATMUL
    assert result.model_flops == 3 * LAYERS * MATMUL
    assert result.to_dict()["mfu"] == pytest.approx(3 * LAYERS * MATMUL / 197e12 / result.step_seconds)


def test_an_embedding_by_one_hot_is_a_lookup():
    def loss(weights, tokens):
        table, w = weights
        return jnp.square(jax.nn.one_hot(tokens, WIDTH, dtype=table.dtype) @ table @ w).sum()

    result = estimated(jax.grad(loss), [array(WIDTH, WIDTH)] * 2, array(ROWS, dtype=jnp.int32))
    assert (result.matmul_flops, result.model_flops) == (5 * MATMUL, 3 * MATMUL)


def test_causal_attention_counts_half_its_scores_and_makes_them_once():
    heads, length, depth = 2, 512, 128
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    attend = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1)
    step = jax.grad(lambda qkv: attend(*qkv).astype(jnp.float32).sum())
    result = estimated(step, [array(heads, length, depth)] * 3)
    scores = heads * length * (length + 1) // 2
    assert result.model_flops == 3 * 2 * 2 * scores * depth
    assert result.matmul_flops > 1.5 * result.model_flops


def test_a_window_keeps_part_of_its_blocks():
    # Queries 0 to 3 see 1, 2, 2 and 2 keys, in three blocks of four.
    assert Blocking(4, 4, 2, 2).unmasked(Mask(left=1)) == 7 / 12


@pytest.mark.parametrize(("first", "matmuls"), [("product", 1), ("other", 2)])
def test_the_compilers_clone_is_recomputation_unless_it_stands_alone(first, matmuls):
    dot = "f32[128,128] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    text = f"""HloModule m, is_scheduled=true
    ENTRY main {{
      x = f32[128,128] parameter(0)
      {first} = {dot}
      product.remat = {dot}
      ROOT both = (f32[128,128], f32[128,128]) tuple({first}, product.remat)
    }}"""
    assert hlotool.estimate(hlotool.parse(text), chip="v5e").model_flops == matmuls * 2 * 128**3
