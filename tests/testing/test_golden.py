import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import hlotool
from hlotool.hlo import parse, verify
from hlotool.testing.canonical import canonical_text
from hlotool.testing.golden import golden_difference, write_golden

HEADER = "// hlotool golden file, format 1\n"
ROOT = Path(__file__).parents[2]

BASE = """HloModule one, num_partitions=2
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY e {
  x = f32[4,4] parameter(0)
  y = f32[4,4] parameter(1)
  t = f32[4,4] tanh(x)
  n = f32[4,4] negate(y)
  d = f32[4,4] subtract(t, n)
  ROOT r = f32[4,4] all-reduce(d), channel_id=1, replica_groups={{0,1}}, to_apply=sum
}"""
RESPELT = """HloModule two, num_partitions=2
%region_7 (p: f32[], q: f32[]) -> f32[] {
  %q = f32[] parameter(1)
  %p = f32[] parameter(0)
  ROOT %add.3 = f32[] add(%p, %q), metadata={op_name="sum"}
}
ENTRY %main.9 {
  %w = f32[4,4]{1,0} parameter(1)
  %neg = f32[4,4]{1,0} negate(%w)
  %v = f32[4,4]{1,0} parameter(0)
  %th = f32[4,4]{1,0} tanh(%v), metadata={source_file="a.py" source_line=3}
  %sub = f32[4,4]{1,0} subtract(%th, %neg)
  ROOT %ar = f32[4,4]{1,0} all-reduce(%sub), to_apply=%region_7, replica_groups=[1,2]<=[2], channel_id=88
}"""


def text(hlo):
    return canonical_text(parse(hlo))


def test_names_ids_metadata_and_spelling_are_ignored():
    assert text(BASE) == text(RESPELT)


def test_order_counts_only_in_a_scheduled_module():
    base, respelt = (hlo.replace("num_part", "is_scheduled=true, num_part") for hlo in (BASE, RESPELT))
    assert text(base) != text(respelt)


@pytest.mark.parametrize(
    "change",
    [
        ("subtract(t, n)", "subtract(n, t)"),
        ("tanh(x)", "tanh(y)"),
        ("{{0,1}}", "{{1,0}}"),
        ("add(a, b)", "maximum(a, b)"),
        ("t = f32[4,4]", "t = f32[4,4]{0,1}"),
        ("negate(y)", "negate(y), control-predecessors={t}"),
        ("  d =", "  unused = f32[4,4] sine(x)\n  d ="),
    ],
)
def test_a_real_change_is_seen(tmp_path, change):
    write_golden(parse(BASE), tmp_path / "g.hlo")
    assert golden_difference(parse(BASE.replace(*change)), tmp_path / "g.hlo")


def test_the_canonical_form_is_valid_and_stable(samples):
    for path in sorted(samples.glob("dumps/*.small.hlo")):
        once = text(path.read_text())
        verify(parse(once))
        assert text(once) == once, path.name


def test_one_new_instruction_is_a_small_diff(tmp_path):
    def chain(first):
        lines = [f"v{n + 1} = f32[4] {'tanh' if n % 2 else 'sine'}(v{n})" for n in range(40)]
        return parse("\n".join(["HloModule m\nENTRY e {\nx = f32[4] parameter(0)", *first, *lines, "}"]))

    write_golden(chain(["v0 = f32[4] abs(x)"]), tmp_path / "g.hlo")
    diff = golden_difference(chain(["w = f32[4] tanh(x)", "v0 = f32[4] abs(w)"]), tmp_path / "g.hlo")
    assert [line for line in diff.splitlines()[2:] if line[0] in "+-"] == [
        "-  %abs.1 = f32[4] abs(%parameter.1)",
        "+  %new.tanh.1 = f32[4] tanh(%parameter.1)",
        "+  %abs.1 = f32[4] abs(%new.tanh.1)",
    ]


def run_pytest(project, *args):
    """As a user's project, which gets the plugin from its entry point or else from `-p`."""
    command = [sys.executable, "-m", "pytest", "-p", "hlotool.pytest_plugin", "-q", *args]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, timeout=120)


def test_in_another_project(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from pathlib import Path\ndef test_step(hlo_golden):\n    hlo_golden(Path('step.hlo'))\n"
    )
    (tmp_path / "step.hlo").write_text(BASE)
    golden = tmp_path / "golden/test_mine/test_step.hlo"

    missing = run_pytest(tmp_path)
    assert (missing.returncode, golden.exists()) == (1, False)
    assert "--update-hlo-golden" in missing.stdout

    written = run_pytest(tmp_path, "--update-hlo-golden")
    assert (written.returncode, golden.read_text()) == (0, HEADER + text(BASE))
    assert f"wrote {golden}" in written.stdout

    (tmp_path / "step.hlo").write_text(RESPELT.replace("tanh(", "sine("))
    changed = run_pytest(tmp_path)
    assert (changed.returncode, golden.read_text()) == (1, HEADER + text(BASE))
    assert "-  %tanh.1 = f32[4,4] tanh(%parameter.1)" in changed.stdout


def test_the_fixture_takes_a_path(hlo_golden, tmp_path):
    (tmp_path / "mine.hlo").write_text(BASE)
    hlo_golden(RESPELT, tmp_path / "mine.hlo")
    assert (tmp_path / "mine.hlo").read_text() == BASE


def test_loading_the_plugin_loads_nothing_else():
    (plugin,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    code = (
        f"import sys, pytest; old = set(sys.modules); import {plugin}; print(*sorted(set(sys.modules) - old))"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    others = [name for name in loaded.stdout.split() if name.split(".")[0] not in sys.stdlib_module_names]
    assert others == ["hlotool", "hlotool.pytest_plugin"]


def test_a_golden_file_carries_its_format(tmp_path):
    module, path = hlotool.parse("a = f32[] parameter(0)"), tmp_path / "a.hlo"
    write_golden(module, path)
    assert path.read_text().startswith(HEADER)
    assert golden_difference(hlotool.load(path), path) is None
    path.write_text(path.read_text().replace("format 1", "format 2"))
    with pytest.raises(hlotool.HloError, match="has format 2"):
        golden_difference(module, path)
