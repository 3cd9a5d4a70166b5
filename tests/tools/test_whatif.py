import json

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import hlotool

DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def matmul(dtype="bf16"):
    return hlotool.parse(f"""HloModule m, is_scheduled=true
        ENTRY main {{
          x = {dtype}[16384,8192] parameter(0)
          w = {dtype}[8192,16384] parameter(1)
          ROOT y = bf16[16384,16384] dot(x, w), {DOT}
        }}""")


@pytest.fixture(scope="module")
def load(samples):
    return lambda name: hlotool.load(samples / f"dumps/{name}.hlo.xz")


def rows(result):
    return {row.name: row for row in result.alternatives}


def test_each_row_is_what_analyze_gives_with_that_option(load):
    module = load("ffn_sequence_parallel.compiled")
    found = rows(hlotool.whatif(module, axes=["chips", "vmem", "collectives"]))
    for name, options in {
        "v6e 2x2": {"chip": "v6e"},
        "48 MiB": {"vmem_limit": "48MiB"},
        "SparseCore offload": {"collectives": "sparsecore"},
        "co-processor": {"collectives": "coprocessor"},
    }.items():
        assert found[name].step_seconds == hlotool.estimate(module, **options).step_seconds
        assert found[name].retimed
    assert found["48 MiB"].flags == ("--xla_tpu_scoped_vmem_limit_kib=49152",)
    assert (
        "--xla_tpu_enable_sparse_core_collective_offload_all_gather=true" in found["SparseCore offload"].flags
    )
    assert not found["co-processor"].ranked


def test_price_is_by_the_chip_and_can_be_overridden(load):
    module = load("mixture_of_experts.compiled")
    listed = hlotool.whatif(module, axes="chips", chips=["v6e", "v3"])
    assert listed.baseline.chips == 4  # eight devices
    assert listed.baseline.dollars_per_step == pytest.approx(4 * 12 * listed.baseline.step_seconds / 3600)
    v6e, v3 = listed.alternatives
    assert v6e.dollars_per_step == pytest.approx(8 * 2.7 * v6e.step_seconds / 3600)
    assert v3.dollars_per_step is None
    assert hlotool.whatif(module, axes="chips", prices={"v4": 0.001}).cheapest.name.startswith("v4")


def test_what_a_chip_lacks_is_refused_with_the_reason(load):
    found = rows(hlotool.whatif(load("mlp.compiled"), axes="collectives,fp8"))
    assert "no SparseCores" in found["SparseCore offload"].refused
    assert "megacore" in found["co-processor"].refused
    assert "no faster in FP8" in found["FP8 matmuls"].refused
    (row,) = hlotool.whatif(matmul(), chip="v4", axes="vmem").alternatives
    assert "16 MiB" in row.refused


def test_what_does_not_fit_is_never_best(faults):
    module = hlotool.load(faults / "hbm_oom.pre.hlo")
    result = hlotool.whatif(module, chip="v5e", axes="chips")
    assert not result.baseline.fits
    assert [row.name.split()[0] for row in result.alternatives if row.fits] == ["v5p", "7x"]
    assert result.fastest.fits
    assert result.cheapest.fits
    assert result.fastest_on_this_machine is None


def test_a_kernel_that_is_out_of_vmem_gets_a_limit_that_fits(faults):
    result = hlotool.whatif(hlotool.load(faults / "scoped_vmem_oom.pre.hlo"), chip="v5e", axes="vmem,chips")
    found = rows(result)
    assert (result.baseline.fits, found["32 MiB"].fits, found["96 MiB"].fits) == (False, False, True)
    assert found["v6e 1x1"].fits
    assert found["v6e 1x1"].flags
    assert not found["v4 1x1x1"].fits


def test_a_small_difference_is_marked_and_a_large_one_is_not():
    small = rows(hlotool.whatif(matmul(), chip="v6e", vmem_limit="64MiB", axes="vmem"))["96 MiB"]
    large = rows(hlotool.whatif(matmul(), chip="v6e", vmem_limit="1MiB", axes="vmem"))["96 MiB"]
    assert (small.within_error, large.within_error) == (True, False)


def test_fp8_gains_less_than_half_and_is_not_ranked():
    result = hlotool.whatif(matmul(), chip="7x", axes="fp8")
    (row,) = result.alternatives
    assert row.step_seconds > hlotool.estimate(matmul("f8e4m3fn"), chip="7x").step_seconds
    assert -0.5 < row.change < -0.35
    assert result.fastest is result.baseline
    assert hlotool.whatif(matmul("f8e4m3fn"), chip="7x", axes="fp8").alternatives[0].refused


