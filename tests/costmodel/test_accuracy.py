"""A guard on accuracy: small programs against published device times. The benchmarks have the whole sets.

The times are from openxla/tokamax's autotuning caches, JAXBench and yangwhale/gpu-tpu-pedia.
"""

import statistics

import jax
import jax.numpy as jnp
import pytest

import hlotool


def attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32") * q.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def cross_entropy(x, w):
    labels = jax.nn.one_hot(jnp.arange(len(x)), w.shape[1], dtype=x.dtype)
    return -(labels * jax.nn.log_softmax(x @ w)).sum(-1).mean()


def layer_norm(x):
    centred = x.astype("float32") - x.astype("float32").mean(-1, keepdims=True)
    return (centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def rms_norm(x):
    wide = x.astype("float32")
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


MEASURED = [
    ("v5p", attention, [(16, 1024, 16, 128)] * 3, 1.594e-3),
    ("v6e", attention, [(8, 2048, 32, 64)] * 3, 8.955e-3),
    ("7x", attention, [(2, 8192, 16, 128)] * 3, 8.717e-3),
    ("v6e", cross_entropy, [(4096, 4096), (4096, 128256)], 7.789e-3),
    ("7x", cross_entropy, [(4096, 4096), (4096, 151936)], 7.143e-3),
    ("7x", layer_norm, [(768, 768, 128)], 433e-6),
    ("v6e", rms_norm, [(8, 4096, 8192)], 1.1385e-3),
    ("v6e", jnp.matmul, [(8192, 8192)] * 2, 1.511e-3),
]


@pytest.fixture(scope="module")
def outcomes():
    def estimate(chip, function, shapes):
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes))
        return hlotool.estimate(hlotool.parse(lowered.as_text(dialect="hlo")), chip=chip)

    return [(estimate(*case), measured) for *case, measured in MEASURED]


def test_estimates_stay_close_to_measurements(outcomes):
    errors = [abs(estimate.step_seconds / measured - 1) for estimate, measured in outcomes]
    assert statistics.median(errors) < 0.1
    assert max(errors) < 0.2


def test_each_range_holds_its_measurement_and_is_narrow(outcomes):
    for estimate, measured in outcomes:
        low, high = estimate.step_seconds_range
        assert low < measured < high < 2 * low
