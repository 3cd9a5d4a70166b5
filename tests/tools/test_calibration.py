"""`compare` on fusions and kernels with no body, and `compare --fit`."""

import json
from dataclasses import replace

import pytest

import hlotool
from hlotool.machine.chip import load_chip, save_chip
from tests.fixtures.profiles import core, trace

V6E = load_chip("v6e")


def array(*dims):
    return f"bf16[{','.join(map(str, dims))}]"


def fusion(result, *operands, kind="kOutput"):
    listed = ", ".join(f"{array(*dims)} %x.{n}" for n, dims in enumerate(operands))
    return f"%fusion.1 = {array(*result)} fusion({listed}), kind={kind}, calls=%body"


def counts(flops, size, category="convolution fusion"):
    return {"hlo_category": category, "model_flops": str(flops), "raw_bytes_accessed": str(size)}


def predicted(tmp_path, text, recorded, chip="v6e"):
    path = tmp_path / "one.trace.json.gz"
    path.write_bytes(trace([core([(text, 100)])], {text: recorded}))
    return hlotool.compare(path, chip=chip).ops[0]


def dot(m, k, n, name="dot.1"):
    return f"%{name} = {array(m, n)} dot({array(m, k)} %a, {array(k, n)} %b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"


@pytest.mark.parametrize(
    ("result", "operands"),
    [
        ((4096, 8192), [(4096, 2048), (2048, 8192)]),
        ((4096, 1, 8192), [(8192,), (8192, 16, 128), (4096, 2048)]),  # a bias, and weights by head
        ((4096, 8192), [(4096, 2048), (12, 2048, 8192)]),  # one layer of a scan's weights
    ],
)
def test_a_matmul_fusion_takes_as_long_as_its_matmul(tmp_path, result, operands):
    m, k, n = 4096, 2048, 8192
    op = predicted(tmp_path, fusion(result, *operands), counts(2 * m * k * n, 2 * (m * k + k * n + m * n)))
    assert op.predicted_seconds == pytest.approx(
        predicted(tmp_path, dot(m, k, n), {}).predicted_seconds, rel=0.05
    )
    assert op.resource == "mxu"


