import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import hlotool
from hlotool.passes.schedule import Schedule

X = np.float32([1, 2])
TPU_CALLS_PASSES = jax.__version_info__ >= (0, 12)


def tanh_to_double(module):
    """Wrong on purpose, so that results show whether it ran."""
    for tanh in module.find("tanh"):
        tanh.computation.replace(tanh, hlotool.Builder(tanh.computation).op("add", *tanh.operands * 2))


@jax.jit
def activation(x):
    return jnp.tanh(x) + 1


def is_rewritten():
    return np.asarray(activation(X)).tolist() == [3, 5]


def order(module, names):
    """Of each computation that runs step by step, the instructions that `names` holds."""
    steps = (computation for computation in module.control_computations())
    return {c.name: [i.name for i in c if i.name in names and i.operands] for c in steps}


def assert_order_held(rewritten, compiled):
    """XLA adds and removes a few instructions afterwards, such as prefetches and barriers."""
    final = hlotool.parse(compiled.as_text())
    names = {i.name for i in final.instructions()} & {i.name for i in rewritten.after.instructions()}
    assert order(rewritten.after, names) != order(rewritten.before, names)
    assert order(final, names) == order(rewritten.after, names)


@pytest.mark.parametrize("stage", ["before-scheduler", "after-scheduler"])
def test_a_pass_runs_in_the_block_and_only_there(stage):
    assert not is_rewritten()
    with hlotool.inside_xla(tanh_to_double, stage=stage) as record:
        assert is_rewritten()
    assert not is_rewritten()
    assert [(r.platform, r.before.name, r.before.is_scheduled, r.passes[0].changed) for r in record] == [
        ("cpu", "jit_activation", stage == "after-scheduler", True)
    ]


def test_the_persistent_cache_neither_hides_nor_keeps_the_rewrite(tmp_path):
    from jax.experimental.compilation_cache import compilation_cache

    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    old = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        for is_cached in (False, True):
            with hlotool.inside_xla(tanh_to_double):
                assert is_rewritten()
            assert bool(list(tmp_path.iterdir())) == is_cached
            assert not is_rewritten()
    finally:
        for name, value in old.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


def test_a_function_from_hlotool_jit_is_compiled_again_for_the_block():
    fast = hlotool.jit(activation, [])
    results = [fast(X)]
    with hlotool.inside_xla(tanh_to_double, modules="activation"):
        results.append(fast(X))
    np.testing.assert_allclose([*results, fast(X)], [np.tanh(X) + 1, 2 * X + 1, np.tanh(X) + 1], rtol=1e-6)


def test_a_failing_pass_is_named_and_unregistered():
    def broken(module):
        raise KeyError("oops")

    with pytest.raises(hlotool.HloError, match="the pass broken failed"), hlotool.inside_xla(broken):
        activation(X)
    assert not is_rewritten()


def test_a_replacement_in_another_layout_is_refused():
    def by_columns(module):
        (x,) = module.entry.parameters
        copy = hlotool.Builder(module.entry).op("copy", x, shape="f32[2,3]{0,1}")
        module.entry.replace(x, copy)

    with pytest.raises(hlotool.HloError, match="by_columns put %copy"), hlotool.inside_xla(by_columns):
        activation(np.ones((2, 3), np.float32))


def test_a_pass_that_never_ran_is_said():
    with (
        pytest.raises(hlotool.HloError, match="never ran"),
        hlotool.inside_xla(tanh_to_double, modules="train"),
    ):
        assert not is_rewritten()
    with pytest.warns(UserWarning, match="never ran"), hlotool.inside_xla(tanh_to_double, must_run=False):
        pass


@pytest.mark.parametrize(
    ("passes", "stage", "words"),
    [
        ("over-decompose", None, "hlotool.jit"),
        ("schedule", "before-scheduler", "undo"),
        ("cleanup", None, "relies on each copy"),
        ("dce", "x", "stage"),
    ],
)
def test_what_it_cannot_carry_is_refused(passes, stage, words):
    with pytest.raises(hlotool.HloError, match=words), hlotool.inside_xla(passes, stage=stage):
        pytest.fail("the block must not start")


@pytest.mark.parametrize("stage", ["before-scheduler", "after-scheduler"])
def test_shardings_that_xla_chose_survive_a_pass(stage):
    rows = NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "model"), PartitionSpec("model"))
    x = jax.device_put(np.full((32, 128), 3, "float32"), rows)
    with hlotool.inside_xla(tanh_to_double, stage=stage) as record:
        result = activation(x)
    assert record
    assert result.sharding.is_equivalent_to(rows, 2)


def test_the_order_of_schedule_holds_on_cpu(sample_module):
    step, arguments = sample_module("ffn_tensor_parallel").build("small", 4)
    fill = sample_module("common").fill
    expected = step(*fill(arguments))
    # The CPU compiler's collectives block, so there is nothing to hide, but there is memory to save.
    with hlotool.inside_xla(Schedule(memory_limit=1), chip="v6e") as record:
        compiled = step.lower(*arguments).compile()
    assert_order_held(record[0], compiled)
    jax.tree.map(np.testing.assert_array_equal, compiled(*fill(arguments)), expected)


@pytest.mark.tpu
def test_a_pass_inside_the_tpu_compiler(tpu_mesh):
    x = jax.ShapeDtypeStruct(
        (32, 128), "float32", sharding=NamedSharding(tpu_mesh("v6e"), PartitionSpec("model"))
    )

    def compile_rewritten():
        with hlotool.inside_xla(tanh_to_double):
            assert is_rewritten()  # that it ran for the CPU must not hide that it didn't for the TPU
            return activation.lower(x).compile()

    if TPU_CALLS_PASSES:
        assert not hlotool.parse(compile_rewritten().as_text()).find("tanh")
    else:
        with pytest.raises(hlotool.HloError, match="never ran on jit_activation"):
            compile_rewritten()
    assert hlotool.parse(activation.lower(x).compile().as_text()).find("tanh")


@pytest.mark.tpu
@pytest.mark.skipif(not TPU_CALLS_PASSES, reason="this jaxlib's TPU compiler never calls a Python pass")
def test_the_order_of_schedule_holds_on_tpu(tpu_mesh, sample_module, monkeypatch):
    sample = sample_module("ffn_tensor_parallel")
    monkeypatch.setattr(sample, "line_of", lambda devices, axis: tpu_mesh("v6e", axis))
    step, arguments = sample.build("small")
    rings = hlotool.jit(step, "decompose-collectives", force=True, collectives="as-compiled")
    with hlotool.inside_xla(Schedule(memory_limit=1), chip="v6e", modules="train_step") as record:
        compiled = rings.lower(*arguments).compile()
    assert_order_held(record[0], compiled)
