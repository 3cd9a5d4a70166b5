"""Follows docs/tutorial.md as a reader would: saves each file, runs each command, and reads its output."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAMS = {
    "python": [sys.executable],
    "hlotool": [sys.executable, "-m", "hlotool"],
    "pytest": [sys.executable, "-m", "pytest"],
}


def run(command, expected, folder):
    program, *arguments = shlex.split(command)
    # The plugin is named here for when hlotool is on the path but not installed.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_PLUGINS": "hlotool.pytest_plugin"}
    del environment["JAX_NUM_CPU_DEVICES"]
    done = subprocess.run(
        [*PROGRAMS.get(program, [program]), *arguments],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"$ {command}\n{done.stdout}"
    for line in expected:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", done.stdout, re.MULTILINE), f"$ {command}\n{done.stdout}"


def test_every_block(tmp_path):
    blocks = re.findall(r"^```(.*)\n((?:.*\n)*?)```$", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)
    assert len(blocks) > 10
    for kind, text in blocks:
        if file := re.fullmatch(r'python title="(.+)"', kind):
            (tmp_path / file[1]).write_text(text)
            continue
        assert kind == "console", "a block that is neither a file nor a command would go untested"
        for session in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            command, *expected = session.splitlines()
            run(command, expected, tmp_path)
