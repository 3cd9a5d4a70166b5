import json
import os
import subprocess
import sys

import pytest

import hlotool
from hlotool.cli import output

KEYS = """schema chip devices stage step_seconds step_seconds_range matmul_flops hbm_bytes peak_hbm_bytes
exposed_collective_seconds ops assumptions unmodelled"""


def test_the_sample_fits_one_screen(cli):
    result = cli("analyze", "--sample")
    lines = result.stdout.splitlines()
    assert (result.exit_code, result.stderr) == (0, "")
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert all(part in result.stdout for part in ("Step time", "Utilisation", "Where the time goes", ".py:"))


def test_json_is_the_librarys_estimate(cli, faults):
    path = faults / "exposed_all_gather.hlo"
    report = json.loads(cli("analyze", path, "--chip", "v5e", "--topology", "2x2", "--format", "json").stdout)
    assert report == hlotool.estimate(hlotool.load(path), chip="v5e", topology="2x2").to_dict()
    assert set(KEYS.split()) <= report.keys()
    assert (report["schema"], report["chip"], report["devices"], report["stage"]) == (1, "v5e", 4, "compiled")
    low, high = report["step_seconds_range"]
    assert low < report["step_seconds"] < high
    assert all({"name", "runs", "resource", "seconds"} <= op.keys() for op in report["ops"])


def test_an_assumed_chip_is_on_the_first_line(cli, forms):
    assert cli("analyze", "-", stdin=(forms / "plain.hlo").read_text()).stdout.startswith("7x 1x1x1 (assumed")
    assert cli("analyze", forms / "dump_tpu").stdout.startswith("v5e 2x2, 1 device")


def test_the_user_can_fill_in_what_the_dump_lacks(cli, faults):
    path = faults / "unknown_trip_count.hlo"
    assert "--trip-count" in cli("analyze", path).stdout
    (loop,) = hlotool.load(path).find("while")
    report = json.loads(cli("analyze", path, "--trip-count", f"{loop.name}=3", "--format", "json").stdout)
    assert report["matmul_flops"] == 3 * 134_217_728
    text = 'c = f32[8] custom-call(), custom_call_target="mine"'
    report = json.loads(
        cli("analyze", "-", "--custom-call", "mine=120us", "--format", "json", stdin=text).stdout
    )
    assert report["step_seconds"] == pytest.approx(120e-6)


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (b"", [], "empty"),
        (bytes(range(256)), [], "in.hlo"),
        (b"ENTRY e {\n  a = f32[] parameter(0)\n", [], "in.hlo, line 2, column 25"),
        (b"e {\n  a = f32[2] parameter(0)\n  b = f32[3] negate(a)\n}", [], "in.hlo, line 3, column 3"),
        (b"e {\n  a = f32[] negate(b)\n  b = f32[] negate(a)\n}", [], "cycle"),
        (b"a = f32[] parameter(0)", ["--chip", "v9"], "Choose one of v2"),
        (b"a = f32[] parameter(0)", ["--trip-count", "w=3"], "no loop named w"),
        (b"a = f32[] parameter(0)", ["--custom-call", "k=soon"], "NAME=120us"),
        (
            b"HloModule m, num_partitions=4\ne { a = f32[] parameter(0) }",
            ["--topology", "4x4x4"],
            "--topology 2x1x1",
        ),
    ],
)
def test_bad_input_exits_2_and_keeps_the_old_file(cli, tmp_path, content, arguments, cause):
    (tmp_path / "in.hlo").write_bytes(content)
    (tmp_path / "out.txt").write_text("old")
    result = cli("analyze", tmp_path / "in.hlo", *arguments, "-o", tmp_path / "out.txt")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert (tmp_path / "out.txt").read_text() == "old"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(cli, forms, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.txt").write_text("old")
    monkeypatch.setattr(output.os, "fsync", full_disk)
    result = cli("analyze", forms / "plain.hlo", "-o", tmp_path / "out.txt")
    assert result.exit_code == 2
    assert "No space left" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.txt": "old"}


def test_text_from_a_dump_stays_text(cli):
    text = 'a = f32[512] parameter(0)\nb = f32[512] negate(a), metadata={source_file="[red]\\033[2Jx.py" source_line=1}'
    shown = cli("analyze", "-", "--as-is", stdin=text).stdout
    assert "[red]?[2Jx.py:1" in shown


@pytest.mark.parametrize("name", ["mlp.partitioned", "pallas_matmul.compiled"])
def test_analyzing_does_not_import_jax(samples, name):
    check = "import sys, hlotool.cli as c; c.main(sys.argv[1:], standalone_mode=False); assert 'jax' not in sys.modules"
    command = [sys.executable, "-c", check, "analyze", str(samples / f"dumps/{name}.hlo.xz")]
    assert "Step time" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_long_chain_is_analyzed(cli):
    lines = ["v0 = f32[8] parameter(0)", *(f"  v{i} = f32[8] negate(v{i - 1})" for i in range(1, 20_001))]
    text = "\n".join(["HloModule m, is_scheduled=true", "ENTRY e {", *lines, "}"])
    assert json.loads(cli("analyze", "-", "--format", "json", stdin=text).stdout)["vector_flops"] == 160_000


def test_a_reader_that_leaves_early_is_not_a_failed_check(faults):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "hlotool", "analyze", faults / "exposed_all_gather.hlo"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_report_does_not_replace_its_dump(cli, faults, tmp_path):
    path, text = tmp_path / "step.hlo", (faults / "scan_counted_once.pre.hlo").read_text()
    path.write_text(text)
    for command in (["analyze", path], ["whatif", path], ["diff", path, path]):
        assert cli(*command, "-o", path).exit_code == 2
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("import jax\nprint(1)\n", "hlotool dump SCRIPT.py"),
        ("HloModule m\n// hlotool: chip=mine\nENTRY e { x = f32[] parameter(0) }", "'mine', in the dump's"),
    ],
)
def test_an_error_says_where_its_cause_is(cli, tmp_path, text, said):
    (tmp_path / "given").write_text(text)
    result = cli("analyze", tmp_path / "given")
    assert result.exit_code == 2
    assert "given" in result.stderr
    assert said in result.stderr


