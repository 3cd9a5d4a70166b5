import runpy

import jax
import jax.numpy as jnp
import pytest

import hlotool
from tests.fixtures.findings import (
    array,
    of_kind,
    traced,
)

ARGUMENTS = array(16, 64, 2048, 128), array(64, 128), array(64, dtype="int32")


def layer(x, cache, at, *place):
    cache = cache.at[(*place, jnp.arange(64), at)].set(x)
    return jnp.einsum("bd,btd->bt", x, cache[place])[:, :128], cache


def scanned(cache, x, at):
    return jax.lax.scan(lambda x, part: layer(x, part, at), x, cache)


def sliced_from_the_carry(cache, x, at):
    def body(n, state):
        x, part = layer(state[0], state[1][n], at)
        return x, state[1].at[n].set(part)

    return jax.lax.fori_loop(0, 16, body, (x, cache))


def in_place(cache, x, at):
    return jax.lax.fori_loop(0, 16, lambda n, state: layer(*state, at, n), (x, cache))


@pytest.mark.parametrize("step", [scanned, sliced_from_the_carry])
def test_the_gain_is_that_of_updating_in_place(step):
    before, after = (traced(jax.jit(each, donate_argnums=0), *ARGUMENTS) for each in (step, in_place))
    finding = hlotool.findings(before)[0]
    assert finding.kind == "copied-cache"
    assert finding.gain_seconds == pytest.approx(before.step_seconds - after.step_seconds, rel=0.2)
    assert of_kind(after, "copied-cache") == []


def test_a_scan_that_computes_each_part_anew_copies_nothing():
    assert of_kind(traced(lambda xs: jax.lax.map(jnp.tanh, xs), ARGUMENTS[0]), "copied-cache") == []


def test_the_serving_trial_gains_about_what_unrolling_does(faults):
    dump = runpy.run_path(str(faults / "trials/serve.py"))["dump"]
    texts = (dump("v5e", "2x4", 8, batch=64, layers=4, scan=scan) for scan in (True, False))
    scan, unrolled = (hlotool.estimate(hlotool.parse(text)) for text in texts)
    finding = hlotool.findings(scan)[0]
    assert finding.kind == "copied-cache"
    assert finding.gain_seconds == pytest.approx(scan.step_seconds - unrolled.step_seconds, rel=0.25)
