import jax
import jax.numpy as jnp
import pytest

import hlotool
from tests.fixtures.findings import (
    array,
    estimate,
    of_kind,
    traced,
)


@pytest.mark.parametrize(
    ("step", "argument", "cause"),
    [
        (jnp.fft.fft, array(1024, 1024, dtype="float32"), "the fft"),
        (lambda x: x * x, array(1024, 1024, dtype="complex64"), "splitting of 64-bit elements"),
        (jnp.linalg.qr, array(512, 512, dtype="float32"), "the decomposition"),
        (lambda x: jnp.tan(x) ** x, array(4096, 4096, dtype="float32"), "vector work"),
        (lambda xs: jax.lax.scan(lambda h, x: (h @ x, None), xs[0], xs)[0], array(2000, 8, 8), "small ops"),
    ],
)
def test_what_is_far_from_any_roofline_is_named(step, argument, cause):
    (finding,) = of_kind(traced(step, argument), "slow-op")
    assert cause in finding.title and finding.gain_is_bound


def test_under_a_fifth_of_the_step_it_is_not():
    result = traced(
        lambda x, w: (jnp.fft.fft(x), w @ w), array(256, 1024, dtype="float32"), array(8192, 8192)
    )
    assert of_kind(result, "slow-op") == []


def test_an_op_that_the_compiler_expanded_is_named_as_jax_did():
    name = 'metadata={op_name="jit(f)/scatter-add"}'
    ops = "\n".join(f"x{n + 1} = f32[8,128] negate(x{n}), {name}" for n in range(200))
    (finding,) = hlotool.findings(estimate(f"x0 = f32[8,128] parameter(0)\n{ops}"))
    assert "the scatter" in finding.title
