"""XLA's CPU compiler runs the same copy insertion as the TPU's, so it says how many copies are right."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import hlotool
from hlotool.analysis.aliasing import CopyReason, copy_reason
from hlotool.hlo.verifier import verify
from hlotool.rewrite.copies import scratch_copy

N = 256
X = jax.ShapeDtypeStruct((N, N), jnp.float32)
ROW = jax.ShapeDtypeStruct((1, N), jnp.float32)
INDEX = jax.ShapeDtypeStruct((), jnp.int32)


def put(x, row, i):
    return lax.dynamic_update_slice(x, row, (i, 0))


def looped(x, row, i):
    return lax.fori_loop(0, i, lambda n, x: put(x, row, n), x)


def old_read_later(x, row, i):
    new = put(x, row, i)
    return new, new @ x


def scanned(x, row, i):
    return lax.scan(lambda n, old: (n + 1, old * row[0] + n), i, x)[1]


def carried_product(x, row, i):
    return lax.fori_loop(0, i, lambda _, x: x @ x, x)


def in_one_branch(x, row, i):
    return lax.cond(i > 0, lambda x: put(x, row, i), lambda x: put(x, -row, i + 1), x)


CASES = {
    "updated": (put, True, []),
    "updated and kept": (put, False, [CopyReason.NOT_DONATED]),
    "looped": (looped, True, []),
    "looped and kept": (looped, False, [CopyReason.NOT_DONATED]),
    "returned": (lambda x, row, i: (x, i + 1), True, []),
    "returned and kept": (lambda x, row, i: (x, i + 1), False, [CopyReason.NOT_DONATED]),
    "returned twice": (lambda x, row, i: (x + row,) * 2, True, [CopyReason.SHARED]),
    "old value returned too": (lambda x, row, i: (put(x, row, i), x), True, [CopyReason.SHARED]),
    "old value read first": (lambda x, row, i: put(x, row @ x, i), True, []),
    "old value read later": (old_read_later, True, [CopyReason.READ_LATER]),
    "scanned": (scanned, True, [CopyReason.DONATED_IN_USE]),
    "scanned and kept": (scanned, False, []),
    "carried product": (carried_product, True, [CopyReason.CARRY]),
    "carried sum": (lambda x, row, i: lax.fori_loop(0, i, lambda _, x: x + row, x), True, []),
    "branches and kept": (in_one_branch, False, [CopyReason.NOT_DONATED]),
}


def lowered(function, donate):
    return jax.jit(function, donate_argnums=(0,) if donate else ()).lower(X, ROW, INDEX)


def predicted(function, donate):
    text = lowered(function, donate).as_text(dialect="hlo")
    return hlotool.estimate(hlotool.parse(text), chip="v6e").module


def large_copies(module):
    return [copy for copy in module.find("copy") if copy.shape.dims == (N, N)]


@pytest.mark.parametrize("case", CASES)
def test_copies_where_xla_does_and_says_why(case):
    function, donate, reasons = CASES[case]
    module = predicted(function, donate)
    verify(module)
    assert [copy_reason(copy) for copy in large_copies(module)] == reasons
    by_xla = large_copies(hlotool.parse(lowered(function, donate).compile().as_text()))
    assert bool(by_xla) == bool(reasons)
    assert len(by_xla) >= len(reasons)


def test_a_reader_that_could_come_later_comes_first():
    module = predicted(lambda x, row, i: (put(x, row, i), x @ x), donate=True)
    assert not large_copies(module)
    order = [i.opcode for i in module.entry.instructions]
    assert order.index("dot") < order.index("dynamic-update-slice")


def test_stacks_that_start_from_the_same_zeros_are_each_filled():
    def two_stacks(x, row, i):
        return lax.scan(lambda n, old: (n + 1, (old + n, old * n)), i, x)[1]

    assert not large_copies(predicted(two_stacks, donate=False))


def test_an_aliased_kernel_writes_over_its_operand():
    text = """HloModule m
    ENTRY e {
      x = f32[256,256] parameter(0)
      y = f32[256,256] custom-call(x), custom_call_target="k", output_to_operand_aliasing={{}: (0, {})}
      ROOT z = f32[256,256] negate(y)
    }"""
    module = hlotool.estimate(hlotool.parse(text), chip="v6e").module
    assert [copy_reason(copy) for copy in module.find("copy")] == [CopyReason.NOT_DONATED]


def test_a_pass_that_times_a_loop_body_isnt_charged_for_its_state():
    module = hlotool.parse(lowered(looped, donate=True).as_text(dialect="hlo"))
    body = scratch_copy(module.find("while")[0].callee("body")).module
    assert not large_copies(hlotool.estimate(body, chip="v6e").module)


def token(cache, x, i):
    return lax.dynamic_update_slice(cache, x, (0, 0, i[0], 0))


def scattered(cache, x, i):
    return cache.at[:, jnp.arange(64), i].set(x[:, :, 0])


@pytest.mark.parametrize("donate", [True, False])
@pytest.mark.parametrize("write", [token, scattered])
def test_a_cache_of_1_gib_is_copied_unless_it_is_donated(write, donate):
    """A v5e needs 2.6 ms to read and write it."""
    cache, x = (jax.ShapeDtypeStruct((32, 64, length, 128), jnp.bfloat16) for length in (2048, 1))
    jitted = jax.jit(write, donate_argnums=(0,) if donate else ())
    text = jitted.lower(cache, x, jax.ShapeDtypeStruct((64,), jnp.int32)).as_text(dialect="hlo")
    estimate = hlotool.estimate(hlotool.parse(text), chip="v5e")
    assert estimate.peak_hbm_bytes == pytest.approx(2**30 if donate else 2**31, rel=0.01)
    assert estimate.step_seconds < 1e-4 if donate else 2.6e-3 < estimate.step_seconds < 4e-3
