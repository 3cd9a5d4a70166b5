import jax
import pytest

from tests.fixtures.findings import array, traced


def test_an_approximate_top_k_keeps_no_array_of_indices():
    result = traced(lambda x: jax.lax.approx_max_k(x, 10), array(1024, 1 << 18, dtype="float32"))
    assert result.peak_hbm_bytes == pytest.approx(1 << 30, rel=0.01)
