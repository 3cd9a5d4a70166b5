"""A script in the place of a dump."""

import json
import shlex

import pytest

TRAIN = """
import sys
import jax, jax.numpy as jnp
rows = int(sys.argv[2]) if sys.argv[1:] else 256
def step(w, x): return w - x.T @ (x @ w)
def shift(w): return w + 1
w = jnp.ones((8192, 8192), jnp.bfloat16)
jax.jit(step)(jax.jit(shift)(w), jnp.ones((rows, 8192), jnp.bfloat16))
"""
ROW_FLOPS = 2 * 2 * 8192**2
HLO = "HloModule m\nENTRY e {\n  x = f32[8] parameter(0)\n  ROOT y = f32[8] negate(x)\n}\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/__main__.py").write_text(TRAIN)
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "step.hlo").write_text(HLO)
    monkeypatch.chdir(tmp_path)


def report(cli, command, *words):
    result = cli(command, "--format", "json", *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("script", [["train.py"], ["-m", "trainer"]])
def test_a_script_is_analyzed_in_one_go_and_its_findings_can_be_pasted(cli, script):
    found = report(cli, "analyze", *script, "--findings", "--chip", "v5e-1", "--", "--rows", "512")
    assert (found["chip"], found["matmul_flops"]) == ("v5e", 512 * ROW_FLOPS)
    commands = {finding["command"] for finding in found["findings"]}
    assert shlex.join(["hlotool", "analyze", *script, "--chip", "v5e-1", "--", "--rows", "512"]) in commands


def test_other_commands_take_a_script_too(cli, tmp_path):
    opt = cli("opt", "train.py", "--passes", "dce", "--module", "shift", "--chip", "v5e-1")
    assert opt.stdout.startswith("HloModule jit_shift")
    (tmp_path / "shift.hlo").write_text(opt.stdout)
    both = report(cli, "diff", "-m", "trainer", "shift.hlo", "--module", "shift", "--chip", "v5e-1")
    assert both["before"]["step_seconds"] == both["after"]["step_seconds"] > 0
    chips = cli("whatif", "train.py", "--chip", "v5e-1", "--axes", "chips", "--", "--rows", "8")
    assert chips.exit_code == 0
    assert "v6e" in chips.stdout


def test_a_python_file_that_quotes_hlo_is_read_and_not_run(cli, tmp_path):
    (tmp_path / "case.py").write_text(f'open("ran", "w")\nTEXT = """\n{HLO}"""\n')
    assert report(cli, "analyze", "case.py")["vector_flops"] == 8
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("analyze step.hlo -- --rows 8", "Arguments are for a SCRIPT.py"),
        ("analyze --sample extra", "either a DUMP or --sample"),
        ("analyze -m step.hlo", "step.hlo is no module's name"),
        ("analyze train.py --rows 8", "own arguments go after `--`"),
        ("analyze absent.py", "can't read the script"),
        ("opt train.py -o train.py", "would replace the input"),
        ("analyze train.py -o step.hlo -- --config=step.hlo", "would replace the input"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(cli, words, complaint):
    result = cli(*words.split())
    assert result.exit_code == 2
    assert complaint in result.stderr
    assert "Running" not in result.stderr


def test_a_callback_into_python_is_listed_as_not_modelled(cli, tmp_path):
    script = tmp_path / "host.py"
    script.write_text("""
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

@jax.jit
def step(x):
    io_callback(print, None, x.sum(), ordered=True)
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x @ x)

rows = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
step(jnp.ones((2048, 2048), device=rows))
""")
    report = json.loads(cli("analyze", script, "--chip", "v5e-4", "--format", "json").stdout)
    (call,) = report["unmodelled"]
    assert "python_callback" in call["reason"]
    assert report["matmul_flops"] == 2 * 2048**3 / 4


def test_a_missing_package_says_where_to_install_it(cli, tmp_path):
    script = tmp_path / "needs.py"
    script.write_text("import a_package_that_is_missing\n")
    run = cli("analyze", script, "--chip", "v5e-1")
    assert run.exit_code == 2 and "install its packages there" in run.stderr
