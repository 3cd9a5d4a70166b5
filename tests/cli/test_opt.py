import os
import subprocess
import sys

import pytest

import hlotool

PASSES = """
from __future__ import annotations
from dataclasses import dataclass
import hlotool

@dataclass(frozen=True)
class Swap(hlotool.Pass):
    old: str = "tanh"
    new: str = "sine"

    def run(self, module, context):
        print("swapping")
        for found in module.find(self.old):
            found.opcode = self.new

def rename(module, *, to="renamed"):
    module.name = to

def broken(module):
    module.no_such_thing
"""


@pytest.fixture
def mlp(samples):
    return samples / "dumps/mlp.small.hlo"


@pytest.fixture
def own_passes(tmp_path, monkeypatch):
    (tmp_path / "own_passes.py").write_text(PASSES)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_passes", None)


def test_none_only_parses_and_prints(cli, tmp_path):
    invalid = tmp_path / "no_parameter_0.hlo"
    invalid.write_text("HloModule m\nENTRY e {\n  ROOT x = f32[2] parameter(1)\n}")
    result = cli("opt", invalid, "--passes", "none")
    assert (result.exit_code, result.stdout) == (0, str(hlotool.load(invalid)))
    result = cli("opt", invalid, "--passes", "fusion")
    assert result.exit_code == 2
    assert "the pass" not in result.stderr


def test_the_module_goes_to_stdout_and_the_report_to_stderr(cli, mlp):
    brief, full = (cli("opt", mlp, "--passes", "fusion", *flags) for flags in ([], ["--explain"]))
    fusions = hlotool.parse(brief.stdout).find("fusion")
    assert "more like it" in brief.stderr
    assert "Modelled step on v6e 2x2" in brief.stderr
    assert fusions
    assert all(f"changed %{fusion.name}:" in full.stderr for fusion in fusions)


@pytest.mark.usefixtures("own_passes")
@pytest.mark.parametrize("home", ["own_passes.py", "own_passes"])
def test_a_users_passes_with_options(cli, mlp, home):
    result = cli("opt", mlp, "--passes", f"{home}:Swap(old=tanh,new=cosine),{home}:rename(to=mine)")
    module = hlotool.parse(result.stdout)
    assert (module.name, bool(module.find("cosine")), module.find("tanh")) == ("mine", True, [])
    assert result.stdout.startswith("HloModule")
    assert "swapping" in result.stderr


@pytest.mark.usefixtures("own_passes")
@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("fusoin", "did you mean fusion?"),
        ("fusion,", "there is no pass named ''"),
        ("fusion(size=3)", "Its options: multi_output"),
        ("fusion(multi_output=3)", "Give true or false"),
        ("fusion(max_instructions=1)", "at least 2"),
        ("missing.py:Swap", "there is no file missing.py"),
        ("no_such_module:Swap", "no_such_module can't be loaded"),
        ("own_passes.py:Swop", "It has: Swap, rename, broken"),
        ("own_passes.py:hlotool", "is not a pass"),
        ("own_passes.py:broken", "own_passes.py, line 20: the pass broken failed: AttributeError"),
    ],
)
def test_a_bad_pipeline_is_a_usage_error(cli, mlp, passes, message):
    result = cli("opt", mlp, "--passes", passes)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.usefixtures("own_passes")
@pytest.mark.parametrize(("passes", "verdict"), [("fusion", "equal"), ("own_passes.py:Swap", "different")])
def test_verify_writes_only_a_right_rewrite(cli, mlp, tmp_path, passes, verdict):
    result = cli("opt", mlp, "--passes", passes, "--verify", "-o", tmp_path / "out.hlo")
    assert f"verify: {verdict}" in result.stderr
    assert result.exit_code == (verdict != "equal")
    assert (tmp_path / "out.hlo").exists() == (verdict == "equal")


def test_a_module_that_cannot_run_does_not_pass(cli, faults):
    result = cli("opt", faults / "elided_constant.hlo", "--verify")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "not verified" in result.stderr


def test_an_unpartitioned_module_is_partitioned_first(cli, faults):
    result = cli("opt", faults / "exposed_all_gather.pre.hlo", "--passes", "fusion", "--chip", "v6e")
    assert "first partitioned for 4 devices" in result.stderr
    assert hlotool.parse(result.stdout).find("all-gather")


def test_the_output_does_not_depend_on_the_hash_seed(samples):
    command = [
        sys.executable,
        "-m",
        "hlotool",
        "opt",
        samples / "dumps/pipeline.small.hlo",
        "--force",
        "--explain",
    ]
    runs = [
        subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": seed}, capture_output=True, check=True)
        for seed in ("1", "2")
    ]
    assert (runs[0].stdout, runs[0].stderr) == (runs[1].stdout, runs[1].stderr)
