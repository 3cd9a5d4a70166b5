import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

import hlotool
from hlotool.passes.decompose import DecomposeCollectives
from hlotool.tools.jit.planning import Planner
from hlotool.xla.jit import cache
from hlotool.xla.jit.step import Step

SCRIPT = """
import os, jax, jax.numpy as jnp, hlotool
from hlotool.passes.decompose import DecomposeCollectives
from hlotool.xla import worker

if os.environ["WARM"]:
    worker.Worker = DecomposeCollectives.run = None

def mine(module):
    for tanh in module.find("tanh"):
        tanh.opcode = os.environ["OPCODE"]

mesh = jax.sharding.Mesh(jax.devices()[:4], ("a",))
rows, columns = (jax.NamedSharding(mesh, jax.P(*spec)) for spec in [("a",), (None, "a")])
step = hlotool.jit(
    lambda x, w: jnp.tanh(x @ w),
    ["decompose-collectives", mine],
    force=True,
    chip="v6e",
    in_shardings=(rows, columns),
    out_shardings=columns,
)
x = jnp.ones((8, 8))
print(step(x, x)[0, 0], "collective_permute" in step.lower(x, x).as_text())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOTOOL_JIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_neither_partitions_nor_searches_yet_sees_a_changed_pass(folder):
    def run(**environment):
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, env=os.environ | environment, text=True).strip()

    assert run(WARM="", OPCODE="negate") == "-8.0 True"
    assert run(WARM="yes", OPCODE="abs") == "8.0 True"


@pytest.fixture
def planned(folder, samples, monkeypatch):
    """A plan, and whether the built-in pass had to run for it."""
    sample, runs = hlotool.load(samples / "dumps/ffn_sequence_parallel.partitioned.hlo.xz"), []
    run = DecomposeCollectives.run
    monkeypatch.setattr(DecomposeCollectives, "run", lambda *args: runs.append(run(*args)))

    def planned(*pipeline, force=False, flags=None, **options):
        runs.clear()
        options = {"chip": "v5p", "collectives": "as-compiled", **options}
        planner = Planner([*pipeline] or [DecomposeCollectives()], False, force, None, options, True)
        return planner.plan(Step(sample.copy, 4, flags=flags or {})), bool(runs)

    return planned


def test_a_hit_gives_what_no_cache_gives(planned, monkeypatch):
    planned()
    hit, ran = planned()
    monkeypatch.setenv("HLOTOOL_JIT_CACHE", "off")
    fresh, ran_without = planned()
    assert (ran, ran_without) == (False, True)
    assert hit.module.find("collective-permute")
    assert (str(hit.module), hit.flags) == (str(fresh.module), fresh.flags)
    assert (hit.report.passes, hit.report.seconds) == (fresh.report.passes, fresh.report.seconds)


def test_whatever_could_change_the_result_misses(planned, tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class Mine(DecomposeCollectives):
        name = DecomposeCollectives.name

    @dataclass(frozen=True)
    class Renaming(hlotool.Pass):
        def run(self, module, context):
            module.entry.root.name = new_name

    planned()
    assert planned(DecomposeCollectives(direction="one"))[1]
    assert planned(force=True)[1]
    assert planned(vmem_limit="48MiB")[1]
    assert planned(flags={"xla_enable_async_all_gather": "true"})[1]
    assert planned(group_imbalance=2.0)[1]
    assert [planned(Mine())[1] for _ in range(2)] == [True, True]
    ran = []
    for new_name in ("first", "first", "second"):  # noqa: B007
        ran.append(planned(Renaming(), DecomposeCollectives())[1])
    assert ran == [True, False, True]
    chip = tmp_path / "mine.toml"
    for efficiency in (0.5, 0.6):
        chip.write_text(f'format = 1\nname = "mine"\nbase = "v5p"\nhbm_efficiency = {efficiency}\n')
        assert planned(chip=chip)[1]
    assert not planned()[1]
    monkeypatch.setattr("jaxlib.__version__", "another")
    monkeypatch.setattr(cache, "_code", cache._code.__wrapped__)
    assert planned()[1]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-3], lambda data: bytes(32) + data[32:], lambda data: data[:40] * 2],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    cache.remembered(lambda: b"first value", "key")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.remembered(lambda: b"second", "key") == b"second"
    assert cache.remembered(lambda: b"third", "key") == b"second"


def test_a_write_that_fails_leaves_nothing(folder, monkeypatch):
    folder.write_text("a file where the folder should be")
    assert cache.remembered(lambda: b"value", "key") == b"value"
    folder.unlink()

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.replace", full)
    assert cache.remembered(lambda: b"value", "key") == b"value"
    assert list(folder.iterdir()) == []


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    values = {key: os.urandom(1000) for key in "abc"}
    for key in "ab":
        cache.remembered(lambda key=key: values[key], key)
    (folder / "notes.txt").write_bytes(bytes(5000))
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    for key in "ac":
        cache.remembered(lambda key=key: values[key], key)
    assert [cache.remembered(bytes, key) for key in "acb"] == [values["a"], values["c"], b""]
    assert (folder / "notes.txt").exists()


def test_where_it_is_and_how_it_is_turned_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HLOTOOL_JIT_CACHE", "off")
    cache.remembered(bytes, "key")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.delenv("HLOTOOL_JIT_CACHE")
    cache.remembered(bytes, "key")
    assert len(list((tmp_path / "hlotool/jit").iterdir())) == 1
