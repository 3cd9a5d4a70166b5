import re

import jax
import jax.numpy as jnp
import pytest

from tests.fixtures.findings import (
    DOT,
    array,
    at,
    estimate,
    matmul,
    of_kind,
    traced,
)


@pytest.mark.parametrize(("ballast", "has_room"), [(1, True), (15 << 30, False)])
def test_recomputation_gains_only_if_its_results_would_fit(ballast, has_room):
    again = at(5, "jit(f)/transpose(jvp(f))/checkpoint/rematted_computation/mlp/up")
    result = estimate(matmul(8192, 2048, 8192, extra=again) + f"\n ballast = u8[{ballast}] parameter(2)")
    (finding,) = of_kind(result, "recomputation")
    assert finding.gain_seconds == pytest.approx(
        has_room * (result.step_seconds - 2**28 / result.machine.hbm_rate)
    )
    assert ("mlp/up" in finding.remedy) == has_room


@pytest.mark.parametrize(("name", "count"), [("y.remat", 1), ("z.remat", 0)])
def test_the_compilers_clone_counts_only_beside_its_original(name, count):
    body = matmul(2048, 2048, 2048) + f"\n {name} = bf16[2048,2048] dot(x, w), {DOT}"
    assert len(of_kind(estimate(body), "recomputation")) == count


def test_of_three_matmuls_on_one_line_it_names_those_that_fit_by_their_weights():
    def layer(x, w):
        query, key, wide = x @ w["query"], x @ w["key"], x @ w["wide"]
        return jnp.tanh(query * key * jnp.tanh(wide).sum(-1, keepdims=True)), None

    def loss(weights, x):
        return jax.lax.scan(jax.checkpoint(layer), x, weights)[0].sum()

    weights = {"query": array(16, 4096, 4096), "key": array(16, 4096, 4096), "wide": array(16, 4096, 32768)}
    (finding,) = of_kind(traced(jax.grad(loss), weights, array(16384, 4096), chip="v6e"), "recomputation")
    assert re.findall(r"weights\['(\w+)'\]", finding.remedy) in (["query", "key"], ["key", "query"])
    assert "4 GiB" in finding.title
