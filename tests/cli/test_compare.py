"""`hlotool compare`, on profiles that are built here in both of the profiler's formats."""

import json

import pytest

import hlotool
from tests.fixtures.profiles import core, trace, xplane

MODULE = """HloModule jit_step, is_scheduled=true

%square (x: f32[4096,4096]) -> f32[4096,4096] {
  %x = f32[4096,4096]{1,0} parameter(0)
  ROOT %y = f32[4096,4096]{1,0} multiply(%x, %x)
}

ENTRY %main (a: f32[4096,4096]) -> f32[4096,4096] {
  %a = f32[4096,4096]{1,0} parameter(0)
  %fusion.1 = f32[4096,4096]{1,0} fusion(%a), kind=kLoop, calls=%square
  ROOT %copy.2 = f32[4096,4096]{0,1} copy(%fusion.1)
}
"""
ARRAY = "f32[4096,4096]{1,0:T(8,128)}"
FUSION = f"%fusion.1 = {ARRAY} fusion({ARRAY} %a), kind=kLoop, calls=%square"
COPY = f"%copy.2 = f32[4096,4096]{{0,1:T(8,128)}} copy({ARRAY} %fusion.1)"
WHILE = f"%while.3 = ({ARRAY}) while(({ARRAY}) %t), condition=%c, body=%b"
WAIT = f"%copy-done.4 = {ARRAY} copy-done(({ARRAY}, {ARRAY}, u32[]) %copy-start.4)"
REDUCE = (
    f"%all-reduce.5 = {ARRAY} all-reduce({ARRAY} %a), channel_id=1, replica_groups=[1,4]<=[4], "
    "use_global_device_ids=true, to_apply=%add.7"
)


