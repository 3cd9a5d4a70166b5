import jax
import jax.numpy as jnp
import pytest

from tests.fixtures.findings import (
    array,
    of_kind,
    traced,
)


def gradient(w, x):
    return jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


def found(step):
    result = traced(step, array(2048, 2048, spec=()), array(8, 1024, 2048, spec=(None, "x")))
    return result, of_kind(result, "sum-in-loop")


@pytest.mark.parametrize(
    "step",
    [
        lambda w, xs: jax.lax.scan(lambda mean, x: (mean + gradient(w, x) / 8, None), 0 * w, xs)[0],
        lambda w, xs: jax.lax.map(lambda x: gradient(w, x), xs).sum(0),
    ],
    ids=["scaled first", "stacked"],
)
def test_one_all_reduce_of_eight_is_needed(step):
    result, (finding,) = found(step)
    assert finding.gain_seconds == pytest.approx(result.exposed_collective_seconds * 7 / 8, rel=0.05)


@pytest.mark.parametrize(
    "step",
    [
        lambda w, xs: jax.lax.scan(lambda w, x: (w - gradient(w, x), None), w, xs)[0],
        lambda w, xs: jax.lax.scan(lambda sum, x: (sum + gradient(w, x) ** 2, None), 0 * w, xs)[0],
        lambda w, xs: jax.lax.map(lambda x: gradient(w, x), xs),
    ],
    ids=["the next trip reads it", "squared", "all returned"],
)
def test_a_sum_that_the_loop_needs_stays(step):
    assert found(step)[1] == []
