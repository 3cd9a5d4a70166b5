"""Indexing, sorting and transforms. Measured times are from the sources that the chip files name."""

import jax
import jax.numpy as jnp
import pytest

import hlotool
from hlotool.hlo import verify
from tests.fixtures.hlo_text import ADDER, ON_ALL


def estimate(function, *shapes, **options):
    arguments = [jax.ShapeDtypeStruct(dims, dtype) for dtype, *dims in shapes]
    text = jax.jit(function).lower(*arguments).as_text(dialect="hlo")
    return hlotool.estimate(hlotool.parse(text), **{"chip": "v6e", **options})


def seconds(*arguments, **options):
    return estimate(*arguments, **options).step_seconds


def take(table, indices):
    return table[indices]


@pytest.mark.parametrize(
    ("chip", "function", "shapes", "measured"),
    [
        ("v5e", take, [("bfloat16", 150, 24), ("int32", 16384, 150)], 4.2585e-3),
        ("7x", take, [("bfloat16", 76032, 5120), ("int32", 1024)], 103.5e-6),
        ("7x", take, [("int32", 4096, 128), ("int32", 4194304)], 18.1e-3),
        ("v6e", lambda x: jax.lax.top_k(x, 8), [("float32", 4096, 256)], 115.1e-6),
        ("v6e", lambda x: jax.lax.top_k(x, 64), [("bfloat16", 32, 201088)], 1.01e-3),
        ("v6e", lambda x: jax.lax.top_k(x, 2), [("float32", 4096, 8, 32)], 1.83e-3),
        ("v5p", jax.lax.sort_key_val, [("int32", 8192), ("int32", 8192)], 6.6e-6),
    ],
)
def test_a_routine_takes_about_its_measured_time(chip, function, shapes, measured):
    assert seconds(function, *shapes, chip=chip) == pytest.approx(measured, rel=0.15)


def test_slices_at_many_places_cost_more_than_rows_of_their_size():
    def windows(table, starts):
        return jax.vmap(lambda start: jax.lax.dynamic_slice(table, [start], [128]))(starts)

    rows = seconds(take, ("float32", 1024, 128), ("int32", 4096))
    assert seconds(windows, ("float32", 1024 * 128), ("int32", 4096)) > 100 * rows


def test_only_a_reversal_of_lanes_is_slow():
    rows, lanes = (seconds(lambda x, d=d: jnp.flip(x, d), ("float32", 4096, 4096)) for d in (0, 1))
    assert rows == pytest.approx(seconds(jnp.negative, ("float32", 4096, 4096)), rel=0.05)
    assert lanes > 10 * rows


def test_complex_numbers_are_split_once_and_joined_once():
    result = estimate(lambda x: (jnp.fft.fft(x), x * x, x), ("complex64", 64, 1024))
    targets = [call.string("custom_call_target") for call in result.module.find("custom-call")]
    assert sorted(targets) == ["X64Combine", "X64Combine", "X64SplitHigh", "X64SplitLow"]
    assert not result.unmodelled
    verify(result.module)


@pytest.mark.parametrize(
    ("options", "rows", "offloaded"),
    [
        ({"chip": "7x"}, 65536, True),
        ({"chip": "7x"}, 1024, False),
        ({"chip": "7x", "flags": "--xla_tpu_enable_offloading_gather_to_sparsecore=false"}, 65536, False),
        ({"chip": "v6e"}, 65536, False),
        ({"chip": "v6e", "flags": "--xla_tpu_enable_offloading_gather_to_sparsecore=true"}, 65536, True),
        ({"chip": "v5e", "flags": "--xla_tpu_enable_offloading_gather_to_sparsecore=true"}, 65536, False),
    ],
)
def test_large_gathers_go_to_sparsecores_when_the_flags_say_so(options, rows, offloaded):
    result = estimate(take, ("bfloat16", 65536, 4096), ("int32", rows), **options)
    assert ("sparsecore" in result.breakdown) == offloaded
    verify(hlotool.parse(str(result.module)))


def test_gathers_are_offloaded_in_a_module_that_opt_has_scheduled():
    def step(table, indices, x):
        return x @ x, table[indices][indices] + 1

    shapes = [((65536, 4096), "bfloat16"), ((65536,), "int32"), ((16384, 16384), "bfloat16")]
    lowered = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    module = hlotool.parse(lowered.as_text(dialect="hlo"))
    rewritten = hlotool.optimize(module, passes="fusion,schedule", chip="7x", force=True)
    before, after = (hlotool.estimate(each, chip="7x") for each in (module, rewritten))
    verify(after.module)
    assert [op.resource for op in after.ops].count("sparsecore") == 2
    assert after.step_seconds == pytest.approx(before.step_seconds, rel=0.2)


def test_a_small_all_reduce_stays_on_the_tensorcore_so_7x_is_no_slower_than_v5e():
    def reduced(rows, chip):
        module = hlotool.parse(f"""HloModule m, num_partitions=8
        {ADDER}
        ENTRY e {{ a = f32[{rows},4096] parameter(0)
          b = f32[{rows},4096] all-reduce(a), replica_groups=[1,8]<=[8], {ON_ALL}, to_apply=add }}""")
        return next(op.cost.transfer for op in hlotool.estimate(module, chip=chip).ops if op.cost.transfer)

    assert [reduced(rows, "7x").driver for rows in (1, 128)] == ["blocking", "sparsecore"]
    assert reduced(1, "7x").seconds < reduced(1, "v5e").seconds
