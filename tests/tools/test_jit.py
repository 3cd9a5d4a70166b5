import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import hlotool
from hlotool.passes.choosing import choose_passes
from hlotool.passes.overdecompose import OverDecompose
from hlotool.tools.jit.planning import Planner
from hlotool.xla.jit.step import Step

BOTH = ["decompose-collectives", "over-decompose"]


def tanh_to_negate(module):
    """Wrong on purpose, so that results show whether the rewritten program is the one that ran."""
    for tanh in module.find("tanh"):
        negate = hlotool.Builder(tanh.computation).op("negate", tanh.operands[0], shape=tanh.shape)
        tanh.computation.replace(tanh, negate)


def opcode_count(compiled, opcode):
    return len(hlotool.parse(compiled.as_text()).find(opcode, f"{opcode}-start"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_used_like_jax_jit(axis_type):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 4), ("a", "b"), (axis_type,) * 2)
    values = np.arange(64, dtype=np.float32).reshape(8, 8)

    def step(batch, unused, key, count, *, scale, act=jnp.tanh):
        product = act(batch["x"] @ batch["w"]) * scale
        return {"y": product, "x": batch["x"] + 1, "rest": (product.sum(), jax.random.split(key), count + 1)}

    def arguments():
        specs = {"x": PartitionSpec("a"), "w": PartitionSpec(None, "b")}
        batch = {name: jax.device_put(values, NamedSharding(mesh, spec)) for name, spec in specs.items()}
        return batch, np.ones(3), jax.random.key(7), 41

    rewrites = []
    options = {"static_argnames": ("scale", "act"), "donate_argnums": 0}
    fast = hlotool.jit(step, [tanh_to_negate, rewrites.append], **options)
    expected = jax.jit(step, **options)(*arguments(), scale=2, act=jnp.negative)
    given = arguments()
    found = fast(*given, scale=2)

    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (jax.typeof(ours), ours.sharding) == (jax.typeof(theirs), theirs.sharding)
        assert (ours == theirs).all()
    assert given[0]["x"].is_deleted()

    fast(*arguments(), scale=2)
    compiled = fast.lower(*arguments(), scale=2).compile()
    np.testing.assert_array_equal(compiled(*arguments())["y"], -2 * values @ values)
    assert len(rewrites) == 1


def test_as_a_decorator_on_one_device_with_a_program_for_each_signature():
    reports = []

    @hlotool.jit(passes=[tanh_to_negate], static_argnums=1, on_rewrite=reports.append)
    def scaled(x, factor):
        return jnp.tanh(x) * factor

    assert [float(scaled(x, factor)) for x, factor in [(1.0, 2), (5.0, 2), (1.0, 3)]] == [-2, -10, -3]
    assert [report.passes[0].changed for report in reports] == [True, True]
    assert scaled.__name__ == "scaled"
    assert float(jax.jit(scaled.__wrapped__, static_argnums=1)(1.0, 2)) == pytest.approx(2 * np.tanh(1))


def test_passes_that_cannot_work_are_named():
    with pytest.raises(hlotool.HloError, match="no-such-pass"):
        hlotool.jit(jnp.sin, ["no-such-pass"])
    with pytest.warns(UserWarning, match="order set here is lost"):
        hlotool.jit(jnp.sin, ["schedule"])


def test_a_transformer_trains_as_under_jax_jit(sample_module):
    model, fill = sample_module("transformer_model"), sample_module("common").fill
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    layout = {"batch": "data", "width": "data", "heads": "model", "hidden": "model", "vocabulary": "model"}
    plain, arguments = model.build_step(model.SIZES["small"]._replace(layers=2), mesh, layout)
    reports = []
    fast = hlotool.jit(plain, BOTH, force=True, chip="v6e", on_rewrite=reports.append)

    def losses(step):
        (weights, *moments), tokens, targets = fill(arguments)
        state, found = (weights, *jax.tree.map(lambda moment: moment * 0, moments)), []
        for _ in range(20):
            state, loss = step(state, tokens, targets)
            found.append(float(loss))
        return found

    expected = losses(plain)
    assert expected[-1] < 0.9 * expected[0]
    np.testing.assert_allclose(losses(fast), expected, rtol=2e-5)

    (report,) = reports
    assert [done.changed for done in report.passes] == [True, True]
    before, after = (step.lower(*fill(arguments)).compile() for step in (plain, fast))
    assert opcode_count(after, "collective-permute") > opcode_count(before, "collective-permute") + 20
    assert opcode_count(after, "dot") > 2 * opcode_count(before, "dot")


