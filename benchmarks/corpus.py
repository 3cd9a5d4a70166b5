"""Parses and analyzes a corpus of HLO, and checks that XLA reads each printout as the same module."""

import argparse
import csv
import sys
from collections import Counter
from pathlib import Path

from jaxlib import _hlo

import hlotool


def as_xla_reads(text):
    return _hlo.hlo_module_from_text(text).to_string()


def outcome(path, xla_parses):
    try:
        module = hlotool.load(path)
    except hlotool.HloError as error:
        print(f"{path.name}: line {error.line}: {error.message}")
        return "FAILED: refused" if xla_parses or error.line is None else "refused, with line and cause"
    if xla_parses and as_xla_reads(str(module)) != as_xla_reads(path.read_text()):
        print(f"{path.name}: XLA reads another module")
        return "FAILED: printed differently"
    try:
        hlotool.estimate(module).to_dict()
    except hlotool.HloError as error:
        print(f"{path.name}: {error.message}")
        return "parsed, but refused by analyze"
    return "parsed and analyzed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/corpus")
    corpus = parser.parse_args().shared / "data/corpus"
    with (corpus / "SOURCES.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    counts = Counter(
        (row["xla_parses"], outcome(corpus / row["file"], row["xla_parses"] == "yes")) for row in rows
    )
    print("\n| XLA parses it | hlotool | files |\n|---|---|---|")
    for (xla_parses, result), count in sorted(counts.items(), reverse=True):
        print(f"| {xla_parses} | {result} | {count} |")
    sys.exit(any(result.startswith("FAILED") for _, result in counts))
