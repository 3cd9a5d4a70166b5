import jax
import jax.numpy as jnp
import pytest

import hlotool
from tests.fixtures.findings import (
    array,
    of_kind,
    traced,
)

CACHE, NEW, AT = array(32, 64, 2048, 128), array(32, 64, 1, 128), array(dtype="int32")


def write(cache, new, at):
    return jax.lax.dynamic_update_slice(cache, new, (0, 0, at, 0))


@pytest.mark.parametrize(
    "step",
    [
        lambda new, cache, at: write(cache, new, at),
        lambda new, cache, at: cache.at[:, jnp.arange(64), at].set(new[:, :, 0]),
        lambda new, cache, at: jax.lax.fori_loop(0, 4, lambda i, cache: write(cache, new, at + i), cache),
    ],
    ids=["slice", "scatter", "loop"],
)
def test_an_updated_cache_gains_what_donating_it_does(step):
    before, after = (
        traced(step, NEW, CACHE, AT),
        traced(jax.jit(step, donate_argnames="cache"), NEW, CACHE, AT),
    )
    finding = hlotool.findings(before)[0]
    assert "donate_argnames=('cache',)" in finding.remedy
    assert finding.gain_seconds == pytest.approx(before.step_seconds - after.step_seconds)
    assert finding.gain_seconds > 2 * 2**30 / 819e9
    assert finding.gain_bytes == 2**30
    assert of_kind(after, "undonated") == of_kind(before, "copy") == []


def test_a_training_state_gains_memory():
    state = {"w": array(4096, 4096), "m": array(4096, 4096)}
    result = traced(
        lambda x, state: {"w": state["w"] - state["m"], "m": 0.9 * state["m"] + x}, array(4096), state
    )
    (finding,) = of_kind(result, "undonated")
    assert "('state',)" in finding.remedy
    assert finding.gain_bytes == 2 * 2 * 4096**2


@pytest.mark.parametrize(
    "step",
    [
        lambda *args: write(*args).sum(),
        lambda *args: write(*args).astype("float32"),
        jax.jit(lambda *args: (write(*args), args[0]), donate_argnums=0),
        lambda cache, new, at: jnp.tanh(cache),
    ],
    ids=["not returned", "in another type", "donated already", "no update"],
)
def test_donation_is_not_advised_where_it_does_not_apply(step):
    found = hlotool.findings(traced(step, CACHE, NEW, AT))
    assert "donat" not in " ".join(finding.remedy for finding in found).lower()
