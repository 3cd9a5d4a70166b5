import pytest

from hlotool import HloError
from hlotool.tools.plan.journal import Journal, Record
from hlotool.tools.plan.results import Figures, Trial

FIGURES = Figures(
    stage="partitioned",
    step_seconds=0.1,
    step_seconds_range=(0.05, 0.2),
    peak_hbm_bytes=3,
    matmul_flops=4,
    breakdown={"mxu": 0.1},
    waits={},
    assumptions=("A guess.",),
)


def record(key):
    return Record(key, Trial(status="timed", tokens=8, figures=FIGURES), "code", {"$A": "0"}, "digest")


def test_a_file_cut_anywhere_in_its_last_line_keeps_the_rest_and_takes_more(tmp_path):
    path = tmp_path / "search"
    Journal(path).add(record("a"))
    kept = path.stat().st_size
    Journal(path).add(record("b"))
    whole = path.read_bytes()
    for size in range(kept, len(whole), 97):
        path.write_bytes(whole[:size])
        Journal(path).add(record("c"))
        assert [Journal(path).find(key) for key in "abc"] == [[record("a")], [], [record("c")]]


def test_fresh_disregards_but_keeps(tmp_path):
    Journal(tmp_path / "search").add(record("a"))
    assert not Journal(tmp_path / "search", fresh=True).find("a")
    assert Journal(tmp_path / "search").find("a")


@pytest.mark.parametrize(
    ("text", "message"),
    [("import jax\n", "not a saved search"), ('{"format": "hlotool-plan", "version": 2}', "in format 2")],
)
def test_another_file_is_refused_and_left_alone(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(HloError, match=message):
        Journal(tmp_path / "file", fresh=True)
    assert (tmp_path / "file").read_text() == text


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(HloError, match="can't save the search"):
        Journal(tmp_path)
