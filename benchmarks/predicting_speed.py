"""CPU time of `hlotool analyze` on uncompiled steps, beside another checkout. See docs/benchmarks.md."""

import argparse
import os
import re
import resource
import statistics
import subprocess
import sys
from pathlib import Path


def cpu_seconds(checkout, dump):
    """From start to exit, with the children that partition and that read kernels."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-P", "-m", "hlotool", "analyze", dump]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="DATA", help="the folder that holds data/")
    parser.add_argument("other", type=Path, metavar="CHECKOUT", help="such as the last release")
    parser.add_argument("--only", default="", metavar="REGEX", help="the recipes whose names match")
    arguments = parser.parse_args()
    dumps = sorted(arguments.shared.glob("data/recipes/*.hlo.xz"))
    dumps = [dump for dump in dumps if re.search(arguments.only, dump.name)]
    if not dumps or not (arguments.other / "hlotool").is_dir():
        parser.error("no recipe matches, or CHECKOUT holds no hlotool")
    ratios = []
    for dump in dumps:
        theirs, ours = (cpu_seconds(tree, dump) for tree in (arguments.other, Path(__file__).parent.parent))
        ratios.append(ours / theirs)
        print(f"{dump.name:<44}{ours:>7.1f} s against{theirs:>6.1f} s{ratios[-1]:>7.2f}x", flush=True)
    print(f"Median {statistics.median(ratios):.2f}x, worst {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
