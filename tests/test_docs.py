"""The docs agree with the package."""

import dataclasses
import re
from pathlib import Path

import pytest

import hlotool
from hlotool.machine.chip import Chip, load_chip

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "samples/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/hlo.md", "docs/library.md"])
def test_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    (example,) = blocks(page, "python")
    exec(example, {})


def test_the_example_chip_file_loads(tmp_path):
    (tmp_path / "chip.toml").write_text(*blocks("docs/chips.md", "toml"))
    assert load_chip(tmp_path / "chip.toml").hbm_bandwidth == 2400e9


def test_every_field_of_a_chip_is_described():
    text = (ROOT / "docs/chips.md").read_text()
    assert [field.name for field in dataclasses.fields(Chip) if f"`{field.name}`" not in text] == []


def test_the_stable_names_are_exactly_those_exported():
    table = (ROOT / "docs/library.md").read_text().split("## Stable names")[1].split("Also stable")[0]
    listed = [
        name for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", row)
    ]
    assert sorted(listed) == hlotool.__all__
    assert all(getattr(hlotool, name).__name__ == name for name in listed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
