import re
import time

import pytest

from hlotool.cli import dump

# Its weights alone are 2 x 2**20 x 2**18 x 4 bytes, or 2 TiB.
TRAINING = """
import itertools, sys
import jax, jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize()
mesh = jax.make_mesh((2, jax.device_count() // 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
print("on", jax.default_backend(), jax.devices()[0].device_kind, mesh.device_ids.tolist(), sys.argv[1:])
width, hidden = int(jnp.prod(jnp.array([1024, 1024]))), 2**18

@jax.jit
def init(key):
    down = jax.random.normal(key, (hidden, width))
    return jax.lax.with_sharding_constraint(down, NamedSharding(mesh, P("model"))) * 0.02

@jax.jit
def step(weights, x):
    loss, gradients = jax.value_and_grad(lambda w: jnp.mean((x @ w[0] @ w[1]) ** 2))(weights)
    jax.debug.print("{}", loss)
    return [w - g for w, g in zip(weights, gradients)], loss

first, second = jax.random.split(jax.random.key(0))
up = jax.device_put(jax.random.normal(first, (width, hidden)), NamedSharding(mesh, P(None, "model")))
weights = [up * 0.02, init(second)]
x = jnp.ones((64, width), device=NamedSharding(mesh, P("data")))
for i in itertools.count():
    weights, loss = step(weights, x)
    if i == 0:
        print(f"loss {loss:.2f} {float(loss)}")
"""

TWO_FUNCTIONS = """
import jax, jax.numpy as jnp
x = jnp.ones((4096, 4096))
def small(x): return x + 1
y = jax.jit(small)(x)
z = jax.jit(jnp.dot).lower(x, x).compile()(x, x)
"""


@pytest.fixture
def dump_script(cli, tmp_path):
    def run(source, *options):
        (tmp_path / "train.py").write_text(source)
        return cli("dump", tmp_path / "train.py", *options)

    return run


def test_an_unchanged_training_script_gives_its_step(dump_script):
    result = dump_script(TRAINING, "--chip", "v6e", "--topology", "2x4", "--", "--rate", "3")
    assert result.exit_code == 0, result.stderr
    header, comment = result.stdout.splitlines()[:2]
    assert header.startswith("HloModule jit_step")
    # The weights are split four ways as the script left them, and the batch two ways.
    shapes = re.findall(r"f32\[(\d+),(\d+)\]", header)[:3]
    assert [tuple(map(int, shape)) for shape in shapes] == [(2**20, 2**16), (2**16, 2**20), (32, 2**20)]
    assert comment == "// hlotool: chip=v6e topology=2x4 slices=1 mesh=2,4 partitioner=cpu"
    assert re.findall(r'^\d+ ".*/(.*\.py)"$', result.stdout, re.MULTILINE) == ["train.py"]
    # JAX lays eight of these chips out as a ring.
    assert "on tpu TPU v6 lite [[0, 1, 2, 3], [7, 6, 5, 4]] ['--rate', '3']" in result.stderr
    assert "loss 0.00 0.0" in result.stderr
    assert "Stopped the script" in result.stderr
    assert "1 init, 2 step" in result.stderr


def test_another_function_can_be_chosen(dump_script, tmp_path):
    result = dump_script(TWO_FUNCTIONS, "--module", "small", "--stage", "lowered", "-o", tmp_path / "out")
    assert (result.exit_code, result.stdout) == (0, "")
    assert (tmp_path / "out").read_text().startswith("HloModule jit_small")
    assert "uses 1 of the 8 devices" in result.stderr


def test_an_unknown_choice_lists_what_there_is(dump_script):
    result = dump_script(TWO_FUNCTIONS, "--module", "large")
    assert result.exit_code == 2
    assert "It jitted: 1 small, 2 dot." in result.stderr


def test_a_checkpoint_is_not_overwritten_with_zeros(dump_script, tmp_path):
    checkpoint = tmp_path / "weights.npy"
    checkpoint.write_text("precious")
    result = dump_script(f"{TWO_FUNCTIONS}jnp.save({str(checkpoint)!r}, z)", "--stage", "lowered")
    assert result.stdout.startswith("HloModule jit_dot")
    assert checkpoint.read_text() == "precious"


