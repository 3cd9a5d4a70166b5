"""Whole searches. Each starts processes that import JAX, so a test checks several things."""

import json
import socket
from dataclasses import replace

import pytest

import hlotool
from hlotool.tools.plan import _check_options_were_used
from hlotool.tools.plan.lowering import StepTracer
from hlotool.tools.plan.timing import _drop_unused
from hlotool.tools.plan.workers import DaskCluster
from tests.tools.plan.test_ranking import trial

SCRIPT = """
import os, pathlib, time
import jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec as P
import sizes

AXES = ["rows", "columns"]
CHOICES = {"fate": ["fine"]}

def build(mesh, fate, dtype=jnp.bfloat16):
    with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
        calls.write(".")
    if fate == "refuse":
        raise ValueError("3 heads don't divide")
    if fate == "bug":
        {}["key"]
    if fate == "crash":
        os.abort()
    if fate == "hang":
        time.sleep(600)
    if fate == "wrong":
        return None
    rows = 1 << 24 if fate == "huge" else sizes.ROWS
    x = jnp.zeros((rows, 1024), dtype, device=NamedSharding(mesh, P("rows", "columns")))
    w = jax.ShapeDtypeStruct((1024, 2048), dtype, sharding=NamedSharding(mesh, P("columns")))
    return lambda x, w: jax.lax.with_sharding_constraint(x @ w, P("rows")), (x, w), rows

if __name__ == "__main__":
    raise SystemExit("training has started")
"""
MACHINE = {"chip": "v5e", "topology": "2x2", "jobs": 1}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "sizes.py").write_text("ROWS = 4096")
    (tmp_path / "model.py").write_text(SCRIPT)
    return tmp_path / "model.py"


def calls_since(script):
    calls = script.with_name("calls")
    count = len(calls.read_text()) if calls.exists() else 0
    calls.unlink(missing_ok=True)
    return count


