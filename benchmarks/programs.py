"""Sets the estimate of each measured program beside its measurement, and sums up by family.

The summary leaves out grade C, whose measurements are rough.
"""

import argparse
import csv
import re
import shlex
import statistics
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import click

import hlotool
from hlotool.cli.options import model_options
from hlotool.costmodel import routines
from hlotool.costmodel.estimate import Estimate
from hlotool.machine.chip import load_chip

# The cases that set a constant, each with what the constant would be from the other evidence alone.
LEFT_OUT = {
    "embedding_gather_v5e": {"gather_row_seconds": 3.5e-9},  # v5p's
    "sj_gather_reduce": {"gather_piece_seconds": 2.4e-9},  # 7x's
    "js_all_reduce_256mib_v5e": {"tensorcore_link_efficiency": 0.62},  # 7x's
    "sj_topk": {"_LANE_WAIT_CYCLES": 56},  # a sort in the v5p profile
    "topk_vocab_v6e": {"_COMPARE_CYCLES": 4},  # the compiler's code
    "sj_topk_grouped": {"scatter_row_seconds": 8.6e-9, "_PICK_CYCLES": 19.6},  # 7x's, and a reported gather
    "fft2_7x": {"_SPLIT_CYCLES": 0},  # there is none
}


class Outcome(NamedTuple):
    case: dict
    estimate: Estimate

    @property
    def measured(self):
        return float(self.case["measured_seconds"])

    @property
    def ratio(self):
        return self.estimate.step_seconds / self.measured

    @property
    def is_in_range(self):
        low, high = self.estimate.step_seconds_range
        return low <= self.measured <= high

    @property
    def width(self):
        low, high = self.estimate.step_seconds_range
        return high / low


@click.command()
@model_options
def _keywords(**options):
    return options


def read_cases(shared, only=""):
    with (shared / "data/programs/cases.csv").open(newline="") as file:
        return [case for case in csv.DictReader(file) if re.search(only, f"{case['family']}/{case['name']}")]


def run(shared, case, left_out=False):
    options = _keywords(
        ["--topology", case["topology"], *shlex.split(case["options"])], standalone_mode=False
    )
    others = LEFT_OUT.get(case["name"], {}) if left_out else {}
    in_code = {name: value for name, value in others.items() if hasattr(routines, name)}
    chip = replace(load_chip(case["chip"]), **{name: others[name] for name in others.keys() - in_code})
    module = hlotool.load(shared / "data/programs" / case["file"])
    with mock.patch.dict(vars(routines), in_code):
        return Outcome(case, hlotool.estimate(module, **options | {"chip": chip}))


def _case_row(outcome):
    case = outcome.case
    return (
        f"{case['name']:34} {case['family']:17} {case['grade']:5} "
        f"{outcome.estimate.step_seconds * 1e6:12,.1f} {outcome.measured * 1e6:12,.1f} "
        f"{outcome.ratio - 1:+7.0%} {outcome.width:6.2f}  " + ("in" if outcome.is_in_range else "OUT")
    )


def _op_rows(estimate, count):
    for op in sorted(estimate.ops, key=lambda op: -op.step_seconds)[:count]:
        inner = [i for callee in op.instruction.callees for i in callee.instructions]
        held = dict.fromkeys(i.opcode for i in inner if i.opcode not in ("parameter", "constant"))
        what = f"{op.instruction.opcode} {op.instruction.shape!s:.50} {' '.join(held):.90}"
        yield f"    {op.step_seconds * 1e6:12,.1f} us {op.runs:4} x {op.resource:4} {what}"


def _summary_row(label, outcomes):
    errors = [abs(outcome.ratio - 1) for outcome in outcomes]
    far = sum(not 0.5 <= outcome.ratio <= 2 for outcome in outcomes)
    return (
        f"{label:17} {len(outcomes):5} {statistics.median(errors):7.1%} {max(errors):7.0%} {far:8} "
        f"{sum(outcome.is_in_range for outcome in outcomes):9} "
        f"{statistics.median(outcome.width for outcome in outcomes):6.2f}"
    )


def print_cases(outcomes, ops=0):
    """Returns them, as a list."""
    print(f"{'case':34} {'family':17} grade estimate, us measured, us   error  width  range")
    printed = []
    for outcome in outcomes:
        print(_case_row(outcome), *_op_rows(outcome.estimate, ops), sep="\n", flush=True)
        printed.append(outcome)
    return printed


def print_summary(outcomes):
    graded, families = [outcome for outcome in outcomes if outcome.case["grade"] != "C"], {}
    for outcome in graded:
        families.setdefault(outcome.case["family"], []).append(outcome)
    if graded:
        print(f"\n{'grades A and B':17} cases  median   worst  over 2x  in range  width")
        print(*(_summary_row(*family) for family in (families | {"all": graded}).items()), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose FAMILY/NAME has this")
    parser.add_argument("--ops", type=int, default=0, metavar="N", help="list each case's N longest ops")
    parser.add_argument("--left-out", action="store_true", help="time no case with a constant that it set")
    arguments = parser.parse_args()
    if not (arguments.shared / "data/programs/cases.csv").is_file():
        parser.error(f"{arguments.shared} has no data/programs/cases.csv")
    if not (cases := read_cases(arguments.shared, arguments.only)):
        parser.error(f"no case matches {arguments.only}")

    print_summary(
        print_cases((run(arguments.shared, case, arguments.left_out) for case in cases), arguments.ops)
    )


if __name__ == "__main__":
    main()
