"""Shows that a refactoring changes nothing: record the outputs before it, and compare them after.

    python benchmarks/replay.py before [--shared DATA] [--only PATTERN]
    python benchmarks/replay.py after --against before [--shared DATA] [--only PATTERN]

It only calls the command line, so it records any release that is on the path.
"""

import argparse
import csv
import json
import re
import shlex
import sys
from pathlib import Path

from click.testing import CliRunner

from hlotool.cli import main

SAMPLES = Path(__file__).resolve().parent.parent / "samples"


def machine(case):
    return ["--chip", case["chip"], "--topology", case["topology"], "--slices", case.get("slices", 1)]


def sample_commands():
    for name, case in json.loads((SAMPLES / "manifest.json").read_text())["samples"].items():
        for stage in ("partitioned", "compiled"):
            yield (
                f"sample.{name}.{stage}",
                ["analyze", SAMPLES / f"dumps/{name}.{stage}.hlo.xz", *machine(case)],
            )
        yield f"opt.{name}", ["opt", SAMPLES / f"dumps/{name}.partitioned.hlo.xz", *machine(case)]


def shared_commands(data):
    for path in sorted(data.glob("steps/*/case.json")):
        case = json.loads(path.read_text())
        yield f"step.{path.parent.name}", ["analyze", path.with_name("module.hlo.xz"), *machine(case)]
    with (data / "programs/cases.csv").open(newline="") as file:
        for case in csv.DictReader(file):
            options = [*machine(case), *shlex.split(case["options"])]
            yield f"program.{case['name']}", ["analyze", data / "programs" / case["file"], *options]
    for case in json.loads((data / "recipes/cases.json").read_text()):
        yield f"recipe.{case['name']}", ["analyze", data / f"recipes/{case['name']}.hlo.xz", *case["options"]]


def output(command):
    as_json = ["--format", "json"] if command[0] == "analyze" else []
    result = CliRunner().invoke(main, [str(word) for word in [*command, *as_json]], catch_exceptions=False)
    return (result.stdout if result.exit_code == 0 else result.stderr).replace(str(SAMPLES), "samples")


def difference(before, after):
    if not (before.startswith("{") and after.startswith("{")):
        return f"{len(before.splitlines())} lines became {len(after.splitlines())}"
    old, new = json.loads(before), json.loads(after)
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    ratios = [f"{key} x{new[key] / old[key]:.4f}" for key in ("step_seconds", "peak_hbm_bytes") if old[key]]
    return f"{', '.join(ratios)}; differs in {', '.join(keys)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the outputs go")
    parser.add_argument("--against", type=Path, help="an earlier recording")
    parser.add_argument("--shared", type=Path, help="the folder that holds data/steps and the like")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    commands = [*sample_commands(), *(shared_commands(args.shared / "data") if args.shared else ())]
    chosen = {name: command for name, command in commands if re.search(args.only, name)}
    changed = 0
    for name, command in chosen.items():
        text = output(command)
        (args.folder / name).write_text(text)
        if args.against and (before := (args.against / name).read_text()) != text:
            changed += 1
            print(f"{name}: {difference(before, text)}", flush=True)
    print(f"{len(chosen)} outputs" + (f", {changed} changed" if args.against else ""))
    sys.exit(bool(changed))
