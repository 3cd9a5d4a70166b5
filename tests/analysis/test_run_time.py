import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlotool.analysis.arguments import contents_of
from hlotool.analysis.run_time import RunTime
from hlotool.analysis.values import Value
from hlotool.hlo import parse
from hlotool.hlo.integer_text import integers_text, read_integers

X = np.array([5, 0, -7, 300, 2, 2], np.int32)


def tables(x):
    grid = x.reshape(2, 3)
    return (
        jnp.concatenate([jnp.zeros(1, x.dtype), jnp.cumsum(x)]),
        jnp.stack([x // 4, x % 4, jax.lax.div(x, 4), jnp.clip(x, 1, 4), ~x << 2, abs(x) >> 1]),
        x.astype(jnp.int8),
        jnp.where(x > 1, x, -x)[::-2],
        jnp.pad(grid.T, ((1, 0), (0, 2)), constant_values=9) + jnp.arange(4),
        jnp.max(grid, 0) * grid.sum(),
        jax.lax.dynamic_slice(x, [x[0]], [3]),
        jax.lax.dynamic_update_slice(x, x[:2], [x[4]]),
        x[jnp.array([3, 0, 3])],
        jnp.zeros(4, x.dtype).at[abs(x)].add(1),
    )


def test_arrays_come_out_as_xla_computes_them():
    function = jax.jit(tables)
    module = parse(function.lower(X).as_text("hlo", debug_info=True))
    expected = tuple(tuple(np.ravel(each).tolist()) for each in function(X))
    results = [Value(module.entry.root, (n,)) for n in range(len(expected))]
    assert RunTime(module, contents_of(module, {"x": X.tolist()})).of(results).kinds == [expected]
    assert RunTime(module, contents_of(module, {})).of(results).kinds == [(None,) * len(expected)]


@pytest.mark.parametrize(
    "text", ["4,4,4,-1,0,1,9", "[4, 4, 4, -1, 0, 1, 9]", "4x3,-1..1,9", "4*3 -1 0..1\n9,"]
)
def test_integers_as_people_type_them(text):
    assert read_integers(text) == (4, 4, 4, -1, 0, 1, 9)
    assert integers_text(read_integers(text)) == "4x3,-1..1,9"


@pytest.mark.parametrize("text", ["", "1.5", "3..1", "1x0", "1x99999999999", "many"])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match=text or "^$"):
        read_integers(text)