def report_of(cli, tmp_path, text, *options):
    (tmp_path / "step.hlo").write_text(text)
    return " ".join(cli("analyze", tmp_path / "step.hlo", *options).stdout.split())


def test_all_that_is_not_modelled_can_be_listed_with_its_lines(cli, tmp_path):
    calls = "".join(
        f'c{n} = f32[8] custom-call(), custom_call_target="t", metadata={{source_file="f.py" source_line={n}}}\n'
        for n in range(1, 6)
    )
    text = f"HloModule m, is_scheduled=true\nENTRY e {{\n{calls}}}"
    assert "c3 (f.py:3) and 2 more:" in report_of(cli, tmp_path, text)
    assert "c5 (f.py:5):" in report_of(cli, tmp_path, text, "--all")


@pytest.mark.parametrize("is_stale", [False, True])
def test_source_lines_from_a_stale_table_are_left_out(cli, tmp_path, is_stale):
    """Frames 1 to 60 call one another, and the last of them calls each of 61 to 120."""
    frames = "".join(f"{n} {{file_location_id=1 parent_frame_id={min(n, 61)}}}\n" for n in range(1, 121))
    tables = f'FileNames\n1 "f.py"\nFileLocations\n1 {{file_name_id=1 line=7}}\nStackFrames\n{frames}'
    ops = "".join(
        f"n{n} = f32[999999] negate(n{n - 1}), metadata={{stack_frame_id={n if is_stale else 60 + n}}}\n"
        for n in range(1, 61)
    )
    text = f"HloModule m, is_scheduled=true\n{tables}ENTRY e {{\nn0 = f32[999999] parameter(0)\n{ops}}}"
    report = report_of(cli, tmp_path, text)
    assert ("f.py:7" in report, "Source lines are left out" in report) == (not is_stale, is_stale)


def test_computing_on_the_host_is_said(cli, tmp_path):
    text = """HloModule m
    f {
      a = f32[1024] parameter(0)
      ROOT b = f32[1024] tanh(a)
    }
    ENTRY e {
      x = f32[1024] parameter(0)
      ROOT y = f32[1024] call(x), to_apply=f, frontend_attributes={_xla_compute_type="host"}
    }"""
    assert "on the host's CPU" in report_of(cli, tmp_path, text)
    assert "on the host's CPU" not in report_of(cli, tmp_path, text.replace('"host"', '"dense"'))
