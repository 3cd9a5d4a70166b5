import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import hlotool
from tests.fixtures.findings import (
    array,
    dumped,
    of_kind,
    splash_kernel,
    traced,
)


def gradient(function):
    return jax.grad(lambda *args: function(*args).astype(jnp.float32).sum() ** 2, (0, 1, 2))


@pytest.mark.parametrize("causal", [True, False])
def test_the_gain_is_that_of_the_kernel_which_is_advised(causal):
    plain = gradient(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=causal))
    before = traced(plain, array(1, 4096, 8, 128), *[array(1, 4096, 2, 128)] * 2, chip="v5p")
    finding = hlotool.findings(before)[0]
    assert finding.kind == "plain-attention"
    mask, block = re.search(r"a (\w+Mask) and all its BlockSizes (\d+)", finding.remedy).groups()
    assert mask == ("CausalMask" if causal else "FullMask")
    kernel = splash_kernel(getattr(splash, mask)((4096, 4096)), 8, int(block))
    after = dumped(gradient(kernel), array(8, 4096, 128), *[array(2, 4096, 128)] * 2, chip="v5p")
    assert finding.gain_seconds == pytest.approx(before.step_seconds - after.step_seconds, rel=0.15)
    assert of_kind(after, "plain-attention") == []


def test_scores_that_do_not_fit_are_cured_by_the_kernel():
    first = hlotool.findings(traced(jax.nn.dot_product_attention, *[array(1, 32768, 8, 128)] * 3))[0]
    assert first.kind == "out-of-hbm" and "Splash" in first.remedy


def test_the_logits_of_a_narrow_model_are_not_attention():
    loss = jax.grad(lambda w, x: jax.nn.log_softmax(x @ w)[:, 0].sum())
    assert of_kind(traced(loss, array(256, 32768), array(8192, 256)), "plain-attention") == []
