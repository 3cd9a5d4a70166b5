import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hlotool
from tests.released import surface

pytest_plugins = ["pytester"]


def step(rows):
    """Its time, but for a fixed microsecond or so, and its memory are in proportion to `rows`."""
    shape = f"f32[{rows * 1024},8192]"
    return f"HloModule m, is_scheduled=true\nENTRY e {{\np = {shape} parameter(0)\nn = {shape} negate(p)\n}}"


@pytest.fixture
def store(cli, tmp_path, monkeypatch):
    """Stores a report of 100 rows, as a model would have that took them to be ten times as slow."""
    monkeypatch.chdir(tmp_path)

    def run(form, *flags, text=None):
        Path("old.hlo").write_text(text or step(100))
        Path("reports").mkdir()
        cli("analyze", "old.hlo", "--chip", "v6e", *flags, "--format", form, "-o", "reports/base.json")
        report = json.loads(Path("reports/base.json").read_text())
        Path("reports/base.json").write_text(
            json.dumps(report | {"step_seconds": 10 * report["step_seconds"]})
        )

    return run


def check(text, baseline="reports/base.json", **options):
    return hlotool.check_budget(hlotool.parse(text), baseline=baseline, **{"chip": "v6e"} | options)


@pytest.mark.parametrize("limit", ["max_slowdown", "max_memory_growth"])
@pytest.mark.parametrize(("form", "baseline"), [("json", "reports/base.json"), ("baseline", "reports/base.json"), ("json", "old.hlo")])  # fmt: skip
def test_the_stored_dump_is_estimated_again(store, form, baseline, limit):
    store(form)
    assert str(check(step(100), baseline, **{limit: 0})) == "within budget"
    assert check(step(104), baseline, **{limit: "5%"})
    assert "more than the baseline's" in check(step(106), baseline, **{limit: "5%"}).breaches[0]


def test_the_dump_is_found_from_elsewhere_and_beside_the_report(store, monkeypatch):
    store("json")
    monkeypatch.chdir("reports")
    assert not check(step(106), "base.json", max_slowdown="5%")
    shutil.move("../old.hlo", "old.hlo")
    assert not check(step(106), "base.json", max_slowdown="5%")


@pytest.mark.parametrize(
    "spoil", [Path.unlink, lambda path: path.write_text(step(2000))], ids=["gone", "changed"]
)
@pytest.mark.parametrize("form", ["json", "baseline"])
def test_without_its_dump_only_a_plain_report_falls_back_on_its_figures(store, form, spoil):
    store(form)
    spoil(Path("old.hlo"))
    result = check(step(900), max_slowdown="5%")
    assert (bool(result), "gone or has changed" in str(result)) == (form == "json",) * 2
    assert not check(step(2000), max_slowdown="5%")


def test_a_report_of_the_first_release_is_taken_by_its_figures():
    report = Path(surface.__file__).parent / "0.1.0/analyze.json"
    stored = json.loads(report.read_text())["step_seconds"]
    module = hlotool.load(surface.STEP)
    for seconds, passes in ((0, True), (2 * stored, False)):
        costs = {"opaque": seconds}
        result = hlotool.check_budget(module, baseline=report, max_slowdown="50%", custom_calls=costs)
        assert (bool(result), "names no dump" in result.warnings[0]) == (passes, True)


def test_each_side_has_its_own_options(store):
    text = 'c = f32[8] custom-call(), custom_call_target="mine"'
    store("json", "--custom-call", "mine=1ms", text=text)
    assert str(check(text, max_slowdown=0, custom_calls={"mine": np.float64(1e-3)})) == "within budget"
    slower = check(text, max_slowdown="5%", custom_calls={"mine": 2e-3}, vmem_limit="64MiB")
    assert "100% more" in slower.breaches[0]
    assert "differs in custom_calls, vmem_limit_bytes" in slower.warnings[0]
    assert "leave out" in check(text, max_slowdown="5%").breaches[0]


def test_another_chip_is_refused(store):
    store("json")
    with pytest.raises(hlotool.HloError, match=r"is for v6e 1x1 .* this step is for 7x"):
        check(step(100), chip=None, max_slowdown="5%")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda report: {"schema": 1, "delta_seconds": 0},
        lambda report: report | {"schema": 2},
        lambda report: report | {"step_seconds": float("nan")},
        lambda report: report | {"input": {"hlo_xz": "AAAA", "options": {}}},
        lambda report: report | {"input": report["input"] | {"options": {"colour": 1}}},
        lambda report: report | {"input": 3},
    ],
)
def test_a_damaged_report_is_refused(store, spoil):
    store("baseline")
    Path("bad.json").write_text(json.dumps(spoil(json.loads(Path("reports/base.json").read_text()))))
    with pytest.raises(hlotool.HloError, match=r"bad\.json"):
        check(step(100), "bad.json", max_slowdown="5%")


def test_the_command_never_writes_over_its_baseline(cli, store):
    store("baseline")
    flags = ["analyze", "-", "--chip", "v6e", "--baseline", "reports/base.json", "--max-slowdown", "5%"]
    assert cli(*flags, "--format", "json", "-o", "reports/base.json", stdin=step(106)).exit_code == 2
    assert [cli(*flags, stdin=step(rows)).exit_code for rows in (104, 106)] == [0, 1]


def test_pytest_stores_a_baseline_when_asked(pytester):
    def run(rows, *flags):
        pytester.makepyfile(
            test_step=f"def test(hlo_budget): hlo_budget({step(rows)!r}, baseline='a/b.json', max_slowdown='5%')"
        )
        return pytester.runpytest("-p", "no:hlotool", "-p", "hlotool.pytest_plugin", *flags)

    run(100).stdout.fnmatch_lines(["*doesn't exist yet: run pytest --update-hlo-baseline*"])
    run(100, "--update-hlo-baseline").stdout.fnmatch_lines(["wrote *b.json", "*1 passed*"])
    run(104).assert_outcomes(passed=1)
    run(1060).assert_outcomes(failed=1)