def test_fp8_multiplies_loops_out(load):
    (row,) = hlotool.whatif(load("transformer_fsdp.compiled"), chip="7x", axes="fp8").alternatives
    assert -0.5 < row.change < 0


def update(*names, rule="negate"):
    shape = "f32[1024,1024]"
    lines = [
        f'p{i} = {shape} parameter({i}), metadata={{op_name="{name}"}}\n u{i} = {shape} {rule}(p{i})'
        for i, name in enumerate(names)
    ]
    results = ", ".join(f"u{i}" for i in range(len(names)))
    root = f"ROOT t = ({', '.join([shape] * len(names))}) tuple({results})"
    return hlotool.parse("HloModule m, is_scheduled=true\nENTRY main {\n" + "\n".join([*lines, root]) + "\n}")


@pytest.mark.parametrize(
    ("module", "options", "mebibytes"),
    [
        (update("params", "opt_state[0].mu", "opt_state[0].nu"), {}, 4),
        (update("a", "b", "c", rule="sqrt"), {}, 4),
        (update("a", "b", "c"), {}, 12),
        (update("a"), {"gradient_bytes": 64 << 20}, 64),
    ],
    ids=["named state", "unnamed Adam", "SGD", "given"],
)
def test_slices_add_a_reduction_of_the_gradients(module, options, mebibytes):
    result = hlotool.whatif(module, chip="v6e", axes="slices", slice_counts=[4], **options)
    (row,), alone = result.alternatives, result.baseline.step_seconds
    ring = 2 * 3 / 4 * (mebibytes << 20) / 12.5e9
    assert row.step_seconds == pytest.approx(alone + ring + hlotool.estimate(module).machine.chip.dcn_seconds)
    assert row.scaling_efficiency == pytest.approx(alone / row.step_seconds)
    assert row.chips == 4
    assert f"{mebibytes} MiB a device" in result.assumptions[0]


def test_a_forward_pass_has_no_gradients_to_reduce(load):
    result = hlotool.whatif(load("ffn_sequence_parallel.compiled"), axes="slices")
    assert {row.scaling_efficiency for row in result.alternatives} == {1}


def test_a_pass_is_credited_only_with_its_own_gain(load):
    module = load("ffn_sequence_parallel.compiled")
    before = str(module)
    result = hlotool.whatif(module, axes="passes")
    row = rows(result)["decompose-collectives"]
    assert (
        row.step_seconds == hlotool.estimate(hlotool.optimize(module, ["decompose-collectives"])).step_seconds
    )
    assert (row.like_for_like_change or row.change) < -0.1
    assert result.fastest.axis == "passes"
    assert str(module) == before


def test_only_passes_that_reach_a_tpu_are_ranked(load):
    module = load("ffn_tensor_parallel.partitioned")
    found = rows(hlotool.whatif(module, chip="v6e", axes="passes"))
    assert (found["schedule"].change, found["schedule"].ranked) == (0, False)
    assert found["schedule"].change_as_written is not None
    chunks = hlotool.run_passes(module, "over-decompose", chip="v6e", collectives="sparsecore")
    assert found["over-decompose"].step_seconds == chunks.seconds[1] < chunks.seconds[0]
    assert found["over-decompose"].notes == ("with sparsecore collectives",)


def test_tiles_for_a_matmul_divide_it_and_fit():
    (advice,) = hlotool.whatif(matmul(), chip="v6e", axes="tiles").tiles
    m, k, n = advice.suggested.values()
    assert (16384 % m, 8192 % k, 16384 % n) == (0, 0, 0)
    assert 2 * 2 * (m * k + k * n + m * n) + 4 * m * n <= advice.vmem_bytes <= 32 << 20
    assert m * n / (m + n) > 400  # FLOPs a byte, where the chip needs over 500 to keep up


def test_tiles_for_a_matmul_kernel_shrink_to_the_limit(load):
    (advice,) = hlotool.whatif(load("pallas_matmul.partitioned"), vmem_limit="8MiB", axes="tiles").tiles
    assert (advice.kind, advice.present) == ("matmul kernel", {"m": 1024, "k": 1024, "n": 1024})
    assert advice.vmem_bytes <= 8 << 20


def attention(query_block, key_block):
    mask = splash.MultiHeadMask([splash.CausalMask((4096, 4096))] * 2)
    blocks = splash.BlockSizes(block_q=query_block, block_kv=key_block)
    attend = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
    arrays = [jax.ShapeDtypeStruct((2, 4096, 128), jnp.bfloat16)] * 3
    return hlotool.parse(hlotool.dump(lambda *qkv: attend(*qkv), *arrays, stage="lowered", chip="v6e"))