@pytest.fixture
def save(tmp_path):
    def write(content, name="profile"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def measured(comparison):
    return {op.name: (op.runs, round(op.measured_seconds * 1e6)) for op in comparison.ops}


@pytest.mark.parametrize("encode", [xplane, trace])
def test_medians_over_runs_and_devices_without_the_loop_around_them(save, encode):
    def run(us):
        return [(COPY, 10), (WHILE, 3 * us), *[(FUSION, us)] * 3]

    profile = save(encode([core(run(100), run(110), run(900)), core(run(120), run(130), run(105))]))
    comparison = hlotool.compare(profile, chip="v6e")
    assert measured(comparison) == {"fusion.1": (3, 115), "copy.2": (1, 10)}
    assert (comparison.program, comparison.runs) == ("jit_step", 3)
    assert comparison.measured_step_seconds == pytest.approx((10 + 3 * 115 + 1) * 1e-6)


def test_a_megacore_chip_takes_as_long_as_its_slower_core(save):
    cores = [core([(COPY, 100)]), core([(COPY, 20)])]
    assert measured(hlotool.compare(save(xplane(cores, device="TPU v4", megacore=1)))) == {"copy.2": (1, 100)}
    assert measured(hlotool.compare(save(trace(cores)), chip="v4")) == {"copy.2": (1, 100)}
    assert measured(hlotool.compare(save(trace(cores)), chip="v6e")) == {"copy.2": (1, 60)}


def test_error_and_coverage(save):
    module = hlotool.parse(MODULE)
    estimate = hlotool.estimate(module, chip="v6e", as_is=True)
    predicted = {op.name: op.seconds * 1e6 for op in estimate.ops}
    profile = save(xplane([core([(FUSION, 10), (FUSION, 10), (COPY, 5000), (WAIT, 4980)])]))

    comparison = hlotool.compare(profile, module)
    missed = 2 * abs(predicted["fusion.1"] - 10) + abs(predicted["copy.2"] - 5000)
    assert comparison.chip == "v6e"
    assert comparison.time_weighted_error == pytest.approx(missed / 5020)
    assert comparison.covered_share == pytest.approx(0.502)
    assert comparison.predicted_step_seconds == estimate.step_seconds
    assert [op.name for op in comparison.ops if op.reason] == ["copy-done.4"]


def test_the_module_inside_the_profile(save):
    from jaxlib import _hlo

    proto = _hlo.hlo_module_from_text(MODULE).as_serialized_hlo_module_proto()
    profile = save(xplane([core([(FUSION, 100), (COPY, 100)])], proto=proto))
    assert hlotool.compare(profile).ops == hlotool.compare(profile, hlotool.parse(MODULE)).ops
    module = hlotool.load(profile)
    assert (module.name, module.hints) == ("jit_step", {"chip": "v6e"})


def test_without_a_module_each_op_is_timed_from_its_text(save):
    profile = save(trace([core([(FUSION, 600), (REDUCE, 300), (COPY, 99), ("mystery.1", 1)])]))
    comparison = hlotool.compare(profile, chip="v6e")
    fusion, reduce, copy, mystery = comparison.ops
    assert "doesn't hold the body" in fusion.reason
    assert "doesn't hold the whole instruction" in mystery.reason
    assert reduce.predicted_seconds > 0
    assert copy.predicted_seconds >= 2 * 4096 * 4096 * 4 / 1.64e12  # read and written at v6e's peak
    assert comparison.covered_share == pytest.approx(0.399)
    assert comparison.predicted_step_seconds is None


def test_a_dump_of_another_program_is_noticed(save):
    profile = save(xplane([core([(FUSION, 100), (REDUCE, 50)])]))
    comparison = hlotool.compare(profile, hlotool.parse(MODULE.replace("4096", "512")))
    assert [op.reason for op in comparison.ops] == ["has another shape in the module", "not in the module"]
    assert comparison.time_weighted_error is None
    with pytest.raises(hlotool.HloError, match="none of the ops"):
        hlotool.compare(profile, hlotool.parse(MODULE.replace("fusion.1", "other")))


def test_which_program(save):
    first, second = core([(COPY, 10)]), core([(COPY, 99)], program="jit_init(8)", start=1000)
    profile = save(xplane([{name: first[name] + second[name] for name in first}]))
    assert hlotool.compare(profile).program == "jit_init"
    assert measured(hlotool.compare(profile, module="step")) == {"copy.2": (1, 10)}
    assert hlotool.compare(profile, hlotool.parse(MODULE)).program == "jit_step"


def test_folders_give_the_newest_profile_and_its_programs_dump(save, tmp_path):
    save(xplane([core([(FUSION, 1)])]), "log/plugins/profile/2026_01_01/host.xplane.pb")
    save(xplane([core([(FUSION, 2)])]), "log/plugins/profile/2026_01_02/host.xplane.pb")
    save(trace([core([(FUSION, 3)])]), "log/plugins/profile/2026_01_02/host.trace.json.gz")
    save(MODULE, "dump/module_0001.jit_step.after_codegen.txt")
    save(MODULE.replace("fusion.1", "larger_fusion"), "dump/module_0002.jit_init.after_codegen.txt")
    comparison = hlotool.compare(tmp_path / "log", tmp_path / "dump")
    assert measured(comparison) == {"fusion.1": (1, 2)}
    assert comparison.covered_share == 1


def test_the_command(cli, save):
    profile, dump = save(xplane([core([(FUSION, 300), (COPY, 100)])])), save(MODULE, "step.hlo")
    result = json.loads(cli("compare", profile, dump, "--format", "json").stdout)
    assert result == hlotool.compare(profile, dump).to_dict()
    assert (result["schema"], result["ops"][0]["measured_seconds"]) == (1, pytest.approx(300e-6))

    text = cli("compare", profile, dump, "--top", "1").stdout
    assert f"time-weighted error {result['time_weighted_error']:.1%}, over 100.0%" in text
    assert next(line for line in text.splitlines() if "fusion.1" in line).split()[1:5] == [
        "1",
        "75.0%",
        "300",
        "us",
    ]
    assert "copy.2" not in text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(content, cause, id=cause)
        for content, cause in [
            (b"", "empty"),
            (MODULE, "not a profile"),
            (xplane([core([(COPY, 1)])])[:-9], "cut short"),
            ('{"traceEvents": [{"ph": ', "line 1, column 25"),
            ('{"traceEvents": [3]}', "not a profiler's trace"),
            ("[" * 100_000, "not a profiler's trace"),
            (xplane([core()]), "no ops that ran on a TPU"),
        ]
    ],
)
def test_bad_profiles(cli, save, content, cause):
    result = cli("compare", save(content))
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
