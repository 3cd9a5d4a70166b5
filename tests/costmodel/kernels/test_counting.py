import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from hlotool.costmodel.kernels import kernel_works
from hlotool.hlo import HloError, parse
from hlotool.hlo.kernel import Matmul

F32, BF16, I32 = jnp.float32, jnp.bfloat16, jnp.int32
MIB = 2**20
TILE = 128 * 128
PRODUCT = 2 * 128**3
SQUARE = ((128, 128), F32)


def out(*shape, dtype=F32):
    return jax.ShapeDtypeStruct(shape, dtype)


def square(x_ref, o_ref):
    o_ref[...] = jnp.dot(x_ref[...], x_ref[...])


@pytest.mark.parametrize("name", ["pallas_with_cost", "pallas_no_cost"])
def test_flops_come_from_the_body(faults, works, name):
    (found,) = works(parse((faults / f"{name}.hlo").read_text()))
    assert (found.matmul_flops, found.source, found.assumptions) == (67_108_864, "body", ())
    assert found.matmuls == (Matmul(256, 512, 256, "bf16", "bf16"),)
    assert found.hbm_bytes == 2 * 256 * 512 * 2 + 256 * 256 * 4


def test_blocks_are_double_buffered(faults, works):
    (found,) = works(parse((faults / "scoped_vmem_oom.pre.hlo").read_text()))
    assert (found.vmem_bytes, found.first_block_bytes, found.steps) == (64 * MIB, 16 * MIB, 4)


def test_an_unread_body_falls_back_on_the_estimate(faults):
    def unreadable(body):
        raise HloError("the kernel's body can't be read")

    (found,) = kernel_works(parse((faults / "pallas_with_cost.hlo").read_text()), unreadable).values()
    assert (found.matmul_flops, found.hbm_bytes, found.unmodelled) == (67_108_864, 786_432, None)
    assert "cost_estimate" in found.assumptions[0]


def test_a_damaged_body_without_an_estimate_is_unmodelled(faults, works):
    text = (faults / "pallas_no_cost.hlo").read_text().replace('"body":"TUzv', '"body":"AAAA')
    (found,) = works(parse(text))
    assert "can't be read" in found.unmodelled
    assert found.hbm_bytes == 786_432


def test_an_operand_in_vmem_is_not_fetched(faults, works):
    text = (faults / "pallas_no_cost.hlo").read_text()
    (found,) = works(
        parse(text.replace("bf16[256,512]{1,0:T(8,128)(2,1)}", "bf16[256,512]{1,0:T(8,128)(2,1)S(1)}"))
    )
    assert found.hbm_bytes == 786_432 - 256 * 512 * 2


