"""Through `dump`, whose result must still be the program that JAX runs."""

import numpy as np
import pytest

import hlotool

ROWS, COLUMNS = 16, 8


def indexing(x, chosen):
    import jax
    import jax.numpy as jnp

    rows = jnp.arange(ROWS)[:, None]

    def route(total, _):  # JAX hoists the row numbers out of the scan
        placed = jnp.zeros_like(x).at[jnp.arange(ROWS)[:, None], chosen].add(total[:, :2])
        return total + placed, None

    return {
        "gather": x[rows, chosen],
        "constant": x[np.arange(ROWS)[:, None], chosen + 1],
        "stacked": x[jnp.indices(chosen.shape)[0], chosen + 2],
        "filled": x.at[rows, chosen + 5].get(mode="fill", fill_value=-1),
        "set": x.at[rows, chosen[:, :1]].set(7),
        "scanned": jax.lax.scan(route, x, length=2)[0],
    }


def not_by_row(x, chosen):
    import jax
    import jax.numpy as jnp

    rows = jnp.arange(ROWS)[:, None]

    def shift(moving, _):
        return (moving + 1) % ROWS, x[moving, chosen]

    return {
        "reversed": x[np.arange(ROWS)[::-1, None], chosen],
        "columns": x[jnp.indices(chosen.shape)[1], chosen],
        "shifted": x[rows + 1, chosen],
        "carried": jax.lax.scan(shift, rows, length=2)[1].sum(0),
        "diagonal": jnp.tile(x, 2)[rows, rows],
        "of_more_rows": jnp.concatenate([x, -x])[rows, chosen],
    }


@pytest.mark.parametrize(("function", "is_local"), [(indexing, True), (not_by_row, False)])
def test_indexing_by_row_stays_on_the_device_and_keeps_its_results(function, is_local):
    import jax

    from hlotool.xla.execute import Executable
    from hlotool.xla.portable import portable

    dice = np.random.default_rng(0)
    arguments = dice.integers(99, size=(ROWS, COLUMNS)).astype("f4"), dice.integers(-8, 8, (ROWS, 2), "i4")
    by_row = jax.NamedSharding(
        jax.sharding.AbstractMesh((4,), ("rows",), (jax.sharding.AxisType.Auto,)), jax.P("rows")
    )
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=by_row) for each in arguments]
    module = hlotool.parse(hlotool.dump(jax.jit(function, out_shardings=by_row), *shapes))

    assert (not module.find("all-gather", "all-reduce")) == is_local
    assert any("keeps only a part" in each for each in hlotool.estimate(module).assumptions) != is_local
    results = Executable(portable(module))([each.reshape(4, ROWS // 4, -1) for each in arguments])
    for got, want in zip(results, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        np.testing.assert_array_equal(got.reshape(want.shape), want)
