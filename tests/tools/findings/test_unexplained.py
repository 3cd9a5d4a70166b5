import jax
import jax.numpy as jnp
import pytest

from tests.fixtures.findings import (
    array,
    of_kind,
    traced,
)


@pytest.mark.parametrize(
    ("step", "argument", "cause"),
    [
        (jnp.fft.fft, array(1024, 1024, dtype="float32"), "the fft"),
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
