"""A module compiled for a CPU or GPU is timed as the program that it was compiled from."""

import jax
import jax.numpy as jnp
import pytest

import hlotool
from hlotool.hlo.stages import other_backend


def test_a_cpu_compile_costs_what_its_uncompiled_twin_does(faults):
    module = hlotool.load(faults / "scan16.cpu.hlo")
    text = str(module)
    result = hlotool.estimate(module, chip="v5p", topology="2x2x1")
    twin = hlotool.estimate(hlotool.load(faults / "scan16.spmd.hlo"), chip="v5p", topology="2x2x1")
    assert result.step_seconds == pytest.approx(twin.step_seconds, rel=0.1)
    assert result.peak_hbm_bytes == pytest.approx(twin.peak_hbm_bytes, rel=0.1)
    assert (result.stage, result.matmul_flops) == ("partitioned", 16 * 4 * 2 * 8192 * 4096 * 4096)
    assert str(module) == text


@pytest.mark.parametrize("flags", [(), ("--as-is",)])
def test_the_report_says_so(cli, faults, flags):
    assert "compiled for a CPU" in " ".join(cli("analyze", faults / "scan16.cpu.hlo", *flags).stdout.split())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_what_jax_compiles_here_sends_the_type_that_the_program_has(dtype):
    import jax

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    array = jax.ShapeDtypeStruct((256, 128), dtype, sharding=sharding)
    compiled = jax.jit(lambda a, b: (a.T @ b, b.T @ b)).lower(array, array).compile()
    module = hlotool.parse(compiled.as_text())
    assert other_backend(module) == "CPU"
    sums = hlotool.estimate(module, chip="v5e", collectives="blocking").module.find("all-reduce")
    sent = sum(each.shape.unpadded_bytes for each in sums)
    assert sent == 2 * 128 * 128 * array.dtype.itemsize


def test_a_library_matmul_becomes_a_dot(faults):
    result = hlotool.estimate(hlotool.load(faults / "gemm_custom_call.hlo"))
    assert (len(result.module.find("dot")), result.module.find("custom-call")) == (1, [])
    assert any("compiled for a GPU" in note for note in result.assumptions)


def test_modules_for_a_tpu_are_not_mistaken(samples):
    assert other_backend(hlotool.load(samples / "dumps/mlp.compiled.hlo.xz")) is None
    scheduled = hlotool.optimize(hlotool.load(samples / "dumps/mlp.small.hlo"), "fusion,schedule")
    scheduled.hints.clear()
    assert scheduled.is_scheduled and other_backend(scheduled) is None


def test_whatif_varies_the_undone_module(faults):
    result = hlotool.whatif(hlotool.load(faults / "scan16.cpu.hlo"), axes="collectives", chip="v5p")
    assert result.alternatives and not any(row.retimed for row in result.alternatives)


def test_opt_says_that_the_compilers_work_stays(cli, faults):
    assert "compiled for a CPU" in cli("opt", faults / "scan16.cpu.hlo", "--passes", "dce").stderr


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    "step", [lambda x: x * jax.random.uniform(jax.random.key(0), x.shape), jnp.linalg.qr]
)
def test_what_jax_lowered_in_a_cpu_s_way_says_so(step, platform):
    lowered = jax.jit(step).trace(jnp.ones((8, 8))).lower(lowering_platforms=(platform,))
    result = hlotool.estimate(hlotool.parse(lowered.as_text("hlo")), chip="v5e")
    assert any("lowered this for a CPU" in note for note in result.assumptions) == (platform == "cpu")