@pytest.mark.tpu
@pytest.mark.parametrize("chip", ["v5p", "v6e", "7x"])
def test_the_tpu_compiler_takes_the_rewritten_program(chip, tpu_mesh, sample_module, monkeypatch):
    sample = sample_module("ffn_sequence_parallel")
    monkeypatch.setattr(sample, "line_of", lambda devices, axis: tpu_mesh(chip, axis))
    plain, arguments = sample.build("small")
    reports = []
    compiled = hlotool.jit(plain, BOTH, force=True, on_rewrite=reports.append).lower(*arguments).compile()
    assert reports[0].machine.startswith(chip)
    assert opcode_count(compiled, "collective-permute") >= 6
    assert opcode_count(compiled, "all-gather") == 0


@pytest.fixture(scope="module")
def plan(samples):
    module = hlotool.load(samples / "dumps/ffn_tensor_parallel.partitioned.hlo.xz")

    def plan(pipeline, users=None, **options):
        planner = Planner(pipeline, False, True, None, {"chip": "v6e", **options}, wants_report=True)
        return planner.plan(Step(module.copy, 4, flags=users or {}))

    plan.module = module
    return plan


def test_chunks_get_the_flags_that_let_them_overlap(plan):
    offload = "xla_tpu_enable_sparse_core_collective_offload_all_reduce"
    halves = [OverDecompose(chunks=2)]
    ours = plan(halves).flags
    assert ours[offload] is True
    assert plan(halves, collectives="as-compiled").flags == {}
    assert plan([], vmem_limit="64MiB").flags == {"xla_tpu_scoped_vmem_limit_kib": 65536}
    assert plan(halves, {"xla_tpu_scoped_vmem_limit_kib": 32768}, vmem_limit="64MiB").flags == ours
    assert plan(halves, {"xla_tpu_enable_async_collective_fusion": "true"}).flags == {}


@pytest.mark.parametrize("users", [{}, {"xla_tpu_enable_async_collective_fusion": "false"}])
def test_the_gain_is_that_of_the_program_and_flags_that_the_compiler_gets(plan, users):
    found = plan([OverDecompose(chunks=2)], users)
    before = hlotool.estimate(plan.module, chip="v6e", flags=users)
    after = hlotool.estimate(found.module, chip="v6e", flags=found.flags | users)
    assert found.report.seconds == pytest.approx((before.step_seconds, after.step_seconds), rel=0.01)
    assert (after.step_seconds < before.step_seconds) == (not users)


def test_what_xla_redoes_earns_nothing(plan):
    report = plan(choose_passes("fusion,schedule")).report
    assert [done.changed for done in report.passes] == [True, True]
    assert report.seconds[0] == report.seconds[1]


@pytest.mark.tpu
def test_operations_that_stablehlo_lacks_reach_the_tpu_compiler(tpu_mesh):
    rows = NamedSharding(tpu_mesh("v6e"), PartitionSpec("model"))

    def unusual(x):
        x = jax.lax.with_sharding_constraint(jax.lax.erf(x) + jnp.arcsinh(x), rows)  # leaves a copy
        grouped = jax.lax.ragged_dot(x, jnp.stack([x.T, -x.T]), jnp.array([10, 22]))
        return jax.lax.top_k(x, 2), jnp.cumsum(x, 1), jnp.argmax(x), jnp.cosh(x), grouped

    compiled = (
        hlotool.jit(unusual, [], force=True)
        .lower(jax.ShapeDtypeStruct((32, 128), "float32", sharding=rows))
        .compile()
    )
    assert opcode_count(compiled, "erf") == 1


def test_an_initializer_has_sharded_results_and_no_sharded_argument():
    sharding = NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:4]), ("a",)), PartitionSpec("a"))
    found = hlotool.jit(lambda start: start + jnp.arange(8), [], force=True, out_shardings=sharding)(10)
    assert (found.tolist(), found.sharding) == (list(range(10, 18)), sharding)


def test_an_argument_in_another_layout_gets_a_program_of_its_own():
    x = jnp.arange(6.0).reshape(2, 3)
    x = jax.device_put(x, x.sharding)
    doubled = hlotool.jit(lambda x: x * 2, [], force=True)
    for given in (x, jax.device_put(x, Format(Layout((1, 0)), x.sharding))):
        assert doubled(given).tolist() == [[0, 2, 4], [6, 8, 10]]


def test_a_script_that_uses_it_is_followed_to_its_step(cli, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import hlotool, jax.numpy as jnp\n"
        "def train_step(w): return w @ w\n"
        "start = hlotool.jit(lambda: jnp.ones((64, 64)), ['dce'])\n"
        "hlotool.jit(train_step, donate_argnums=0)(start())\n"
    )
    result = cli("dump", script, "--stage", "lowered")
    assert hlotool.parse(result.stdout).name == "jit_train_step"
    assert "Took hlotool.jit for jax.jit" in result.stderr
