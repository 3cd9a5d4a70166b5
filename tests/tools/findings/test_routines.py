import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlotool
from tests.fixtures.findings import (
    array,
    traced,
)


def f32(*dims):
    return array(*dims, dtype="float32")


def indices(*dims):
    return array(*dims, dtype="int32")


def positions(start):
    return jnp.arange(len(start))[:, None], start[:, None] + jnp.arange(4)


# The slow form, the one that is advised, a phrase of the advice, and the arguments.
FORMS = {
    "pick": (
        lambda x, i: jnp.take_along_axis(x, i[:, None], 1)[:, 0],
        lambda x, i: (x * jax.nn.one_hot(i, 12)).sum(-1),
        "one_hot(index, 12)",
        (f32(32768, 12), indices(32768)),
    ),
    "segment sum": (
        lambda x, i: jax.ops.segment_sum(x, i, 16),
        lambda x, i: jnp.matmul(jax.nn.one_hot(i, 16).T, x, precision="highest"),
        ".T @ updates",
        (f32(32768, 128), indices(32768)),
    ),
    "vmapped slice": (
        jax.vmap(lambda x, i: jax.lax.dynamic_slice_in_dim(x, i, 4)),
        lambda x, i: x[positions(i)],
        "Index each position",
        (f32(64, 512, 128), indices(64)),
    ),
    "vmapped update": (
        jax.vmap(lambda x, u, i: jax.lax.dynamic_update_slice_in_dim(x, u, i, 0)),
        lambda x, u, i: x.at[positions(i)].set(u),
        "Index each position",
        (f32(64, 32, 128), f32(64, 4, 128), indices(64)),
    ),
    "reversal": (
        lambda x: x[:, ::-1],
        lambda x: jnp.matmul(
            x.reshape(512, -1, 128)[:, ::-1], jnp.eye(128)[::-1], precision="highest"
        ).reshape(512, -1),
        "jnp.eye(128",
        (f32(512, 1024),),
    ),
    "top-k": (
        lambda x: jax.lax.top_k(x, 2),
        lambda x: jax.lax.top_k(x.reshape(-1, 8192), 2),
        "top_k(x.reshape(-1, 8192), 2)",
        (f32(8, 8, 8192),),
    ),
    "sort": (
        lambda x: jnp.sort(x)[:, -3:],
        lambda x: jax.lax.top_k(x, 3)[0][:, ::-1],
        "top_k(x.reshape(-1, 8192), 3)",
        (f32(64, 8192),),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_advised_form_gives_the_same_values_and_gains_what_is_promised(name):
    slow, fast, phrase, arguments = FORMS[name]
    before, after = traced(slow, *arguments), traced(fast, *arguments)
    finding = hlotool.findings(before)[0]
    assert phrase in finding.remedy and not finding.gain_is_bound
    assert finding.gain_seconds == pytest.approx(before.step_seconds - after.step_seconds, rel=0.25)
    random = np.random.default_rng(0)
    values = [random.integers(0, 12, each.shape).astype(each.dtype) for each in arguments]
    results = (jax.tree.leaves(jax.jit(form)(*values))[0].ravel() for form in (slow, fast))
    np.testing.assert_array_equal(*results)


def test_no_form_is_advised_that_is_slower():
    (finding,) = hlotool.findings(traced(lambda x, i: x[i], indices(1 << 20), indices(32768)))
    assert finding.gain_is_bound and "one_hot" not in finding.remedy