def test_every_way_to_lose_is_survived_and_explained(script, monkeypatch, cli):
    trace = StepTracer.trace
    monkeypatch.setattr(
        StepTracer,
        "trace",
        lambda *args: trace(*args[:-1], 0.3 if args[1].choices["fate"] == "hang" else args[-1]),
    )
    options = ["--chip", "v5e", "--topology", "2x2", "-j1", "--axis", "rows=4"]
    fates = "fate=refuse,bug,wrong,hang,crash,huge,fine"
    result = cli("plan", script, *options, "--choice", fates, "--format", "json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["schema"]) == (0, 1)
    (best,) = report["ranked"]
    assert best["estimate"]["matmul_flops"] == 2 * 1024 * 1024 * 2048
    assert best["tokens_per_second"] == 4096 / best["estimate"]["step_seconds"]
    lost = {entry["choices"]["fate"]: (entry["status"], entry["reason"]) for entry in report["dropped"]}
    assert lost["refuse"] == ("refused", "3 heads don't divide")
    assert lost["bug"] == ("failed", "KeyError at line 16: 'key'")
    assert lost["wrong"][1].startswith("`build` returned something else")
    assert lost["hang"][0] == "timed-out"
    assert lost["crash"][1].startswith("crashed while building the step")
    assert lost["huge"] == ("too-large", "needs 24.0 GiB of HBM, and has 15.8 GiB")  # 8 in and 16 out
    assert "[7/7] rows=4 fate=fine" in result.stderr

    calls_since(script)
    result = cli("plan", script, *options, "--choice", "fate=refuse,huge,bug")
    assert calls_since(script) == 1  # only the failure is tried again
    assert result.exit_code == 1
    assert "No candidate can run" in result.stdout
    assert "rows=4 fate=refuse  3 heads don't divide" in result.stdout


def test_a_search_resumes_but_never_with_stale_results(script, tmp_path, cli):
    def search(**options):
        options = MACHINE | {"max_axes": 1, "save": tmp_path / "saved", "dumps": tmp_path / "hlo"} | options
        return hlotool.plan(script, **options)

    def interrupt(line):
        if line.startswith("[1/2]"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(log=interrupt)
    assert calls_since(script) == 1
    first = search()
    assert calls_since(script) == 1
    assert [str(entry.candidate) for entry in first.ranked] == ["rows=4 fate=fine", "columns=4 fate=fine"]
    assert "all-reduces on columns" in first.ranked[1].reason
    dump = hlotool.load(tmp_path / "hlo/rows=4-fate=fine.partitioned.hlo")
    assert hlotool.estimate(dump).step_seconds == first.best.figures.step_seconds

    (tmp_path / "sizes.py").write_text("ROWS = 2 * 4096")
    assert search(dumps=None).best.figures.matmul_flops == 2 * first.best.figures.matmul_flops
    assert calls_since(script) == 2


def test_a_function_runs_on_a_dask_cluster(script):
    distributed = pytest.importorskip("distributed")

    def build(mesh, dtype):
        import jax

        sharding = jax.NamedSharding(mesh, jax.P("rows"))
        return lambda x: x + 1, [jax.ShapeDtypeStruct((4096, 1024), dtype, sharding=sharding)], 4096

    local = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": None}
    quiet = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, **local, **quiet
    ) as cluster:
        address = cluster.scheduler_address
        plan = hlotool.plan(build, axes=["rows"], choices={"dtype": [bool]}, dask=address, **MACHINE)
        assert cluster.workers[0].state.executed_count == 1
    assert plan.best.candidate.choices == {"dtype": "bool"}
    assert plan.best.figures.peak_hbm_bytes == (1 + 4) << 20


def test_a_scheduler_that_is_not_there(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("hlotool.tools.plan.workers._CONNECT_SECONDS", 0.2)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with pytest.raises(hlotool.HloError, match="can't reach a Dask scheduler"):
            DaskCluster(f"tcp://127.0.0.1:{unanswered.getsockname()[1]}", print)


@pytest.mark.tpu
def test_the_best_is_compiled(script):
    plan = hlotool.plan(script, axes={"rows": [1, 2]}, partitioner="tpu", compile=1, **MACHINE)
    assert [entry.figures.stage for entry in plan.ranked] == ["compiled", "partitioned"]
    assert list(plan.best.figures.waits) == ["all-reduces on columns"]


def test_a_script_that_trains_when_loaded_cannot_overwrite_its_checkpoint(tmp_path, cli):
    (tmp_path / "weights.npy").write_text("precious")
    (tmp_path / "train.py").write_text(
        "import jax, numpy; AXES = ['a']; build = None\n"
        "weights = jax.jit(lambda: jax.numpy.ones((9999, 9999)))()\n"
        f"numpy.save({str(tmp_path / 'weights.npy')!r}, weights)\n"
    )
    result = cli("plan", tmp_path / "train.py", "--topology", "1x1x1", "--save", tmp_path / "saved")
    assert result.exit_code == 2
    assert "at line 3" in result.stderr
    assert (tmp_path / "weights.npy").read_text() == "precious"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "say which slice"),
        (["--topology", "2x2x1", "--axis", "tensor"], "write a name and its values"),
        (["--topology", "2x2x1", "--axis", "tensor=two"], "doesn't list mesh axes"),
        (["--topology", "2x2x1"], "can't read the script"),
    ],
)
def test_bad_usage(cli, tmp_path, args, message):
    result = cli("plan", tmp_path / "missing.py", *args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_kernels_cost_is_taken_where_the_kernel_is_and_refused_if_it_is_nowhere():
    module = hlotool.parse(
        'HloModule m\nENTRY e {\n x = f32[8] parameter(0)\n ROOT k = f32[8] custom-call(x), custom_call_target="a"\n}'
    )
    options = {"chip": "v5e", "custom_calls": {"a": 1e-3, "b": 1e-3}}
    unused = _drop_unused(module, options)
    assert (options["custom_calls"], list(unused)) == ({"a": 1e-3}, ["custom_calls b"])
    lacks, has = (
        replace(trial(1), figures=replace(trial(1).figures, unused_options=u)) for u in (unused, {})
    )
    _check_options_were_used([lacks, has])
    with pytest.raises(hlotool.HloError, match=r"\bb\b"):
        _check_options_were_used([lacks, lacks])
