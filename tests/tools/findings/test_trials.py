import json
import shlex
from dataclasses import replace

import pytest

import hlotool
from hlotool.costmodel.timeline import replay
from tests.fixtures.findings import (
    matmul,
)


def test_a_replay_with_the_same_costs_takes_the_same_time(samples):
    result = hlotool.estimate(hlotool.load(samples / "dumps/transformer_fsdp.compiled.hlo.xz"))
    same = {op.instruction: op.cost for op in result.ops}
    assert replay(result.timeline, result.machine, same).seconds == result.step_seconds


def test_a_replay_multiplies_a_change_by_its_trips(faults):
    result = hlotool.estimate(hlotool.load(faults / "scan_counted_once.hlo"), chip="v5e")
    op = max(result.ops, key=lambda op: op.cost.matmul_flops)
    slower = {op.instruction: replace(op.cost, seconds=op.cost.seconds + 1)}
    assert replay(result.timeline, result.machine, slower).seconds == pytest.approx(12, rel=1e-4)


def test_a_remedy_that_is_too_costly_to_try_is_not_given(faults, monkeypatch):
    result = hlotool.estimate(hlotool.load(faults / "exposed_all_gather.hlo"), chip="v5e")
    assert "hlotool opt" in hlotool.findings(result)[0].command
    monkeypatch.setattr("hlotool.tools.findings.trials._BUDGET", 0)
    (finding,) = hlotool.findings(result)
    assert finding.gain_is_bound and "hlotool whatif" in finding.command


def test_the_command_shows_the_gain_whatever_the_file_is_called(tmp_path, cli):
    path = tmp_path / "it's a $step; .hlo"
    path.write_text(f"HloModule m\nENTRY main {{\n{matmul(16384, 8192, 8192)}\n}}")
    options = {
        "chip": "v6e",
        "topology": (1, 1),
        "vmem_limit": 4 << 20,
        "flags": {"xla_enable_async_all_reduce": True},
    }
    result = hlotool.estimate(hlotool.load(path), **options)
    (finding,) = hlotool.findings(result)
    shown = json.loads(cli(*shlex.split(finding.command)[1:], "--format", "json").stdout)
    assert shown["step_seconds"] == pytest.approx(result.step_seconds - finding.gain_seconds)
    assert shown["flags"] == {"xla_enable_async_all_reduce": "true"}
    report = cli("analyze", path, "--chip", "v6e", "--vmem-limit", "4MiB").stdout.replace("\\\n", "")
    (printed,) = (line for line in report.splitlines() if line.lstrip().startswith("hlotool "))
    assert shlex.split(printed) == [
        "hlotool",
        "analyze",
        str(path),
        "--chip",
        "v6e",
        "--vmem-limit",
        "98304KiB",
    ]


def test_findings_leave_the_module_as_it_is(faults):
    module = hlotool.load(faults / "reported/cache_not_donated.hlo")
    text = str(module)
    assert hlotool.findings(hlotool.estimate(module, chip="v6e"))
    assert str(module) == text
