import jax
import jax.numpy as jnp
import pytest

import hlotool
from hlotool.compiler.tiles import least_padded
from hlotool.hlo import Shape, verify
from tests.fixtures.hlo_text import CONTRACT
from tests.fixtures.texts import module_of

MIB = 1 << 20


def predicted(text):
    """With no spare VMEM, so that all traffic is HBM's."""
    return hlotool.estimate(module_of(text), chip="v5e", vmem_limit="128MiB")


@pytest.mark.parametrize(
    "seen",
    [
        "f32[28672,80,64]{0,2,1:T(8,128)}",
        "bf16[4096,4096]{1,0:T(8,128)(2,1)}",
        "f32[1048576,3]{0,1:T(4,128)}",
        "s8[256,512]{1,0:T(8,128)(4,1)}",
    ],
)
def test_an_argument_has_the_least_padding(seen):
    shape = Shape.parse(seen)
    assert least_padded(shape.without_layout()) == shape


def test_the_samples_arguments_are_laid_out_as_the_compiler_did(samples):
    arguments = [
        parameter.shape
        for path in samples.glob("dumps/*.compiled.hlo.xz")
        for parameter in hlotool.load(path).entry.parameters
        if parameter.shape.rank > 1
    ]
    assert len(arguments) > 30
    for shape in arguments:
        assert least_padded(shape.without_layout()).minor_to_major == shape.minor_to_major


def test_a_transpose_that_changes_the_lanes_is_a_pass_of_its_own():
    result = predicted("""
        x = f32[4096,4096] parameter(0)
        t = f32[4096,4096] transpose(x), dimensions={1,0}
        ROOT y = f32[4096,4096] add(x, t)""")
    assert result.hbm_bytes == (2 + 3) * 64 * MIB


def test_a_matmul_reads_a_transposed_operand_for_nothing():
    template = """
        x = bf16[1024,1024] parameter(0)
        w = bf16[1024,1024] parameter(1)
        t = bf16[1024,1024] transpose(w), dimensions={1,0}
        ROOT y = bf16[1024,1024] dot(x, OPERAND), """
    plain, transposed = (predicted(template.replace("OPERAND", name) + CONTRACT) for name in "wt")
    assert transposed.step_seconds == plain.step_seconds


def test_splitting_the_lanes_is_a_copy_and_splitting_rows_is_not():
    template = """
        x = f32[4096,4096] parameter(0)
        r = f32[DIMS] reshape(x)
        ROOT y = f32[DIMS] negate(r)"""
    rows, lanes = (predicted(template.replace("DIMS", dims)) for dims in ("4,1024,4096", "4096,16,256"))
    assert rows.hbm_bytes == 2 * 64 * MIB
    assert lanes.hbm_bytes == 4 * 64 * MIB


def test_rows_that_are_split_within_a_tile_are_copied():
    template = """
        x = f32[49152,128] parameter(0)
        r = f32[DIMS,128] reshape(x)
        zero = f32[] constant(0)
        ROOT y = f32[KEPT,128] reduce(r, zero), dimensions={1}, to_apply=sum"""
    by_8, by_6 = (
        predicted(template.replace("DIMS", f"{49152 // n},{n}").replace("KEPT", str(49152 // n)))
        for n in (8, 6)
    )
    assert by_8.hbm_bytes == (24 + 3) * MIB
    assert by_6.hbm_bytes >= (3 * 24 + 4) * MIB


@pytest.mark.parametrize(("rows", "passes"), [((1, 512, 512), 9), ((512, 512), 13)])
def test_a_gated_linear_unit_pays_for_its_reshape_as_measured(rows, passes):
    def unit(x, w):
        both = jnp.einsum("...k,kgn->...gn", x, w).reshape(*rows, 1024)
        gate, value = jnp.split(both.astype("float32"), 2, axis=-1)
        return (jnp.tanh(gate) * value).astype(x.dtype)

    shapes = (jax.ShapeDtypeStruct(dims, "bfloat16") for dims in [(*rows, 128), (128, 2, 512)])
    result = hlotool.estimate(hlotool.parse(jax.jit(unit).lower(*shapes).as_text("hlo")), chip="v5p")
    assert result.hbm_bytes == pytest.approx((passes * 256 + 64) * MIB, rel=0.01)
    verify(result.module)


def test_groups_of_features_stay_out_of_the_tiles():
    result = predicted("""
        x = f32[128,24,32,32] parameter(0)
        r = f32[128,8,3,32,32] reshape(x)
        zero = f32[] constant(0)
        ROOT y = f32[128,8] reduce(r, zero), dimensions={2,3,4}, to_apply=sum""")
    assert not result.module.find("reshape", "copy")


@pytest.mark.parametrize(("reads", "fills"), [(False, 0), (True, 1)])
def test_a_scans_output_is_not_filled_first(reads, fills):
    def stacked(x):
        def body(n, rows):
            return jax.lax.dynamic_update_index_in_dim(rows, x + (rows[0] if reads else n), n, 0)

        return jax.lax.fori_loop(0, 8, body, jnp.zeros((8, *x.shape)))

    text = jax.jit(stacked).lower(jnp.zeros((256, 256))).as_text("hlo")
    ops = hlotool.estimate(hlotool.parse(text), chip="v5e").ops
    assert sum(op.instruction.opcode == "broadcast" for op in ops) == fills


def test_a_convolutions_tiles_are_of_its_batch_and_features():
    result = predicted("""
        x = f32[16,8,128,128] parameter(0)
        w = f32[32,8,3,3] parameter(1)
        ROOT y = f32[16,32,128,128] convolution(x, w), window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01""")
    (convolution,) = result.module.find("convolution")
    assert set(convolution.shape.minor_to_major[:2]) == {0, 1}
    assert result.module.entry.root.shape.minor_to_major == (3, 2, 1, 0)
    assert result.peak_hbm_bytes > 16 * 128 * 128 * 128 * 4


def test_a_scatter_at_one_place_costs_as_an_update():
    cache, row = (
        jax.ShapeDtypeStruct((64, 4096, 1024), "bfloat16"),
        jax.ShapeDtypeStruct((64, 1024), "bfloat16"),
    )

    def seconds(function):
        lowered = jax.jit(function, donate_argnums=0).lower(cache, row, jnp.int32(0))
        return hlotool.estimate(hlotool.parse(lowered.as_text("hlo")), chip="v5e").step_seconds

    update = seconds(lambda cache, row, i: jax.lax.dynamic_update_slice(cache, row[:, None], (0, i, 0)))
    assert seconds(lambda cache, row, i: cache.at[:, i].set(row)) == pytest.approx(update, rel=0.1)


def test_a_dot_that_sums_nothing_is_a_product():
    result = predicted("""
        x = f32[4096] parameter(0)
        ROOT y = f32[4096,4096] dot(x, x), lhs_contracting_dims={}, rhs_contracting_dims={}""")
    assert (result.matmul_flops, result.vector_flops) == (0, 4096 * 4096)


def test_a_result_of_several_arrays_from_one_op():
    order = (
        "by_key { a = f32[] parameter(0) b = f32[] parameter(1) c = s32[] parameter(2) d = s32[] parameter(3)"
    )
    module = module_of(
        """
        keys = f32[512,512] parameter(0)
        values = s32[512,512] parameter(1)
        ROOT y = (f32[512,512], s32[512,512]) sort(keys, values), dimensions={1}, to_apply=by_key""",
        order + " ROOT less = pred[] compare(a, b), direction=LT }",
    )
    assert hlotool.estimate(module, chip="v5e").peak_hbm_bytes == 4 * MIB
