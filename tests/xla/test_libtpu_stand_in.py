"""What needs libtpu, against a stand-in that replays the MLP sample. The tests marked `tpu` use the real one."""

import json
import lzma
import os
import re
import runpy
import shutil
import sys

import jax
import pytest

import hlotool
from hlotool.xla import environment

V5E = {"chip": "v5e", "topology": "2x2"}


@pytest.fixture
def requests(samples, tmp_path, monkeypatch):
    """Puts the stand-in in place. Calling this gives the compiles that it has been asked for."""
    path = tmp_path / "requests"
    path.touch()
    monkeypatch.setenv(
        "PYTHONPATH", str(samples.parent / "tests/fixtures/libtpu_stand_in"), prepend=os.pathsep
    )
    monkeypatch.setenv("STAND_IN_SAMPLE", str(samples / "dumps/mlp"))
    monkeypatch.setenv("STAND_IN_REQUESTS", str(path))
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(path))  # any file makes libtpu count as installed
    for name, value in environment._STAND_IN_HOST.items():  # so that they are unset afterwards
        monkeypatch.setenv(name, value)
    return lambda: [json.loads(line) for line in path.read_text().splitlines()]


def checked_in(samples, stage):
    return lzma.decompress((samples / f"dumps/mlp.{stage}.hlo.xz").read_bytes()).decode()


def make_build():
    """A nested function is pickled by value, so workers needn't import this file."""

    def build(mesh):
        rows = jax.NamedSharding(mesh, jax.P("data"))
        return lambda x: x + 1, [jax.ShapeDtypeStruct((64, 128), "float32", sharding=rows)], 64

    return build


def dump(**options):
    function, arguments, _ = make_build()(jax.sharding.AbstractMesh((4,), ("data",)))
    return hlotool.dump(function, *arguments, **options)


def test_the_compiled_stage_of_a_script(requests, samples, cli, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--from_the_shell=1")
    options = ["--chip", "v5e", "--topology", "2x2", "--collectives", "blocking", "--flag", "mine=7"]
    result = cli("dump", samples / "mlp.py", "--stage", "compiled", *options, "--", "full")
    text, flags, rest = re.split(r"( flags=\S+)", result.stdout, maxsplit=1)
    assert (text + rest).rstrip() == checked_in(samples, "compiled").rstrip()
    assert flags.startswith(" flags=from_the_shell=1,xla_tpu_enable_async_collective_fusion=false,")
    assert flags.endswith(",mine=7")
    (request,) = requests()
    assert (request["topology"], request["init_args"]) == ("v5e:2x2", "--from_the_shell=1")
    assert sorted(request["devices"]) == [0, 1, 2, 3]
    assert str(request["options"]["mine"]) == "7"
    assert request["options"]["xla_tpu_enable_async_collective_fusion"] is False


def test_the_tpus_partitioner_gets_the_flags_and_is_stopped_early(requests, samples):
    text = dump(partitioner="tpu", vmem_limit="32MiB", timeout=120, **V5E)
    _, comment, body = text.split("\n", 2)
    assert comment.endswith("mesh=4 vmem_limit=32768KiB partitioner=tpu")
    assert body == checked_in(samples, "partitioned").split("\n", 2)[2]
    (request,) = requests()
    assert request["options"]["xla_tpu_scoped_vmem_limit_kib"] == 32768
    assert request["devices"] == [0, 1, 3, 2]  # a ring around the square


def test_a_slice_that_libtpu_refuses(requests):
    with pytest.raises(hlotool.HloError, match="libtpu can't describe v5p 2x2x1"):
        dump(stage="compiled", chip="v5p", topology="2x2x1")


def test_a_plan_compiles_its_best(requests, samples):
    plan = hlotool.plan(make_build(), axes=["data"], partitioner="tpu", compile=1, jobs=1, **V5E)
    assert ["xla_dump_to" in request["options"] for request in requests()] == [True, False]
    assert plan.best.figures.stage == "compiled"
    twin = hlotool.estimate(hlotool.parse(checked_in(samples, "compiled")))
    assert plan.best.figures.step_seconds == twin.step_seconds


def test_a_plan_drops_what_the_compiler_cannot_fit(requests, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAILURE", "RESOURCE_EXHAUSTED: Ran out of memory. Used 17.2G of 15.75G hbm.")
    plan = hlotool.plan(make_build(), axes=["data"], compile=1, jobs=1, **V5E)
    assert [(entry.status, entry.reason) for entry in plan.dropped] == [
        ("too-large", "the TPU compiler ran out of HBM: it needs 17.2G of 15.75G")
    ]


@pytest.fixture
def regenerate(samples, tmp_path, monkeypatch):
    """Runs samples/regenerate.py in a copy whose dumps read "old". Gives its complaint and what changed."""
    copy = tmp_path / "samples"
    shutil.copytree(samples, copy, ignore=shutil.ignore_patterns("dumps"))
    (copy / "dumps").mkdir()
    for suffix in ("compiled.hlo.xz", "partitioned.hlo.xz", "small.hlo"):
        (copy / f"dumps/mlp.{suffix}").write_text("old")
    monkeypatch.setattr(sys, "argv", ["regenerate.py", "mlp"])
    monkeypatch.setenv("JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX", "")

    def run():
        complaint = ""
        try:
            runpy.run_path(str(copy / "regenerate.py"), run_name="__main__")
        except SystemExit as stop:
            complaint = stop.code
        files = {path.name: path.read_bytes() for path in (copy / "dumps").iterdir()}
        assert len(files) == 3
        return complaint, {name: data for name, data in files.items() if data != b"old"}

    return run


def test_without_libtpu_no_dump_is_touched(regenerate, monkeypatch):
    monkeypatch.setattr(environment, "has_libtpu", lambda: False)
    complaint, changed = regenerate()
    assert "needs libtpu" in complaint
    assert not changed


@pytest.mark.parametrize("failing", ["full compiled", "small partitioned", None])
def test_dumps_are_replaced_all_or_none(regenerate, monkeypatch, failing):
    def dump_script(script, args, *, stage, **_):
        if f"{args[0]} {stage}" == failing:
            raise hlotool.HloError("XLA crashed")
        return f"{args[0]} {stage}"

    monkeypatch.setattr(environment, "has_libtpu", lambda: True)
    monkeypatch.setattr(hlotool, "dump_script", dump_script)
    complaint, changed = regenerate()
    if failing:
        assert (complaint, changed) == ("error: XLA crashed", {})
    else:
        assert lzma.decompress(changed["mlp.compiled.hlo.xz"]) == b"full compiled"
        assert lzma.decompress(changed["mlp.partitioned.hlo.xz"]) == b"full partitioned"
        assert changed["mlp.small.hlo"] == b"small partitioned"
