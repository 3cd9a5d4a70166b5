"""`hlotool.jit` in the places where `jax.jit` goes, each against `jax.jit` itself."""

import copy
import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hlotool

MESH = jax.make_mesh((2, 4), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
ROWS, COLUMNS = NamedSharding(MESH, P("a")), NamedSharding(MESH, P(None, "b"))


def matrix(sharding=ROWS):
    return jax.device_put(np.arange(64, dtype=np.float32).reshape(8, 8), sharding)


def tanh_to_negate(module):
    """Wrong on purpose, so that results show whether the rewritten program is the one that ran."""
    for tanh in module.find("tanh"):
        negate = hlotool.Builder(tanh.computation).op("negate", tanh.operands[0], shape=tanh.shape)
        tanh.computation.replace(tanh, negate)


rewriting_jit = functools.partial(hlotool.jit, passes=[tanh_to_negate])


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
        assert (ours == theirs).all()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    weights: jax.Array
    nothing: None
    name: str = dataclasses.field(metadata={"static": True})


def methods(jit, act):
    @dataclasses.dataclass(frozen=True)
    class Model:
        scale: int

        @functools.partial(jit, static_argnums=0)
        def apply(self, x):
            return act(x) * self.scale

    return Model(2).apply(matrix()), Model.apply(Model(2), matrix())


def donated_pytree_by_name(jit, act):
    step = jit(lambda n, state: State(act(state.weights) + n, None, state.name), donate_argnames="state")
    given = State(matrix(), None, "first")
    result = step(1, state=given)
    assert given.weights.is_deleted()
    return result


def static_arguments_by_either_route(jit, act):
    step = jit(lambda x, n, axis=0: act(x).sum(axis) * n, static_argnames=("n", "axis"))
    return step(matrix(), 2, 1), step(matrix(), n=2, axis=1)


def keys(jit, act):
    def draw(typed, raw, other):
        bits = jax.random.randint(typed[0], (8, 8), 0, 9) + jax.random.randint(raw, (8, 8), 0, 9)
        return act(matrix() + bits), jax.random.fold_in(other, 1), typed

    typed = jax.device_put(jax.random.split(jax.random.key(0), 8), ROWS)
    return jit(draw)(typed, jax.random.PRNGKey(1), jax.random.key(2, impl="rbg"))


def given_shardings(jit, act):
    step = jit(lambda x, w: (act(x @ w), x), in_shardings=(ROWS, COLUMNS), out_shardings=(COLUMNS, None))
    return step(np.ones((8, 8), np.float32), np.eye(8, dtype=np.float32))


def mesh_in_context(jit, act):
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)):
        return jit(lambda: act(jnp.ones((8, 8), out_sharding=P("a", "b"))), out_shardings=P("b"))()


def shard_map_inside(jit, act):
    total = jax.shard_map(lambda x: jax.lax.psum(act(x), "a"), mesh=MESH, in_specs=P("a"), out_specs=P())
    return jit(total)(matrix())


def ahead_of_time(jit, act):
    step = jit(
        lambda x, unused: act(x), keep_unused=True, compiler_options={"xla_embed_ir_in_executable": True}
    )
    traced = step.trace(jax.ShapeDtypeStruct((8, 8), "float32", sharding=ROWS), 1)
    assert traced.out_info.shape == (8, 8)
    compiled = traced.lower().compile()
    assert compiled.input_shardings[0][0] == ROWS
    return compiled(matrix(), 1)


def odd_types(jit, act):
    def step(x, flag, z, small, empty):
        return (
            act(x),
            ~flag,
            z * 1j,
            small.astype(jnp.float8_e4m3fn),
            small.astype(jnp.bfloat16),
            empty,
            3,
            None,
        )

    return jit(step)(matrix(), True, 1 + 2j, np.arange(4, dtype=np.int8), jnp.zeros((0, 3)))


def wide_types(jit, act):
    with jax.enable_x64():
        return jit(lambda x: (act(x) + 1e-12 > 0, x.dtype == jnp.float64))(0.0)


def references(jit, act):
    def add(total, x):
        total[...] += act(x)

    given, closed_over = jax.new_ref(matrix()), jax.new_ref(matrix())
    jit(add)(given, matrix() * 3)
    jit(lambda x: add(closed_over, x))(matrix() * 5)
    return given[...], closed_over[...]


def transformations_inside(jit, act):
    inner = jit(lambda x: x * x)

    def step(x):
        return act(
            jax.lax.scan(lambda c, _: (jax.vmap(jax.grad(lambda r: inner(r).sum()))(c), None), x, length=2)[0]
        )

    return jit(step)(matrix())


def checked(jit, act):
    def step(x):
        checkify.check(x.min() > 0, "not positive")
        return act(x)

    error, result = jit(checkify.checkify(step))(matrix())
    assert "not positive" in error.get()
    return result


def another_device(jit, act):
    result = jit(act)(jax.device_put(1.0, jax.devices()[3]))
    with jax.default_device(jax.devices()[2]):
        return result, jit(act)(1.0)