def tiled_matmul(grid):
    def kernel(a, b, o, accumulator):
        @pl.when(pl.program_id(2) == 0)
        def _():
            accumulator[...] = jnp.zeros_like(accumulator)

        accumulator[...] += jnp.dot(a[...], b[...], preferred_element_type=F32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            o[...] = jnp.tanh(accumulator[...])

    return pl.pallas_call(
        kernel,
        out_shape=out(128 * grid[0], 128 * grid[1]),
        grid=grid,
        in_specs=[
            pl.BlockSpec((128, 128), lambda i, j, k: (i, k)),
            pl.BlockSpec((128, 128), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((128, 128), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((128, 128), F32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )


@pytest.mark.parametrize(("grid", "fetches"), [((2, 3, 5), 60), ((4, 3, 1), 4 + 12), ((500, 600, 700), 42e7)])
def test_tiled_matmul(work, grid, fetches):
    m, n, k = grid
    found = work(tiled_matmul(grid), ((128 * m, 128 * k), BF16), ((128 * k, 128 * n), BF16))
    assert found.matmul_flops == m * n * k * PRODUCT
    assert found.hbm_bytes == fetches * TILE * 2 + m * n * TILE * 4
    assert (found.vector_ops, found.transcendentals) == (m * n * k * TILE, m * n * TILE)
    assert found.vmem_bytes == TILE * (2 * (2 + 2 + 4) + 4)
    assert (found.steps, found.parallel, found.assumptions) == (m * n * k, True, ())


@pytest.mark.parametrize(("side", "tolerance"), [(9, 0), (1000, 0.01)])
def test_steps_above_the_diagonal_are_skipped(work, side, tolerance):
    def kernel(x_ref, o_ref):
        pl.when(pl.program_id(1) <= pl.program_id(0))(lambda: square(x_ref, o_ref))

    found = work(pl.pallas_call(kernel, out_shape=out(128, 128), grid=(side, side)), SQUARE)
    assert found.active_steps == pytest.approx(side * (side + 1) / 2, rel=tolerance)
    assert found.matmul_flops == pytest.approx(found.active_steps * PRODUCT)
    assert any("sampled" in note for note in found.assumptions) == bool(tolerance)


def looping(trips, **options):
    def kernel(count_ref, x_ref, o_ref):
        o_ref[...] = jax.lax.fori_loop(0, trips(count_ref), lambda _, x: jnp.dot(x, x), x_ref[...])

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    return pl.pallas_call(kernel, out_shape=out(128, 128), grid=(4,), in_specs=specs, **options)


@pytest.mark.parametrize(
    ("trips", "products"), [(lambda _: 10**8, 4 * 10**8), (lambda _: pl.program_id(0) + 1, 1 + 2 + 3 + 4)]
)
def test_loops_are_multiplied_out(work, trips, products):
    assert work(looping(trips), ((1,), I32), SQUARE).matmul_flops == products * PRODUCT


def test_a_constant_table_is_followed_into_a_loop(work):
    call = looping(lambda count: count[pl.program_id(0)])

    def function(x):
        table = jnp.array([3, 0, 2, 7], I32)
        return jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: call(table, x), x)

    assert work(function, SQUARE).matmul_flops == 12 * PRODUCT


def test_a_loop_whose_length_is_data_is_reported(work):
    found = work(looping(lambda count: count[0]), ((1,), I32), SQUARE)
    assert found.matmul_flops == 4 * PRODUCT
    assert "counted once" in found.unmodelled
    estimate = pl.CostEstimate(flops=123, transcendentals=0, bytes_accessed=456)
    found = work(looping(lambda count: count[0], cost_estimate=estimate), ((1,), I32), SQUARE)
    assert (found.matmul_flops, found.source, found.unmodelled) == (123, "cost_estimate", None)


def while_kernel(goes_on):
    def kernel(x_ref, o_ref):
        def body(n):
            square(x_ref, o_ref)
            return n * 2

        jax.lax.while_loop(goes_on, body, 1)

    return pl.pallas_call(kernel, out_shape=out(128, 128))


def test_while_loops_run_until_they_end(work):
    assert work(while_kernel(lambda n: n < 100), SQUARE).matmul_flops == 7 * PRODUCT


def test_an_endless_loop_is_given_up(work, monkeypatch):
    monkeypatch.setattr("hlotool.costmodel.kernels.counting.MOST_TRIPS", 1000)
    assert "more than 1,000 trips" in work(while_kernel(lambda n: n != 3), SQUARE).unmodelled


def test_a_branch_on_data_counts_its_costlier_side(work):
    def kernel(x_ref, o_ref):
        o_ref[...] = jax.lax.cond(x_ref[...].sum() > 0, lambda x: x + 1, lambda x: jnp.dot(x, x), x_ref[...])

    found = work(pl.pallas_call(kernel, out_shape=out(128, 128)), SQUARE)
    assert found.matmul_flops == PRODUCT
    assert "costlier side" in found.assumptions[0]


def test_state_in_scalar_memory_is_followed(work):
    def kernel(x_ref, o_ref, seen):
        seen[0] = jnp.where(pl.program_id(0) == 0, 1, seen[0] + 1)
        pl.when(seen[0] > 6)(lambda: square(x_ref, o_ref))

    call = pl.pallas_call(kernel, out_shape=out(128, 128), grid=(10,), scratch_shapes=[pltpu.SMEM((1,), I32)])
    assert work(call, SQUARE).matmul_flops == 4 * PRODUCT


def test_a_grid_whose_size_is_data_covers_its_array(work):
    def function(n, x):
        spec = pl.BlockSpec((128, 128), lambda i: (i, 0))
        return pl.pallas_call(square, out_shape=out(640, 128), grid=(n,), in_specs=[spec], out_specs=spec)(x)

    found = work(function, ((), I32), ((640, 128), F32))
    assert found.matmul_flops == 5 * PRODUCT
    assert "depends on data" in found.assumptions[0]


def test_a_pipeline_inside_the_kernel(work):
    def kernel(a, b, o):
        def step(a, b, o):
            o[...] = jnp.dot(a[...], b[...])

        rows, columns = (
            pl.BlockSpec((128, 128), lambda i, j: (i, 0)),
            pl.BlockSpec((128, 128), lambda i, j: (0, j)),
        )
        result = pl.BlockSpec((128, 128), lambda i, j: (i, j))
        pltpu.emit_pipeline(step, grid=(3, 5), in_specs=[rows, columns], out_specs=[result])(a, b, o)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, out_shape=out(384, 640), in_specs=[anywhere] * 2, out_specs=anywhere)
    found = work(call, ((384, 128), F32), ((128, 640), F32))
    assert (found.steps, found.matmul_flops) == (15, 15 * PRODUCT)
    assert found.hbm_bytes == (3 + 15 + 15) * TILE * 4
    assert (found.first_block_bytes, found.vmem_bytes) == (2 * TILE * 4, 6 * TILE * 4)


def test_vector_work_and_types(work):
    def kernel(x_ref, q_ref, o_ref):
        x = x_ref[...]
        exact = jnp.dot(x.T, x, precision="highest")
        quantised = jnp.dot(q_ref[...], q_ref[...], preferred_element_type=I32)
        o_ref[...] = jnp.exp(exact) * x.max(axis=1, keepdims=True) + quantised.astype(F32)

    found = work(pl.pallas_call(kernel, out_shape=out(128, 128)), SQUARE, ((128, 128), jnp.int8))
    assert set(found.matmuls) == {
        Matmul(128, 128, 128, "f32", "f32", "highest"),
        Matmul(128, 128, 128, "s8", "s8"),
    }
    assert (found.vector_ops, found.transcendentals, found.cross_lane_elements) == (4 * TILE, TILE, 2 * TILE)