def test_a_megacore_chips_counts_are_for_one_core(tmp_path):
    text, flops, size = fusion((4096, 4096), (4096, 4096), (4096, 4096)), 2 * 4096**3, 6 * 4096**2
    halved = counts(flops // 2, size) | {"bytes_accessed": size // 2}
    assert predicted(tmp_path, text, halved, "v4") == predicted(tmp_path, text, counts(flops, size), "v4")


def test_a_loop_fusion_moves_only_the_bytes_that_were_counted(tmp_path):
    size = 2 * 2 * 8192**2
    text = fusion((8192, 8192), (32, 8192, 8192), kind="kLoop")
    op = predicted(tmp_path, text, counts(8192**2, size, "loop fusion"))
    assert 1 < op.predicted_seconds / (size / V6E.hbm_bandwidth) < 1.3


def test_a_kernel_is_timed_by_its_flops_or_else_by_a_matmuls_shapes(tmp_path):
    call = (
        '%k.1 = {} custom-call(bf16[8192,4096] %a, bf16[2048,4096] %b), custom_call_target="tpu_custom_call"'
    )
    flops = 2 * 8192 * 4096 * 2048
    for result, recorded in ((8192, 2048), {}), ((8192, 4096), {"model_flops": flops}):
        op = predicted(tmp_path, call.format(array(*result)), recorded)
        assert 1 < op.predicted_seconds / (flops / V6E.peak_bf16_flops) < 1.4
    assert "no body, FLOPs or bytes" in predicted(tmp_path, call.format(array(8192, 4096)), {}).reason


def matmuls(count):
    return [dot(4096 + 1024 * n, 4096, 4096, f"dot.{n}") for n in range(count)]


def sums(count):
    shapes = [array(8192, 8192 + 2048 * n) for n in range(count)]
    return [f"%add.{n} = {s} add({s} %a, {s} %b)" for n, s in enumerate(shapes)]


@pytest.fixture
def profile_of(tmp_path):
    """The ops as they would run on a v6e with other constants."""

    def write(texts, **constants):
        chip, path = replace(V6E, **constants), tmp_path / "step.trace.json.gz"
        path.write_bytes(trace([core([(text, 1) for text in texts])]))
        times = {op.name: op.predicted_seconds for op in hlotool.compare(path, chip=chip).ops}
        path.write_bytes(trace([core([(text, times[text.split()[0][1:]] * 1e6) for text in texts])]))
        return path

    return write


def test_a_fit_finds_the_constants_that_made_the_times(profile_of, tmp_path):
    path, mine = (
        profile_of(matmuls(6) + sums(6), mxu_efficiency=0.6, hbm_efficiency=0.7),
        tmp_path / "mine.toml",
    )
    fitted = hlotool.compare(path, chip="v6e", fit=mine).calibration
    chip = load_chip(mine)
    assert (chip.mxu_efficiency, chip.hbm_efficiency) == pytest.approx((0.6, 0.7), rel=0.03)
    assert fitted.error_before > 0.2 > 0.03 > fitted.error_after
    assert hlotool.compare(path, chip=mine).time_weighted_error < 0.02
    assert (chip.name, chip.base, chip.measured) == ("mine", "v6e", V6E.measured)


def test_what_the_profile_does_not_show_is_left_alone(profile_of, tmp_path):
    path = profile_of(sums(6), hbm_efficiency=0.7, mxu_efficiency=0.5)
    fitted = hlotool.compare(path, chip="v6e", fit=tmp_path / "mine.toml").calibration
    # Every sum writes a third of its bytes, so reading and writing can't be told apart.
    assert list(fitted.constants) == ["hbm_efficiency"]
    assert {"mxu_efficiency", "link_efficiency", "hbm_write_efficiency"} <= set(fitted.not_shown)


def test_repeated_layers_are_one_measurement(profile_of, tmp_path):
    path = profile_of([dot(4096, 4096, 4096, f"dot.{layer}") for layer in range(8)], mxu_efficiency=0.6)
    with pytest.raises(hlotool.HloError, match="1 kind of predicted op, too few"):
        hlotool.compare(path, chip="v6e", fit=tmp_path / "mine.toml")
    assert not (tmp_path / "mine.toml").exists()


def test_nothing_is_changed_without_a_gain_on_ops_left_out(profile_of, cli, tmp_path):
    result = cli("compare", profile_of(matmuls(6)), "--chip", "v6e", "--fit", tmp_path / "mine.toml")
    assert "Nothing was changed" in result.stdout
    assert load_chip(tmp_path / "mine.toml") == replace(V6E, name="mine", aliases=())


def test_the_command(profile_of, cli, tmp_path):
    path, mine = profile_of(matmuls(6), mxu_efficiency=0.6), tmp_path / "mine.toml"
    assert "mxu_efficiency: " in cli("compare", path, "--chip", "v6e", "--fit", mine).stdout
    report = json.loads(cli("compare", path, "--chip", "v6e", "--fit", mine, "--format", "json").stdout)
    assert report["calibration"]["constants"]["mxu_efficiency"]["after"] == load_chip(mine).mxu_efficiency
    for options, cause in [
        (["--fit", mine], "doesn't name its chip"),
        (["--chip", "v6e", "--fit", path], "would replace the input"),
        (["--chip", mine, "--fit", mine], "would replace the input"),
        (["--chip", "v6e", "--fit", mine, "-o", mine], "would replace the fitted chip"),
        (["--chip", "v6e", "--fit", tmp_path / "no/mine.toml"], "can't write the chip file"),
    ]:
        result = cli("compare", path, *options)
        assert (result.exit_code, cause in result.stderr) == (2, True), options


@pytest.mark.parametrize("base", ["v6e", ""])
def test_a_saved_chip_keeps_the_users_own_figures(tmp_path, base):
    chip = replace(
        V6E, name="mine", base=base, aliases=(), hbm_bandwidth=2.4e12, rings=(("2x2", (0, 2, 3, 1)),)
    )
    save_chip(chip, tmp_path / "mine.toml", {"hbm_bandwidth": 'a "guess"\n'})
    assert load_chip(tmp_path / "mine.toml") == chip


def test_a_profile_of_one_chip_says_nothing_of_its_links(tmp_path):
    shapes = [array(8192, 8192 + 2048 * n) for n in range(6)]
    groups = "replica_groups=[1,2]<=[2], channel_id=1, use_global_device_ids=true, to_apply=%add"
    texts = [f"%sum.{n} = {s} all-reduce({s} %a), {groups}" for n, s in enumerate(shapes)]
    path = tmp_path / "step.trace.json.gz"
    path.write_bytes(trace([core([(text, 1) for text in texts])]))
    ops = sorted(hlotool.compare(path, chip="7x").ops, key=lambda op: op.name)
    path.write_bytes(
        trace([core([(t, 1.5e6 * op.predicted_seconds) for t, op in zip(texts, ops, strict=True)])])
    )
    fitted = hlotool.compare(path, chip="7x", fit=tmp_path / "mine.toml").calibration
    assert list(fitted.constants) == ["die_to_die_bandwidth"]
