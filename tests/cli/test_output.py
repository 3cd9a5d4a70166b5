"""No output replaces an input, and neither Ctrl-C nor a closed pipe is taken for something else."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HLOTOOL = [sys.executable, "-m", "hlotool"]
PLAN = "plan job.py --chip v5e --topology 2x2"
STAGE = "dump/module_0000.jit_tiny.cl_933746096"


@pytest.fixture
def files(tmp_path, monkeypatch, forms):
    """Stands in a folder of inputs. Returns a function that reads them all."""
    monkeypatch.setenv("PYTHONPATH", str(forms.parents[2]))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(forms / "dump_tpu", "dump")
    Path("steps").mkdir()
    for name in ("two_modules.hlo", "markdown.md", "json_string.txt"):
        shutil.copyfile(forms / name, name)
    for name in ("x.hlo", "y.hlo", "steps/00-input.hlo"):
        shutil.copyfile(forms / "plain.hlo", name)
    for name in ("job.py", "model.py", "config.yaml", "run.xplane.pb"):
        Path(name).write_text("raise SystemExit('this must not run')\n")
    Path("mine.py").write_text("def talk(module):\n    print('hello')\n")
    Path("chip.toml").write_text('format = 1\nbase = "v5e"\n')
    Path("soft").symlink_to("x.hlo")
    for name, target in {"hard": "x.hlo", "job": "job.py", "mine": "mine.py"}.items():
        Path(name).hardlink_to(target)
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "analyze x.hlo -o steps/../x.hlo",
        "analyze x.hlo -o soft",
        "analyze soft -o hard",
        "analyze x.hlo --chip chip.toml -o chip.toml",
        f"analyze dump -o {STAGE}.flagfile",
        f"analyze {STAGE}.after_codegen.txt -o {STAGE}.target_arguments.txt",
        "analyze steps -o steps/00-input.hlo",
        "diff x.hlo y.hlo -o y.hlo",
        "whatif x.hlo --chips v4,chip.toml -o chip.toml",
        "compare run.xplane.pb -o run.xplane.pb",
        "compare . -o run.xplane.pb",
        "dump job.py -o job",
        "dump job.py -o model.py",
        "dump job.py -o config.yaml -- --config=config.yaml",
        f"{PLAN} -o job.py",
        f"{PLAN} --save job",
        f"{PLAN} --save new.jsonl -o ./new.jsonl",
        "opt x.hlo --passes dce,mine.py:talk -o mine",
        "opt x.hlo --passes mine:talk -o mine",
        "opt x.hlo --chip chip.toml -o chip.toml",
        f"opt dump -o {STAGE}.after_codegen.txt",
        "opt two_modules.hlo --module 1 -o two_modules.hlo",
        "opt markdown.md -o markdown.md",
        "opt json_string.txt -o json_string.txt",
        "opt steps/00-input.hlo --dump-to steps",
    ],
)
def test_no_output_replaces_an_input(cli, files, command):
    before = files()
    result = cli(*command.split())
    assert (result.exit_code, files()) == (2, before)
    assert "would replace" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "opt x.hlo --passes dce -o x.hlo",
        "analyze dump -o dump/report.txt",
        "analyze x.hlo --chip v5e -o y.hlo",
    ],
)
def test_a_lone_module_and_an_earlier_result_may_be_replaced(cli, files, command):
    assert [cli(*command.split()).exit_code for _ in range(2)] == [0, 0]


def test_standard_input_is_an_input(files):
    before = files()
    with Path("x.hlo").open() as stdin:
        done = subprocess.run([*HLOTOOL, "analyze", "-", "-o", "x.hlo"], stdin=stdin, capture_output=True)
    assert (done.returncode, files()) == (2, before)


def test_the_file_is_written_if_standard_error_is_a_closed_pipe(files):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*HLOTOOL, "opt", "x.hlo", "--passes", "mine.py:talk", "-o", "new"], stderr=writer)
    os.close(writer)
    assert done.returncode == 0
    assert Path("new").read_text().startswith("HloModule")


def test_ctrl_c_exits_130(files):
    listen = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job ignores it
    Path("slow.py").write_text(
        f"import signal, time\n{listen}\ndef wait(module):\n    print('in')\n    time.sleep(60)\n"
    )
    with subprocess.Popen(
        [*HLOTOOL, "opt", "x.hlo", "--passes", "slow.py:wait", "-o", "new"],
        stderr=subprocess.PIPE,
    ) as process:
        assert b"in\n" in iter(process.stderr.readline, b"")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert not Path("new").exists()
