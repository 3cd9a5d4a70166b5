"""What `hlotool.jit` adds to XLA's own compile time, on a training step where no rewrite pays.

    python benchmarks/jit_overhead.py [--layers N] [--size NAME]

Times are CPU seconds, child processes included, from the traced step to its executable.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "TPU_SKIP_MDS_QUERY": "1"}
sys.path += [str(path.parent) for path in (Path(__file__).parent.parent / "samples").rglob("common.py")]

import jax
import transformer_model

import hlotool

LAYOUT = {"batch": "data", "width": "data", "heads": "model", "hidden": "model", "vocabulary": "model"}


def measure(name, step, arguments):
    cpu, wall = sum(os.times()[:4]), time.perf_counter()
    step.lower(*arguments).compile()
    cpu, wall = sum(os.times()[:4]) - cpu, time.perf_counter() - wall
    print(f"{name:24} {cpu:6.2f} s of CPU {wall:6.2f} s in all", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--size", default="small", choices=transformer_model.SIZES)
    given = parser.parse_args()
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    size = transformer_model.SIZES[given.size]._replace(layers=given.layers)
    with tempfile.TemporaryDirectory() as os.environ["HLOTOOL_JIT_CACHE"]:
        for name in ("jax.jit", "hlotool.jit", "hlotool.jit, cached"):
            jax.clear_caches()
            step, arguments = transformer_model.build_step(size, mesh, LAYOUT)
            step.trace(*arguments)
            measure(name, step if name == "jax.jit" else hlotool.jit(step, chip="v6e"), arguments)


if __name__ == "__main__":
    main()
