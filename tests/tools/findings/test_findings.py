import json

import pytest

import hlotool
from tests.fixtures.findings import (
    estimate,
    matmul,
)

FAULTS = {
    "involuntary_remat": ("whole-gather", "all-gather.6", "8 MiB for a 2 MiB shard", "gen.py:35"),
    "exposed_all_gather": (
        "exposed-collective",
        "all-gather.6",
        "16 MiB, wholly exposed",
        "34.4 GFLOP",
    ),
    "surprise_all_gather": ("whole-gather", "all-gather.6", "4 KiB", "sort", "gen.py:37"),
    "padding_blowup": (
        "padding",
        "rows",
        "rows, f32[1048576,3], takes 512 MiB for 12 MiB",
        "points, f32[1048576,3], takes 16 MiB",
        "h, bf16[64,2,1024], takes 1 MiB for 256 KiB",
    ),
    "scoped_vmem_oom.pre": ("out-of-vmem", "pallas_call.1", "needs 64 MiB", "limit of 16 MiB"),
    "hbm_oom.pre": ("out-of-hbm", "dot_general.2", "bf16[131072,131072]", ": 32 GiB", "15.8 GiB is usable"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_reported_fault_comes_first_with_its_figures(name, faults, cli):
    kind, instruction, *phrases = FAULTS[name]
    first = hlotool.findings(hlotool.estimate(hlotool.load(faults / f"{name}.hlo"), chip="v5e"))[0]
    assert (first.kind, first.instruction_names[0]) == (kind, instruction)
    report = " ".join(
        cli("analyze", faults / f"{name}.hlo", "--chip", "v5e").stdout.split("Findings")[1].split()
    )
    # A gain in bytes stands in the margin, between the words of the second line.
    report = report.replace(" 505 MiB", "")
    assert [phrase for phrase in (instruction, *phrases) if phrase not in report] == []


def test_the_figures_that_findings_round_are_right_to_the_byte(faults):
    def ops_of(name):
        result = hlotool.estimate(hlotool.load(faults / f"{name}.hlo"), chip="v5e")
        return {op.name: op for op in result.ops}

    remat = ops_of("involuntary_remat")["all-gather.6"]
    assert remat.cost.transfer.size_bytes == 8_388_608
    assert remat.instruction.operands[0].shape.unpadded_bytes == 2_097_152
    exposed = ops_of("exposed_all_gather")
    assert exposed["all-gather.6"].cost.transfer.size_bytes == 16_777_216
    assert exposed["fusion"].cost.matmul_flops == 34_359_738_368
    assert ops_of("surprise_all_gather")["all-gather.6"].cost.transfer.size_bytes == 4_096
    padded = {i.name: i.shape for i in hlotool.load(faults / "padding_blowup.hlo").instructions()}
    assert (padded["rows"].size_bytes, padded["rows"].unpadded_bytes) == (536_870_912, 12_582_912)
    assert padded["points"].size_bytes == 16_777_216
    assert (padded["h"].size_bytes, padded["h"].unpadded_bytes) == (1_048_576, 262_144)


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "7x"])
@pytest.mark.parametrize("size", [1024, 2048])
def test_a_clean_matmul_has_no_findings(chip, size):
    assert hlotool.findings(estimate(matmul(size, size, size), chip=chip)) == []


def test_a_clean_program_says_so(samples, cli):
    assert "No findings." in cli("analyze", samples / "dumps/pallas_matmul.compiled.hlo.xz").stdout


def test_a_step_that_does_nothing_has_no_findings():
    assert hlotool.findings(estimate("x = f32[8] parameter(0)")) == []


@pytest.mark.parametrize(
    "name", ["transformer_fsdp", "transformer_tensor_parallel", "mixture_of_experts", "convnet"]
)
def test_gains_never_add_up_to_more_than_the_step(name, samples):
    result = hlotool.estimate(hlotool.load(samples / f"dumps/{name}.compiled.hlo.xz"))
    found = hlotool.findings(result)
    assert 0 < sum(finding.gain_seconds for finding in found) < result.step_seconds
    waits = sum(finding.gain_seconds for finding in found if finding.kind == "exposed-collective")
    assert waits <= result.exposed_collective_seconds * (1 + 1e-9)
    names = {instruction.name for instruction in result.module.instructions()}
    assert all(names.issuperset(finding.instruction_names) for finding in found)


def test_the_report_shows_three_findings_unless_asked(cli):
    short, full = cli("analyze", "--sample").stdout, cli("analyze", "--sample", "--all").stdout
    assert "more with --all" in short
    assert "more with --all" not in full
    assert len(short.splitlines()) <= 45 < len(full.splitlines()) + 10


def test_json_has_findings_only_on_request(faults, cli):
    path = faults / "exposed_all_gather.hlo"
    result = hlotool.estimate(hlotool.load(path), chip="v5e")
    arguments = "analyze", path, "--chip", "v5e", "--format", "json"
    assert json.loads(cli(*arguments).stdout) == result.to_dict()
    found = json.loads(cli(*arguments, "--findings").stdout)["findings"]
    assert found == [finding.to_dict() for finding in hlotool.findings(result)]
    assert found[0]["source"] == "/src/demo/example/gen.py:32"


def test_a_dumps_text_stays_text(faults, cli):
    text = (faults / "exposed_all_gather.hlo").read_text().replace("gen.py", "[red]\\033[2Jgen.py")
    report = cli("analyze", "-", "--chip", "v5e", stdin=text).stdout.split("Findings")[1]
    assert "[red]?[2Jgen.py" in report


REPORTED = {
    "cache_not_donated": ("undonated", "copy", "donate_argnums=(0,)"),
    "update_vmapped": ("slow-op", "scatter.5", "dynamic_update_slice is a loop"),
    "pick_indexed": ("slow-op", "gather.1", "one_hot(index, 10)"),
    "element_gather": ("slow-op", "gather.1", "gather"),
    "scatter_min": ("slow-op", "scatter-min.5", "scatter"),
    "fft_batch_sharded": (
        "whole-gather",
        "all-gather",
        "shard_map",
        "custom_partitioning",
        "can't partition",
    ),
    "custom_call_sharded": ("whole-gather", "all-gather", "shard_map", "custom_partitioning", "row_kernel"),
    "donation_other_layout": ("out-of-hbm", "padded", "4 is padded to 128"),
    "padded_dimension": ("padding", "arguments_0_.1", "100 is padded to 128"),
    "all_reduce_in_scan": ("exposed-collective", "all-reduce.1"),
    "triangular_solve": ("slow-op", "triangular_solve.1", "matmuls"),
    "thin_convolution": ("padding", "conv_general_dilated.1", "A side of 1 "),
}
WRONG = {"donation_other_layout": "donat", "fft_batch_sharded": "axis", "all_reduce_in_scan": "loop"}


def test_every_reported_case_of_advice(faults, cli):
    cases = json.loads((faults / "reported/cases.json").read_text())
    cases = {case["file"].removesuffix(".hlo"): case for case in cases if "--findings" in case["options"]}
    assert cases.keys() == REPORTED.keys()
    for name, (kind, instruction, *phrases) in REPORTED.items():
        run = cli("analyze", faults / f"reported/{name}.hlo", *cases[name]["options"], "--format", "json")
        found = json.loads(run.stdout)["findings"]
        texts = [f"{each['title']} {each['remedy']}" for each in found]
        assert (found[0]["kind"], found[0]["instruction_names"][0]) == (kind, instruction), name
        assert [phrase for phrase in phrases if phrase not in texts[0]] == [], name
        assert name not in WRONG or WRONG[name] not in " ".join(texts).lower()
