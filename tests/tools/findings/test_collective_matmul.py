import json

import pytest

import hlotool

FLAG = "--xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000"


def test_the_samples_permutes_are_one_finding_with_the_flag(cli):
    found = json.loads(cli("analyze", "--sample", "--format", "json", "--findings").stdout)["findings"]
    assert FLAG in found[0]["remedy"]
    assert not any("permute" in name for each in found[1:] for name in each["instruction_names"])
    assert len({each["remedy"] for each in found[:3]}) == 3


def test_the_gain_is_that_of_the_flag_also_where_the_dump_is_past_the_partitioner(samples):
    module = hlotool.load(samples / "dumps/fp8_layer.partitioned.hlo.xz")
    before, after = hlotool.estimate(module), hlotool.estimate(module, flags=FLAG)
    gain = before.step_seconds - after.step_seconds
    assert hlotool.findings(before)[0].gain_seconds == pytest.approx(gain)
    assert not any(FLAG in finding.remedy for finding in hlotool.findings(after))
    compiled = hlotool.estimate(hlotool.load(samples / "dumps/fp8_layer.compiled.hlo.xz"))
    assert hlotool.findings(compiled)[0].gain_seconds == pytest.approx(gain, rel=0.25)
