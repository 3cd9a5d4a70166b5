"""Holds whatif's blocks against the measured sweeps, and against the winners of tokamax's autotuner."""

import itertools
import statistics
from collections import defaultdict
from dataclasses import replace

from calibration.fitting import table

from hlotool.tools.whatif.tiles import fastest, suggestion, tiling_of

NOISE = 1.05


def check(chips):
    """`chips` has, for each case, the chip as it was fitted without the case's shapes."""
    tried = {
        case: (tiling, replace(case.machine, chip=chip))
        for case, chip in chips.items()
        if (tiling := tiling_of(case.kernel))
    }
    print(sweeps(tried), end="\n\n")
    print(winners({case: each for case, each in tried.items() if case.row.is_winner}), end="\n\n")


def sweeps(tried):
    """From each measured block size, the time that whatif expects of each other one of that problem.

    Tokamax's winners of one problem come from different commits, so they differ in more than their blocks.
    """
    problems = defaultdict(list)
    for case in tried:
        problems[case.row.family, case.row.chip, str(case.row.shapes)].append(case)

    def expected(start, other):
        tiling, machine = tried[start]
        return tiling.seconds(tried[other][0].present, machine) + start.other_seconds

    ratios = defaultdict(list)
    for (family, *_), cases in problems.items():
        for a, b in itertools.permutations(cases, 2):
            real = b.row.seconds / a.row.seconds
            if tried[a][0].present != tried[b][0].present and not 1 / NOISE < real < NOISE:
                ratios[family].append((expected(a, b) / expected(a, a), real))
    lines = [
        f"{family} | {sum((ours < 1) == (real < 1) for ours, real in pairs)} of {len(pairs)} "
        f"| {statistics.median(abs(ours / real - 1) for ours, real in pairs):.0%}"
        for family, pairs in sorted(ratios.items())
    ]
    return table(["kernel", "pairs over 5% apart that are in order", "median error of their ratio"], lines)


def winners(tried):
    """A winner should be kept, or be given little gain. The favourite is what any start would be told."""
    found = defaultdict(list)
    for case, (tiling, machine) in tried.items():
        limit = max(machine.vmem_limit, tiling.vmem_bytes(tiling.present))  # the tuner's isn't stated
        _, gain = suggestion(tiling, machine, limit, must_shrink=False)
        sides = zip(fastest(tiling, machine, limit), tiling.present, strict=True)
        is_near = all(0.5 <= ours / theirs <= 2 for ours, theirs in sides)
        found[case.row.family, case.row.chip].append((gain == 0, gain < 0.15, is_near))
    lines = [
        " | ".join([*group, str(len(rows)), *(f"{statistics.mean(c):.0%}" for c in zip(*rows, strict=True))])
        for group, rows in sorted(found.items())
    ]
    return table(["kernel", "chip", "winners", "kept", "gain under 15%", "favourite within 2x"], lines)
