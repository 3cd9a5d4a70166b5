"""How long the sample passes and `hlotool opt` take, in CPU seconds.

python benchmarks/rewriting.py passes
python benchmarks/rewriting.py growth
python benchmarks/rewriting.py opt FILE... [--beside OTHER_CHECKOUT]
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import hlotool
from hlotool import Builder, Module, Shape

ROOT = Path(__file__).resolve().parent.parent
EVERYONE = [range(4)]
INSTRUCTIONS = 20_000


def program(make, size: int) -> Module:
    module = hlotool.parse(
        "HloModule m, num_partitions=4\nENTRY main_spmd { x = bf16[8192,4096] parameter(0) }"
    )
    b = Builder(module.entry)
    module.entry.root = b.op("tuple", *make(b, module.entry.root, size))
    return hlotool.parse(str(module))


def weight(b: Builder, number: int, rows: int = 4096):
    return b.parameter(Shape("bf16", (rows, 4096)), number=number + 1)


def sibling_dots(b, x, size):
    for layer in range(size // 8):
        q, k, v = (b.dot(x, weight(b, 3 * layer + n)) for n in range(3))
        x = b.op("add", b.op("multiply", q, k), v)
    return [x]


def small_sums(b, x, size):
    """Each thousandth feeds all that follow it. The others are gradients that nothing waits for."""
    x, totals = b.slice(x, 0, 0, 8), []
    for layer in range(size // 3):
        x = b.op("tanh", x)
        totals.append(b.collective("all-reduce", b.op("negate", x), EVERYONE))
        x = x if layer % 1000 else totals[-1]
    return totals


def gathering(b, counter, x, w):
    return b.op("tanh", b.dot(x, b.collective("all-gather", w, EVERYONE, dimension=0))), w


def many_loops(b, x, size):
    for layer in range(size // 20):
        x, _ = b.loop(range(4), [x, weight(b, layer, 1024)], gathering)
    return [x]


def one_long_loop(b, x, size):
    def body(b, counter, x, *weights):
        for w in weights:
            x, _ = gathering(b, counter, x, w)
        return x, *weights

    return b.loop(range(4), [x, *(weight(b, n, 1024) for n in range(size // 6))], body)[:1]


def tensor_parallel(b, x, layers):
    for layer in range(layers):
        x = b.op("add", b.op("tanh", b.collective("all-reduce", b.dot(x, weight(b, layer)), EVERYONE)), x)
    return [x]


def nested(b, x, depth):
    def level(left):
        def body(b, counter, x, w):
            x, _ = gathering(b, counter, x, w)
            return (b.loop(range(2), [x, w], level(left - 1))[0] if left > 1 else x), w

        return body

    return b.loop(range(2), [x, weight(b, 0, 1024)], level(depth))[:1]


def timed(module: Module, passes: str | None) -> tuple[float, Module]:
    start = time.process_time()
    result = hlotool.optimize(module, passes)
    return time.process_time() - start, result


def sample_passes() -> None:
    print("| pass | program | instructions | seconds, with the copy and the verifier |\n|---|---|---|---|")
    for name, make in [
        ("merge_dots", sibling_dots),
        ("combine_all_reduces", small_sums),
        ("hoist_all_gathers", many_loops),
        ("hoist_all_gathers", one_long_loop),
    ]:
        module = program(make, INSTRUCTIONS)
        seconds, result = timed(module, f"{ROOT}/samples/kit_passes.py:{name}")
        assert str(result) != str(module)
        size = sum(len(computation.instructions) for computation in module.control_computations())
        print(f"| {name} | {make.__name__} | {size:,} | {seconds:.2f} |")


def growth() -> None:
    timed(program(tensor_parallel, 1), None)  # loads the passes
    for make, sizes in [(tensor_parallel, (100, 200, 400)), (nested, (10, 20, 40))]:
        print(make.__name__, *(f"{size}: {timed(program(make, size), None)[0]:.1f} s" for size in sizes))


def command_seconds(checkout: Path, file: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-P", "-m", "hlotool", "opt", str(file)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["passes", "growth", "opt"])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--beside", type=Path, action="append", default=[])
    arguments = parser.parse_args()
    if arguments.what == "opt":
        for file in arguments.files:
            print(file, *(f"{command_seconds(each, file):.2f} s" for each in (ROOT, *arguments.beside)))
    else:
        sample_passes() if arguments.what == "passes" else growth()