def test_attention_with_the_suggested_blocks_gains_about_what_was_promised():
    result = hlotool.whatif(attention(128, 128), chip="v6e", axes="tiles")
    (advice,) = result.tiles
    assert (advice.kind, advice.present) == ("attention kernel", {"q": 128, "kv": 128})
    after = hlotool.estimate(attention(*advice.suggested.values()), chip="v6e").step_seconds
    assert advice.gain_seconds == pytest.approx(result.baseline.step_seconds - after, rel=0.3)


def test_the_command_keeps_progress_out_of_its_result(samples, cli):
    path = samples / "dumps/mlp.compiled.hlo.xz"
    run = cli("whatif", path, "--axes", "vmem,", "--axes", "slices", "--price", "v5e=0.6", "--format", "json")
    expected = hlotool.whatif(hlotool.load(path), axes="vmem,slices", prices={"v5e": 0.6}).to_dict()
    assert json.loads(run.stdout) == expected
    assert expected["schema"] == 1
    assert "VMEM limit 64 MiB" in run.stderr


def test_the_table_names_the_best_and_its_flags(samples, cli):
    run = cli(
        "whatif", samples / "dumps/mlp.compiled.hlo.xz", "--vmem-limit", "2MiB", "--axes", "vmem,fp8", "-q"
    )
    text = " ".join(run.stdout.split())
    assert "Fastest and cheapest: a VMEM limit of" in text
    assert "--xla_tpu_scoped_vmem_limit_kib=" in text
    assert "compiled for something else" in text
    assert "v5e is no faster in FP8" in text
    assert run.stderr == ""


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--axes", "speed", "not an axis"),
        ("--chips", "v9", "unknown chip"),
        ("--price", "v9=1", "unknown chip"),
        ("--price", "v5e=-1", "from 0 up"),
        ("--price", "v5e=nan", "from 0 up"),
        ("--price", "3", "v6e=1.89"),
        ("--slice-counts", "0", "from 1 up"),
        ("--gradient-size", "big", "512MiB"),
    ],
)
def test_a_bad_option_is_explained(option, value, message, faults, cli):
    run = cli("whatif", faults / "padding_blowup.hlo", option, value)
    assert (run.exit_code, run.stdout) == (2, "")
    assert message in run.stderr


def test_a_step_that_does_nothing(cli):
    run = cli("whatif", "-", stdin="HloModule m\nENTRY main { ROOT x = f32[8] parameter(0) }")
    assert run.exit_code == 0
    assert "as it is" in run.stdout


def test_flash_attention_with_its_default_blocks_gets_a_finding_and_larger_ones():
    arrays = [jax.ShapeDtypeStruct((1, 2, 1024, 128), jnp.bfloat16)] * 3
    text = hlotool.dump(lambda *qkv: flash_attention(*qkv, causal=True), *arrays, stage="lowered", chip="v6e")
    module = hlotool.parse(text)
    finding = hlotool.findings(hlotool.estimate(module))[0]
    assert finding.kind == "small-blocks"
    assert f"its {2 * 8 * 8} steps" in finding.title
    (advice,) = hlotool.whatif(module, axes="tiles").tiles
    assert advice.present == {"q": 128, "kv": 128}
    assert min(advice.suggested.values()) > 128


def test_an_uncompiled_module_is_fused_before_it_is_scheduled():
    chain = "".join(f"x{n + 1} = f32[4096,4096] exponential(x{n})\n" for n in range(8))
    module = hlotool.parse(f"HloModule m\nENTRY e {{\nx0 = f32[4096,4096] parameter(0)\n{chain}}}")
    assert rows(hlotool.whatif(module, chip="v5e", axes="passes"))["schedule"].change == pytest.approx(0)


def test_a_chip_that_no_flag_lets_overlap_an_all_to_all_is_given_only_real_flags():
    module = hlotool.parse(
        "HloModule m, num_partitions=4\nENTRY e {\n a = f32[1024,1024] parameter(0)\n"
        " ROOT b = f32[1024,1024] all-to-all(a), dimensions={0}, replica_groups={{0,1,2,3}}, channel_id=1\n}"
    )
    flags = [
        f for row in hlotool.whatif(module, chip="v4", axes="collectives").alternatives for f in row.flags
    ]
    assert flags
    assert all(flag.startswith("--xla_") for flag in flags)
