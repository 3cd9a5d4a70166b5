"""What the compiled steps fuse and what they write, in passes over arrays too large for VMEM."""

import jax
import jax.numpy as jnp
import pytest

import hlotool

BIG = (16384, 8192)


def written(function, *shapes, **options):
    """How many arrays as large as the first argument its ops write."""
    arguments = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    module = hlotool.parse(jax.jit(function).lower(*arguments).as_text("hlo"))
    result = hlotool.estimate(module, chip="v5e", **options)
    arrays = [leaf for op in result.ops if op.cost.core_seconds for leaf in op.instruction.shape.leaves()]
    return sum(array.element_count for array in arrays) // arguments[0].size


@pytest.mark.parametrize(
    ("gradient", "count"),
    [(lambda a, b, c: jax.nn.silu(a) * b, 0), (lambda a, b, c: jax.nn.silu(a) * b * c, 1)],
    ids=["2 arrays read twice, against 5 passes", "3 arrays read twice, against 6 passes"],
)
def test_a_prologue_is_repeated_only_if_that_saves_bytes(gradient, count):
    def backward(a, b, c, w, x):
        return gradient(a, b, c) @ w, x @ gradient(a, b, c)

    assert written(backward, BIG, BIG, BIG, (8192, 1024), (1024, 16384)) == count


@pytest.mark.parametrize(("limit", "count"), [("32MiB", 1), ("96MiB", 0)])
def test_the_gradient_of_a_softmax_is_written_if_vmem_is_short(limit, count):
    def backward(logits, sums, w, x):
        gradient = (jnp.exp(logits.astype("float32")) / sums).astype(logits.dtype)
        return gradient @ w, x @ gradient

    assert written(backward, BIG, (16384, 1), (8192, 1024), (1024, 16384), vmem_limit=limit) == count


@pytest.mark.parametrize(("experts", "count"), [(1, 0), (8, 1)])
def test_the_experts_gated_activations_are_written(experts, count):
    h = (experts, *BIG)
    assert written(lambda a, b, w: (jnp.tanh(a) * b) @ w, h, h, (experts, 8192, 1024)) == count


def test_attention_does_not_write_its_softmax():
    assert written(lambda scores, v: jax.nn.softmax(scores) @ v, (8, *BIG), (8, 8192, 128)) == 0


@pytest.mark.parametrize(("bias", "count"), [((8192,), 1), (BIG, 2)])
def test_a_huge_broadcast_is_no_epilogue(bias, count):
    assert written(lambda x, w, bias: x @ w + bias, (4, *BIG), (8192, 8192), bias) == count


def test_halves_of_a_row_are_cut_and_joined_in_memory():
    def rotary(x):
        a, b = jnp.split(x * x, 2, axis=1)
        return jnp.concatenate([a - b, a + b], axis=1)

    assert written(rotary, BIG) == 3
