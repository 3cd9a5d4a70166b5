"""What `hlotool.jit` adds to XLA's own compile time, here for CPU devices.

    python benchmarks/jit_overhead.py [SAMPLE:SIZE:CHIP ...] [--repeats N]

Each time is the median of new processes' CPU seconds, with those of their children. XLA's is from the traced
step to its executable. What is added is from importing hlotool to the program that XLA is handed.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

CASES = (
    "transformer_fsdp:small:v6e",
    "transformer_tensor_parallel:small:v6e",
    "transformer_fsdp:full:v6e",
    "mlp:small:v6e",
    "transformer_fsdp:full:7x",
)
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "TPU_SKIP_MDS_QUERY": "1"}


def measure(case, compiler):
    sys.path.append(str(Path(__file__).parent.parent / "samples"))
    sample, size, chip = case.split(":")
    step, arguments = importlib.import_module(sample).build(size)
    step.trace(*arguments)
    if compiler == "hlotool":
        step.lower(*arguments)  # JAX's own work, which it caches
    start = sum(os.times()[:4])
    with warnings.catch_warnings(record=True, action="always") as said:
        if compiler == "hlotool":
            importlib.import_module("hlotool").jit(step, chip=chip).lower(*arguments)
        else:
            step.lower(*arguments).compile()
    pays = not any("nothing pays" in str(warning.message) for warning in said)
    print(json.dumps([sum(os.times()[:4]) - start, pays]))


def in_new_process(case, compiler, cache):
    command = [sys.executable, __file__, case, "--only", compiler]
    environment = os.environ | ENVIRONMENT | {"HLOTOOL_JIT_CACHE": cache}
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.only:
        return measure(*given.cases, given.only)
    for case in given.cases:
        rounds = []
        for _ in range(given.repeats):
            with tempfile.TemporaryDirectory() as cache:
                rounds.append([in_new_process(case, name, cache) for name in ("jax", "hlotool", "hlotool")])
        plain, first, cached = (statistics.median(runs[n][0] for runs in rounds) for n in range(3))
        print(
            f"{case:40} {'rewritten' if rounds[0][1][1] else 'nothing pays':12} jax.jit {plain:5.2f}  "
            f"added {first:5.2f} ({first / plain:.0%})  from the cache {cached:5.2f} ({cached / plain:.0%})",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