def test_a_script_that_trips_over_zeros_still_gives_its_program(dump_script):
    result = dump_script(f"{TWO_FUNCTIONS}assert z[0, 0] == 4096", "--stage", "lowered")
    assert result.stdout.startswith("HloModule jit_dot")
    assert "failed at line 7: AssertionError" in result.stderr


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (f"{TWO_FUNCTIONS}float(z[0, 0]); jax.jit(lambda x: x @ x[:3])(x)", "line 7: the script failed"),
        ("print(1 +)", "line 1: the script failed: SyntaxError"),
        ("print('nothing')", "called no jitted function"),
    ],
    ids=["bug in the step", "syntax", "no jit"],
)
def test_a_script_with_nothing_sound_to_dump_is_an_error(dump_script, source, complaint):
    result = dump_script(source)
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_a_missing_script_is_an_error(cli, tmp_path):
    result = cli("dump", tmp_path / "absent.py")
    assert result.exit_code == 2
    assert "absent.py: can't read the script" in result.stderr


def test_a_long_wait_shows_progress(dump_script, monkeypatch):
    monkeypatch.setattr("hlotool.cli.source._HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(dump, "dump_script", lambda *args, **options: time.sleep(0.2) or "")
    assert "still working" in dump_script("").stderr


def test_a_pmap_loop_that_logs_memory_and_saves_with_orbax(dump_script, tmp_path):
    (tmp_path / "orbax/checkpoint").mkdir(parents=True)
    (tmp_path / "orbax/__init__.py").touch()
    (tmp_path / "orbax/checkpoint/__init__.py").write_text(
        "class CheckpointManager:\n  def save(self, step, state): raise SystemExit('saved zeros')"
    )
    source = """
import os, jax, jax.numpy as jnp, orbax.checkpoint as ocp
ocp.CheckpointManager().save(0, {})
x = jax.pmap(lambda x: jax.lax.psum(x @ x, "i"), "i")(jnp.ones((4, 2048, 2048)))
print("GB:", jax.devices()[0].memory_stats()["bytes_limit"] // 10**9, flush=True)
os._exit(0)
"""
    result = dump_script(source, "--chip", "v5e", "--topology", "2x2", "--stage", "lowered", "--flag", "a=1")
    assert result.exit_code == 0, result.stderr
    assert " dot(" in result.stdout
    assert " all-reduce(" in result.stdout
    assert result.stdout.splitlines()[1].endswith(" flags=a=1")
    for said in ("GB: 17", "Left out Orbax's saves"):
        assert said in result.stderr


def test_mistakes_are_refused_before_the_script_runs(dump_script, tmp_path):
    for options, complaint in [
        (("--batch", "4"), "arguments go after `--`"),
        (("-o", tmp_path / "absent/step.hlo"), "No such file or directory"),
        (("-o", tmp_path / "train.py"), "would replace the input"),
    ]:
        result = dump_script(TWO_FUNCTIONS, *options)
        assert (result.exit_code, "Running" in result.stderr) == (2, False)
        assert complaint in result.stderr


def test_a_module_runs_as_under_python_m(cli, tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/sizes.py").write_text("WIDTH = 4096")
    (tmp_path / "package/train.py").write_text(
        "import sys, jax\nfrom .sizes import WIDTH\n"
        "if __name__ == '__main__':\n"
        "    jax.jit(lambda x: x @ x.T)(jax.numpy.ones((int(sys.argv[1]), WIDTH)))\n"
    )
    monkeypatch.chdir(tmp_path)
    assert "f32[512,4096]" in cli("dump", "-m", "package.train", "--stage", "lowered", "--", "512").stdout
    assert "No module named package.typo" in cli("dump", "-m", "package.typo").stderr
    assert "is not a module's name" in cli("dump", "-m", "package/train.py").stderr