def library_routine(jit, act):
    return jit(lambda x: act(jnp.linalg.cholesky(4 * jnp.eye(8) + 0 * x)))(matrix())


def negative_zero(jit, act):
    def step(x):
        return act(x), jnp.signbit(x * np.array([-0.0, 0.0], "float32")), jnp.copysign(x, -0.0)

    return jit(step)(1.0)


def cleared_and_copied(jit, act):
    scale = [1]
    step = jit(lambda x: act(x) * scale[0])
    first = step(1.0), step(2.0)
    assert step._cache_size() == 1
    scale[0] = 2
    step.clear_cache()
    return first, step(1.0), copy.deepcopy(step)(1.0)


def nan_checks(jit, act):
    step = jit(lambda x: jnp.sqrt(act(x) - 2))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="sqrt"):
        step(1.0)


def callbacks(jit, act):
    def step(x, factor):
        scaled = jax.pure_callback(lambda v: factor * v, jax.ShapeDtypeStruct(x.shape, x.dtype), act(x))
        return scaled + io_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), "float32"))

    jitted = jit(step, static_argnums=1)
    return jitted(matrix(), 2), jitted(matrix(), 3)  # one program, two callbacks


@pytest.mark.filterwarnings("error:hlotool")
@pytest.mark.parametrize(
    "use",
    [
        methods,
        donated_pytree_by_name,
        static_arguments_by_either_route,
        keys,
        given_shardings,
        mesh_in_context,
        shard_map_inside,
        ahead_of_time,
        odd_types,
        wide_types,
        references,
        transformations_inside,
        checked,
        another_device,
        library_routine,
        negative_zero,
        cleared_and_copied,
        nan_checks,
        callbacks,
    ],
)
def test_the_rewritten_program_is_used_as_jax_jit_is(use):
    assert_same(use(rewriting_jit, jnp.tanh), use(jax.jit, jnp.negative))


@pytest.mark.filterwarnings("error:hlotool")
def test_shapes_and_disabled_jit_need_no_rewrite():
    fast = rewriting_jit(lambda x: jnp.tanh(x).sum(0))
    assert jax.eval_shape(fast, matrix()).shape == fast.eval_shape(matrix()).shape == (8,)
    with jax.disable_jit():
        assert rewriting_jit(lambda x: jnp.tanh(x) if x > 0 else x)(jnp.float32(1)) == jnp.tanh(1.0)


@pytest.mark.filterwarnings("error:hlotool")
@pytest.mark.parametrize("place", [ROWS, None])
def test_debug_print_prints_once_from_the_rewritten_program(place, capsys):
    def noisy(x):
        def turn(total, row):
            jax.debug.print("row {}", jnp.tanh(row[0]))
            return total + row, None

        jax.debug.print("sum {}", jnp.tanh(x).sum())
        return jax.lax.scan(turn, x[0], x[1:3])[0]

    rewriting_jit(noisy)(matrix(place))
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == ["row -16.0", "row -8.0", "sum -2016.0"]


def test_what_cannot_be_rewritten_runs_as_it_is_and_says_so(capsys):
    def noisy(x):
        jax.debug.print("{}", x, ordered=True)
        return jnp.tanh(x)

    with pytest.warns(UserWarning, match="leaves noisy as it is: it has an ordered callback"):
        assert rewriting_jit(noisy)(1.0) == jnp.tanh(1.0)
    jax.effects_barrier()
    assert capsys.readouterr().out == "1.0\n"
    with pytest.raises(hlotool.HloError, match="ordered callback"):
        rewriting_jit(noisy, force=True)(1.0)


@pytest.mark.parametrize(
    "outer",
    [
        jax.jit,
        jax.vmap,
        jax.checkpoint,
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f: jax.shard_map(f, mesh=MESH, in_specs=P("a"), out_specs=P("a")),
        lambda f: jax.jit(lambda x: x + f(1.0)),
    ],
)
def test_under_a_transformation_it_is_jax_jit_and_says_where_to_go(outer):
    def step(x):
        return jnp.tanh(x)

    fast = rewriting_jit(step)
    with pytest.warns(UserWarning, match="to the outermost function") as said:
        found = [outer(fast)(matrix()), outer(fast)(matrix()[:4])]
    assert [warning.filename for warning in said] == [__file__]
    assert_same(found[0], outer(jax.jit(step))(matrix()))


@pytest.mark.parametrize("place", [ROWS, None])
def test_when_nothing_pays_it_says_so_once_and_runs_jaxs_own_program(place):
    def step(x):
        return jnp.tanh(x.T @ x)

    fast = hlotool.jit(step, chip="v6e")
    with warnings.catch_warnings(record=True, action="always") as said:
        for x in (matrix(place), matrix(place), matrix(place).astype("bfloat16")):
            assert_same(fast(x), jax.jit(step)(x))
    (only,) = said
    assert str(only.message).startswith("hlotool.jit leaves step as it is: nothing pays")
    assert only.filename == __file__
    assert fast.lower(x).as_text() == jax.jit(step).lower(x).as_text()
