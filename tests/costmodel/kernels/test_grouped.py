from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, make_group_metadata, tgmm

from hlotool.hlo import HloError

M, K, N, GROUPS, TILE = 2048, 256, 384, 4, 128
SIZES = ((GROUPS,), jnp.int32)
PER_VISIT = 2 * TILE * K * N


@pytest.fixture(scope="module")
def forward(lower):
    return lower(gmm, ((M, K), jnp.bfloat16), ((GROUPS, K, N), jnp.bfloat16), SIZES)


@pytest.fixture(scope="module")
def transposed(lower):
    return lower(tgmm, ((K, M), jnp.bfloat16), ((M, N), jnp.bfloat16), SIZES)


@partial(jax.jit, static_argnums=1)
def megablox_visits(sizes, empty_too):
    return make_group_metadata(
        group_sizes=sizes,
        m=M,
        tm=TILE,
        start_group=0,
        num_nonzero_groups=GROUPS,
        visit_empty_groups=empty_too,
    )[1]


def given_to_mxu(found):
    return sum(matmul.flops for matmul in found.matmuls)


@pytest.mark.parametrize("kind", ["forward", "transposed"])
def test_balanced_groups_meet_inside_tiles(request, works, kind):
    (found,) = works(request.getfixturevalue(kind))
    assert found.matmul_flops == 2 * M * K * N
    assert given_to_mxu(found) == (M // TILE + GROUPS - 1) * PER_VISIT
    assert "balanced" in found.assumptions[0]


@pytest.mark.parametrize("sizes", [(512,) * 4, (1, 2045, 1, 1), (0, 1000, 0, 1048), (100, 100, 100, 100)])
def test_given_sizes_visit_the_tiles_that_megablox_does(works, forward, transposed, sizes):
    for module, empty_too in ((forward, False), (transposed, True)):
        visits = megablox_visits(jnp.array(sizes), empty_too)
        (found,) = works(module, group_sizes=sizes)
        assert found.steps == int(visits) * (K // TILE) * (N // TILE)
        assert found.matmul_flops == 2 * sum(sizes) * K * N


def test_weights_are_fetched_once_a_group(work):
    def function(lhs, rhs, sizes):
        return gmm(lhs, rhs, sizes, tiling=(TILE, K, N))

    found = work(function, ((M, K), jnp.bfloat16), ((GROUPS, K, N), jnp.bfloat16), SIZES)
    tables = found.hbm_bytes - (M * K * 2 + GROUPS * K * N * 2 + M * N * 4)
    assert 0 < tables <= 4 * 1024


@pytest.mark.parametrize(("imbalance", "rows"), [(1, M / 4), (1.5, 1.5 * M / 4), (100, M)])
def test_a_device_with_some_of_the_groups(work, imbalance, rows):
    def function(lhs, rhs, sizes, first):
        return gmm(lhs, rhs, sizes, group_offset=first)

    arguments = ((M, K), jnp.bfloat16), ((2, K, N), jnp.bfloat16), ((8,), jnp.int32), ((), jnp.int32)
    assert work(function, *arguments, group_imbalance=imbalance).matmul_flops == 2 * rows * K * N


@pytest.mark.parametrize(
    "options", [{"group_sizes": (1, 2)}, {"group_sizes": (M,) * 4}, {"group_imbalance": 0.5}]
)
def test_impossible_groups_are_refused(works, forward, options):
    with pytest.raises(HloError, match="group"):
        works(forward, **options)
