"""`compare` and `compare --fit` on real profiles: how much is predicted, and what fitting gains."""

import argparse
import csv
import json
import tempfile
import tomllib
from dataclasses import replace
from pathlib import Path

import hlotool
from hlotool.machine.chip import CHIP_FOLDER, load_chip
from hlotool.machine.fitting import BOUNDS

STATS = ("hlo_category", "model_flops", "raw_bytes_accessed", "long_name")
# Profiles of whole steps, with the module where there is one.
CASES = {
    "7x_tp2_qwen2_bf16_prefill": None,
    "7x_tp2_qwen3_quantized_a_prefill": None,
    "v5p_4chip_maxtext_train_step": "rebuilt.hlo",
}


def trace_of(folder, path):
    """The table of a profile's ops, as the trace that it came from."""
    place = {"pid": 0, "tid": 0}
    records = [
        {"ph": "M", **place, "name": "process_name", "args": {"name": "/device:TPU:0"}},
        {"ph": "M", **place, "name": "thread_name", "args": {"name": "XLA Ops"}},
    ]
    with (folder / "measured.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            event = {"name": row["instruction"], "dur": row["median_us"], "args": {s: row[s] for s in STATS}}
            records += [{"ph": "X", **place, **event}] * round(float(row["occurrences_per_run"]))
    path.write_text(json.dumps(records))
    return path


def whole_part(folder, name):
    """A module that was rebuilt from a profile, less the fusions that couldn't be."""
    module = hlotool.load(folder / name)
    broken = {name for name, _ in json.loads((folder / "case.json").read_text())["rebuild_problems"]}
    for instruction in list(module.entry):
        if instruction.name in broken:
            module.entry.replace(instruction, hlotool.Builder(module.entry).parameter(instruction.shape))
    module.is_scheduled = True
    return module


def unmeasured(name):
    """The chip with the constants that one gets when nothing has measured it."""
    common = tomllib.loads((CHIP_FOLDER / "common.toml").read_text())
    names = [name for name in BOUNDS if name in common and not name.endswith("_bandwidth")]
    return replace(load_chip(name), **{name: common[name]["value"] for name in names})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/")
    profiles = parser.parse_args().shared / "data/profiles"
    with tempfile.TemporaryDirectory() as scratch:
        for name, module in CASES.items():
            folder, fitted = profiles / name, Path(scratch, f"{name}.toml")
            arguments = (
                trace_of(folder, Path(scratch, f"{name}.trace.json")),
                module and whole_part(folder, module),
            )
            chip = name.partition("_")[0]
            plain = hlotool.compare(*arguments, chip=chip)
            print(f"{name}: error {plain.time_weighted_error:.1%} over {plain.covered_share:.0%} of the time")
            for label, start in (("as shipped", chip), ("as if unmeasured", unmeasured(chip))):
                fit = hlotool.compare(*arguments, chip=start, fit=fitted).calibration
                errors = f"{fit.error_before:.1%} -> {fit.error_after:.1%}"
                print(f"  {label}, {fit.kinds_of_op} kinds left out: {errors} {fit.constants}")


if __name__ == "__main__":
    main()
