import json

import pytest

from tests.fixtures.steps import training_step


@pytest.fixture
def dump(tmp_path):
    def write(name, **options):
        (tmp_path / name).write_text(training_step(**options))
        return tmp_path / name

    return write


def test_the_same_dump_twice_is_no_change(cli, dump):
    result = cli("diff", dump("a"), "-", stdin=training_step())
    assert result.exit_code == 0
    assert "No op changed (7 matched)" in result.stdout


def test_text_names_each_change_and_sums_up_the_rest(cli, dump):
    text = cli("diff", dump("a"), dump("b", dtype="bf16"), "--chip", "v6e", "--top", "2").stdout
    assert "backward all-reduce at model.py:21" in text
    assert "reads f32 -> bf16" in text
    assert "3 more" in text


def test_json_is_versioned_and_agrees_with_analyze(cli, dump):
    paths = dump("a"), dump("b", trips=9)
    report = json.loads(cli("diff", *paths, "--format", "json").stdout)
    before, after = (
        json.loads(cli("analyze", path, "--format", "json").stdout)["step_seconds"] for path in paths
    )
    assert report["schema"] == 1
    assert report["delta_seconds"] == after - before
    assert sum(change["delta_seconds"] for change in report["changes"]) == pytest.approx(after - before)
    assert sum(report["by_family"].values()) == pytest.approx(after - before)


def test_a_dump_cannot_drive_the_terminal(cli, dump):
    text = cli("diff", dump("a"), dump("b", dtype="bf16", file="[bold]\\033[2J.py"), "--top", "0").stdout
    assert "[bold]?[2J.py:20" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "message"), [(("-", "-"), "Only one"), (("-", "absent.hlo"), "absent.hlo")]
)
def test_bad_input_exits_with_2(cli, arguments, message):
    result = cli("diff", *arguments, stdin=training_step())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
