"""Pallas kernels against their measured device times: fits their constants, and checks whatif's blocks.

Each error is that of a fit which saw no row of the same shapes, on any chip or with any blocks.
"""

import argparse
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from calibration.fitting import table, write_constant
from kernels import advice
from kernels.rows import Row, module_of, read_rows

import hlotool
from hlotool.costmodel.kernels.timing import KernelTiming
from hlotool.machine.chip import load_chip
from hlotool.machine.fitting import best_within
from hlotool.machine.machine import Machine
from hlotool.tools.analyze.kernels import CountedKernel, counted_kernels

FOLDS = 4
FULL_GROUP = 20  # more rows than this of one family on one chip add no weight
WIDE = ("v6e", "7x")  # their cores are alike, with arrays of 256

# A field, the chip files that get its value, and what it could physically be.
CONSTANTS = [
    ("kernel_vector_efficiency", ("common",), 0.2, 1),
    ("kernel_lone_vector_efficiency", ("common",), 0.2, 1),
    ("kernel_step_seconds", ("common",), 30e-9, 500e-9),
    ("dma_seconds", ("common",), 0, 1e-6),
    ("dma_issue_cycles", ("common",), 0, 40),
    ("mxu_f32_cycles", ("common",), 0, 2),
    ("kernel_overlap_loss", ("common",), 0, 1),
    ("kernel_overlap_loss", WIDE, 0, 1),
    ("mxu_latency_cycles", ("common",), 0, 2000),
    ("mxu_latency_cycles", WIDE, 0, 2000),
    ("kernel_mxu_efficiency", ("common",), 0.6, 1),
    ("kernel_mxu_efficiency", ("v6e",), 0.6, 1),
    ("kernel_mxu_efficiency", ("7x",), 0.6, 1),
]


@dataclass(frozen=True, eq=False)
class Case:
    row: Row
    machine: Machine
    kernel: CountedKernel
    timing: KernelTiming
    other_seconds: float  # of XLA's ops around the kernel, which were timed with it


def case_of(row, cache):
    options = {"values": {"group_sizes": row.group_sizes}} if row.group_sizes else {}
    estimate = hlotool.estimate(module_of(row, cache), chip=row.chip, **options)
    (op,) = (op for op in estimate.ops if op.cost.is_kernel)
    kernel = counted_kernels(estimate.module, **options)[op.instruction]
    timing = KernelTiming(kernel.work, estimate.machine)
    return Case(row, estimate.machine, kernel, timing, estimate.step_seconds - op.step_seconds)


def chip_with(name, values):
    own = zip(CONSTANTS, values, strict=True)
    fields = {field: value for (field, files, *_), value in own if {name, "common"} & {*files}}
    return replace(load_chip(name), **fields)


def log_ratios(cases, values):
    chips = {name: chip_with(name, values) for name in {case.row.chip for case in cases}}
    return np.log([(c.timing.seconds(chips[c.row.chip]) + c.other_seconds) / c.row.seconds for c in cases])


def with_operands_in_hbm(cases):
    """A kernel that beats HBM's bandwidth was given operands in VMEM. The dump can't show which."""
    faster = {
        c.row.arrays for c in cases if c.kernel.work.hbm_bytes / c.machine.chip.hbm_bandwidth > c.row.seconds
    }
    return [case for case in cases if case.row.arrays not in faster]


def fit(cases):
    cases = with_operands_in_hbm(cases)
    groups = [(case.row.family, case.row.chip) for case in cases]
    sizes = Counter(groups)
    weights = np.sqrt([min(FULL_GROUP / sizes[group], 2) for group in groups])
    return best_within([each[2:] for each in CONSTANTS], lambda values: weights * log_ratios(cases, values))


def held_out(cases):
    """For each case, constants that were fitted without its shapes."""
    shapes = dict.fromkeys(case.row.arrays for case in sorted(cases, key=lambda c: c.row.family))
    fold = {arrays: number % FOLDS for number, arrays in enumerate(shapes)}
    fits = [fit([case for case in cases if fold[case.row.arrays] != left]) for left in range(FOLDS)]
    return {case: fits[fold[case.row.arrays]] for case in cases}


def errors_table(constants):
    ratios = defaultdict(list)
    for case, values in constants.items():
        (ratio,) = np.exp(log_ratios([case], values))
        for chip in ("", case.row.chip):
            ratios[case.row.family, chip].append(ratio)
        ratios["~all", ""].append(ratio)
    lines = [
        f"{family.lstrip('~')} | {chip or 'all'} | {len(found)} | {np.median(errors):.1%} "
        f"| {np.quantile(errors, 0.9):.0%} | {max(errors):.0%} | {statistics.median(found):.2f}"
        for (family, chip), found in sorted(ratios.items())
        if not chip or found != ratios[family, ""]
        for errors in [abs(np.array(found) - 1)]
    ]
    return table(["kernel", "chip", "rows", "median error", "9 in 10", "worst", "median ratio"], lines)


def write(cases, values):
    cases = with_operands_in_hbm(cases)
    for (field, files, *_), value in zip(CONSTANTS, values, strict=True):
        others = {name for same, names, *_ in CONSTANTS if same == field and names != files for name in names}
        chips = Counter(
            c.row.chip for c in cases if {c.row.chip, "common"} & {*files} and c.row.chip not in others
        )
        source = (
            f"fitted to {chips.total()} kernel times on {', '.join(sorted(chips))} "
            "(openxla/tokamax and others: see docs/accuracy.md)"
        )
        for name in files:
            write_constant(name, field, value, source)


def report(cases, *, store):
    constants, values = held_out(cases), fit(cases)
    print(errors_table(constants), end="\n\n")
    advice.check({case: chip_with(case.row.chip, own) for case, own in constants.items()})
    for (field, files, *_), value in zip(CONSTANTS, values, strict=True):
        print(f"{field} of {', '.join(files)}: {value:g}")
    if store:
        write(cases, values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/")
    parser.add_argument("cache", type=Path, help="a folder for the rows' programs: see kernels/programs.py")
    parser.add_argument("--write", action="store_true", help="store the fitted constants in the chip files")
    arguments = parser.parse_args()
    cases = [case_of(row, arguments.cache) for row in read_rows(arguments.shared / "data")]
    report(cases, store=arguments.write)


if __name__ == "__main__":
    main()
