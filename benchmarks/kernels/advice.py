"""Holds whatif's blocks against the measured sweeps, and against the winners of tokamax's autotuner."""

import itertools
import statistics
from collections import defaultdict
from dataclasses import replace

from calibration.fitting import table

from hlotool.tools.whatif.tiles import fastest, suggestion, tiling_of

VMEM_SHARE = 15 / 16  # the winners' limit isn't stated, and some need nearly all of VMEM


def check(chips):
    """`chips` has, for each case, the chip as it was fitted without the case's shapes."""
    tried = {
        case: (tiling, replace(case.machine, chip=chip))
        for case, chip in chips.items()
        if (tiling := tiling_of(case.kernel))
    }
    print(sweeps({case: each for case, each in tried.items() if not case.row.is_winner}), end="\n\n")
    print(winners({case: each for case, each in tried.items() if case.row.is_winner}), end="\n\n")


def sweeps(tried):
    """From each measured block size, the time that whatif expects of each other one."""
    problems = defaultdict(list)
    for case in tried:
        problems[case.row.family, case.row.shapes].append(case)
    lines = []
    for (family, shapes), cases in problems.items():
        blocks = {case: tried[case][0].present for case in cases}
        pairs = [(a, b) for a, b in itertools.permutations(cases, 2) if blocks[a] != blocks[b]]
        if not pairs:
            continue

        def expected(start, other, blocks=blocks):
            tiling, machine = tried[start]
            return tiling.seconds(blocks[other], machine) + start.other_seconds

        ratios = [(expected(a, b) / expected(a, a), b.row.seconds / a.row.seconds) for a, b in pairs]
        ordered = sum((ours < 1) == (real < 1) for ours, real in ratios)
        error = statistics.median(abs(ours / real - 1) for ours, real in ratios)
        slowest = max(cases, key=lambda case: case.row.seconds)
        picked = min(cases, key=lambda case: expected(slowest, case))
        loss = picked.row.seconds / min(case.row.seconds for case in cases) - 1
        lines.append(f"{family} {shapes} | {ordered} of {len(pairs)} | {error:.0%} | {loss:.0%}")
    return table(["sweep", "pairs in order", "median error of a ratio", "its pick is slower by"], lines)


def winners(tried):
    """A winner should be kept, or be given little gain. The favourite is what any start would be told."""
    found = defaultdict(list)
    for case, (tiling, machine) in tried.items():
        limit = machine.chip.core_vmem_bytes * VMEM_SHARE
        _, gain = suggestion(tiling, machine, limit, must_shrink=False)
        sides = zip(fastest(tiling, machine, limit), tiling.present, strict=True)
        is_near = all(0.5 <= ours / theirs <= 2 for ours, theirs in sides)
        found[case.row.family, case.row.chip].append((gain == 0, gain < 0.15, is_near))
    lines = [
        " | ".join([*group, str(len(rows)), *(f"{statistics.mean(c):.0%}" for c in zip(*rows, strict=True))])
        for group, rows in sorted(found.items())
    ]
    return table(["kernel", "chip", "winners", "kept", "gain under 15%", "favourite within 2x"], lines)
