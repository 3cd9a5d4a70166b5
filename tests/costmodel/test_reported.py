"""Programs from public bug reports, each with a measured time or an answer from arithmetic."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "data/faults/reported"
CASES = json.loads((FOLDER / "cases.json").read_text())


def cases_with(key):
    found = [case for case in CASES if key in case]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["file"].removesuffix(".hlo"))


@pytest.fixture
def report(cli, case):
    return lambda file: json.loads(cli("analyze", FOLDER / file, "--format", "json", *case["options"]).stdout)


@cases_with("seconds")
def test_the_time_is_in_its_range(case, report):
    low, high = case["seconds"]
    assert low <= report(case["file"])["step_seconds"] <= high


@cases_with("peak_bytes")
def test_the_peak_is_in_its_range(case, report):
    low, high = case["peak_bytes"]
    assert low <= report(case["file"])["peak_hbm_bytes"] <= high


@cases_with("slower_than")
def test_the_slower_of_a_pair_is_slower(case, report):
    assert report(case["file"])["step_seconds"] > report(case["slower_than"])["step_seconds"]


@cases_with("no_unmodelled")
def test_every_op_has_a_rule(case, report):
    assert report(case["file"])["unmodelled"] == []
