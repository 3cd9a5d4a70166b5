"""Each sample's predicted module against the TPU compiler's, and the predicted module as users get it."""

import json
from functools import cache
from pathlib import Path

import pytest

import hlotool

SAMPLES = Path(__file__).parents[2] / "samples"
NAMES = list(json.loads((SAMPLES / "manifest.json").read_text())["samples"])


@cache
def estimated(name, stage):
    return hlotool.estimate(hlotool.load(SAMPLES / f"dumps/{name}.{stage}.hlo.xz"))


@pytest.mark.parametrize("figure", ["step_seconds", "peak_hbm_bytes"])
@pytest.mark.parametrize("name", NAMES)
def test_a_sample_is_close_to_its_compiled_twin(name, figure):
    predicted, compiled = (getattr(estimated(name, stage), figure) for stage in ("partitioned", "compiled"))
    assert predicted == pytest.approx(compiled, rel=0.15)


def figures(result):
    return {key: value for key, value in result.to_dict().items() if "seconds" in key or "bytes" in key}


@pytest.mark.parametrize("name", NAMES)
def test_the_predicted_module_gives_the_same_estimate(name):
    first = estimated(name, "partitioned")
    again = hlotool.estimate(hlotool.parse(str(first.module)))
    assert figures(again) == figures(first)
    assert any("not a real compile" in sentence for sentence in again.assumptions)


@pytest.mark.parametrize(
    "options",
    [
        ["--chip", "v5p", "--collectives", "sparsecore", "--vmem-limit", "48MiB"],
        ["--chip", "v6e", "--flag", "--xla_tpu_enable_sparse_core_collective_offload_all_reduce=true"],
    ],
)
def test_the_written_module_keeps_the_options(cli, tmp_path, options):
    dump, written = SAMPLES / "dumps/pipeline.partitioned.hlo.xz", tmp_path / "predicted.hlo"
    options = [*options, "--trip-count", f"{hlotool.load(dump).find('while')[0].name}=3"]
    assert cli("analyze", dump, *options, "--format", "hlo", "-o", written).exit_code == 0
    first, again = (
        json.loads(cli("analyze", *given, "--format", "json").stdout)
        for given in ([dump, *options], [written])
    )
    for key in ("step_seconds", "step_seconds_range", "peak_hbm_bytes", "chip", "collectives", "flags"):
        assert again[key] == first[key]


def test_a_prediction_can_be_compared_but_not_rewritten(cli, tmp_path):
    written = tmp_path / "predicted.hlo"
    written.write_text(str(estimated("mlp", "partitioned").module))
    result = cli("diff", written, SAMPLES / "dumps/mlp.compiled.hlo.xz", "--format", "json")
    predicted, compiled = (estimated("mlp", stage).step_seconds for stage in ("partitioned", "compiled"))
    assert json.loads(result.stdout)["delta_seconds"] == pytest.approx(compiled - predicted)
    refusal = cli("opt", written)
    assert refusal.exit_code == 2
    assert "may not compute the same results" in refusal.stderr
