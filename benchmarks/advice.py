"""Follows each program's first finding, and compares the promised gain with the one then estimated.

    python benchmarks/advice.py [--only REGEX] [--verbose]

A flag or a pass is read from the finding. Any other remedy is written into the program, which is given the
finding to follow, and is dumped again. It is a miss if the first finding is of another kind,
or has no timed remedy.
Both figures are modelled: this shows that advice and estimate agree, not that either agrees with a TPU.
"""

import argparse
import re

from advice_programs import IN_VIEW, WRITTEN_AFTER

import hlotool

TOLERANCE = 0.25


def estimated(program, finding=None, passes=None, **options):
    function, arguments = program.build(finding)
    module = hlotool.parse(hlotool.dump(function, *arguments, **program.machine, **options))
    return hlotool.estimate(hlotool.optimize(module, passes) if passes else module)


def followed(program, finding):
    if flags := re.findall(r"--\w+=\w+", finding.remedy):
        return "flags", estimated(program, flags=flags)
    if passes := re.search(r"passes=\['([\w-]+)'\]", finding.remedy):
        return "pass", estimated(program, passes=passes[1])
    return "source", estimated(
        program, finding
    ) if finding.kind == program.kind and not finding.gain_is_bound else None


def row(program, verbose):
    before = estimated(program)
    found = hlotool.findings(before)
    how, after = followed(program, found[0]) if found else ("-", None)
    if verbose:
        print(
            *(f"{each.gain_seconds / before.step_seconds:.1%} {each.title}. {each.remedy}" for each in found),
            sep="\n",
        )
    if not after:
        print(f"| {program.name} | {found[0].kind if found else 'none'} | - | - | - | miss |", flush=True)
        return False
    # As findings are ranked: by the larger of their shares of the step and of HBM.
    first, step, hbm = found[0], before.step_seconds, before.machine.hbm_bytes
    promised, real, unit = first.gain_seconds / step, 1 - after.step_seconds / step, "time"
    if first.gain_bytes / hbm > promised:
        promised, real, unit = (
            first.gain_bytes / hbm,
            (before.peak_hbm_bytes - after.peak_hbm_bytes) / hbm,
            "HBM",
        )
    is_kept = abs(promised - real) <= TOLERANCE * real
    figures = f"{promised:.1%} of {unit} | {real:.1%} | {'ok' if is_kept else 'miss'}"
    print(f"| {program.name} | {first.kind} | {how} | {figures} |", flush=True)
    return is_kept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    for title, programs in (("In view", IN_VIEW), ("Written after the rules", WRITTEN_AFTER)):
        print(
            f"\n{title}\n\n| program | finding | change | promised | estimated | |\n|---|---|---|---|---|---|"
        )
        kept = [row(each, options.verbose) for each in programs if re.search(options.only, each.name)]
        print(f"\n{sum(kept)} of {len(kept)} within {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
